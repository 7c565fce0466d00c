"""Runs a saved step through the trainer again, with no sampler. It writes nothing."""

import gc
import sys
from pathlib import Path
from typing import Any

import torch
from olmo_core.distributed.checkpoint import load_state_dict

from open_rl.config import Config
from open_rl.errors import RunDirError
from open_rl.model.export import loading
from open_rl.model.source import ModelSource
from open_rl.model.teacher import open_teacher
from open_rl.objective.advantages import select
from open_rl.packing.packs import TILE
from open_rl.rollout.metrics import step_metrics
from open_rl.rollout.step_batches import StepPacker
from open_rl.run.inputs import Fingerprints
from open_rl.run.preflight.objective import try_objective
from open_rl.run.sizing.trainer import size_trainer
from open_rl.run.spec import make_spec
from open_rl.storage.metrics_log import read_metrics
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import load_groups, saved_steps
from open_rl.system.checksums import require_intact
from open_rl.training.config import StepScheduler
from open_rl.training.module import GRPOTrainModule
from open_rl.types import Group


def replay(run_dir: RunDir, step: int, original: Config, changed: Config) -> dict[str, float]:
    """Return the step's metrics under `changed`, at the weights that it had in the run.

    Those weights come from the last checkpoint before it, and from the saved steps in between.
    """
    checkpoints, files = run_dir.saved_checkpoints(), saved_steps(run_dir.rollouts)
    start = max((saved for saved in checkpoints if saved < step), default=0)
    if step not in files:
        held = f"steps {min(files)} to {max(files)}" if files else "no step"
        raise RunDirError(f"{run_dir.rollouts} holds {held}, and not step {step}")
    if missing := sorted(set(range(start + 1, step)) - files.keys()):
        raise RunDirError(f"{run_dir.rollouts} lacks step {missing[0]}, which led to step {step}")
    groups = _groups(files[step])
    try_objective(changed, groups[0].task, list(groups[0].episodes[0].score.parts))
    # These two sections only say how a step is computed, and may be what lets it fit this machine.
    original = original.model_copy(
        update={"trainer": changed.trainer, "resources": changed.resources}
    )

    # The logged rates are used, since a schedule gives others once a run has been extended.
    rates = {n: line.get("optim/lr") for n, line in read_metrics(run_dir.metrics)[0].items()}

    def rate(config: Config, step: int) -> float:
        logged = rates.get(step) if config.optim.lr == original.optim.lr else None
        scheduler = StepScheduler(shape=config.optim.schedule, warmup=config.optim.warmup_steps)
        return scheduler.get_lr(config.optim.lr, step, config.steps) if logged is None else logged

    recorded = Fingerprints.read(run_dir)
    model = ModelSource.open(original.model, revision=recorded.revisions.get(original.model))
    if not start or original.objective.kl_coef or changed.objective.kl_coef:
        recorded.require_same_weights("model", model)

    def build(config: Config) -> GRPOTrainModule:
        teacher = None
        if section := config.teacher:
            teacher = open_teacher(section, model, recorded.revisions.get(section.model))
            if original.teacher and section.model == original.teacher.model:
                recorded.require_same_weights("teacher", teacher)
        spec = make_spec(config, model, [group.task for group in groups], {}, teacher)
        return GRPOTrainModule(config, model, size_trainer(spec), teacher)

    module = build(original)
    if start:
        _load(checkpoints[start], module)
    for earlier in range(start + 1, step):
        print(f"Repeating step {earlier}, to reach the weights of step {step}", file=sys.stderr)
        _take_step(module, _groups(files[earlier]), earlier, rate(original, earlier))
    if changed != original:
        state = _on_cpu(module.state_dict())
        del module
        gc.collect()
        torch.cuda.empty_cache()
        module = build(changed)
        module.load_state_dict(state)
        del state
    return _take_step(module, groups, step, rate(changed, step))


def _on_cpu(state: Any) -> Any:
    return (
        {key: _on_cpu(value) for key, value in state.items()}
        if isinstance(state, dict)
        else state.cpu()
    )


def _load(checkpoint: Path, module: GRPOTrainModule) -> None:
    require_intact(checkpoint)
    with loading(checkpoint):
        load_state_dict(checkpoint / "model_and_optim", state := module.state_dict())
    module.load_state_dict(state)


def _groups(file: Path) -> list[Group]:
    return list(load_groups(file).values())


def _take_step(
    module: GRPOTrainModule, groups: list[Group], step: int, lr: float
) -> dict[str, float]:
    config = module.config.run_config
    assert config
    for group in groups:
        select(group, config.objective, config.drops_equal_rewards)
    # The packs were sized for the replayed step, and an earlier step may have longer episodes.
    longest = max(len(s.token_ids) for g in groups for e in g.episodes for s in e.sequences)
    length = max(module.sizing.pack_length, longest + -longest % TILE)
    packer = StepPacker(config.objective, length, module.sizing.compile)
    module.accumulate_gradients(*packer.step_batches(groups, ranks=1))
    metrics = module.apply_gradients(lr)
    module.zero_grads()
    return step_metrics(groups, step) | metrics
