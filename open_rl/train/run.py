"""`open-rl train`: puts the parts together on OLMo-core's Trainer and runs it."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_rank, get_world_size, init_distributed
from olmo_core.train import Duration, Trainer, TrainerConfig
from olmo_core.train.callbacks import Callback, GarbageCollectorCallback

from open_rl.model.export import export_checkpoint, is_exported, save_description
from open_rl.plan import Plan
from open_rl.rollout.client import Rollouts
from open_rl.rollout.records import discard_from
from open_rl.run_dir import RunDir
from open_rl.sizing import Sizing, size_run
from open_rl.terminal import log_to_file, say
from open_rl.train.callbacks.checkpoint import CheckpointCallback
from open_rl.train.callbacks.evaluation import EvalCallback
from open_rl.train.callbacks.interrupt import InterruptCallback
from open_rl.train.callbacks.metrics_file import MetricsFileCallback
from open_rl.train.callbacks.parity import ParityCallback
from open_rl.train.callbacks.progress import ProgressCallback
from open_rl.train.callbacks.step_metrics import StepMetricsCallback
from open_rl.train.callbacks.wandb import WandbCallback
from open_rl.train.callbacks.weight_sync import WeightSyncCallback
from open_rl.train.loader import RolloutDataLoader, StepLoader
from open_rl.train.module import GRPOTrainModule
from open_rl.train.ranks import on_first_rank
from open_rl.train.supervised import DemonstrationLoader, HeldOutLossCallback

# The other ranks wait in a collective for as long as a step's rollouts or an evaluation take.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


def train(plan: Plan, run_dir: RunDir) -> bool:
    """Trains, or resumes. Returns False if a signal stopped the run before its last step."""
    config, dtype = plan.config, plan.config.checkpoint.export_dtype
    final = run_dir.checkpoints / f"step{config.steps}"
    with ExitStack() as stack:
        with _process_group():
            leader = get_rank() == 0
            on_first_rank(lambda: stack.enter_context(run_dir.claim(config, plan.prompts_digest)))
            stack.enter_context(log_to_file(run_dir.logs / f"trainer-{get_rank()}.log"))
            exported = is_exported(final, run_dir.hf, dtype)
            step = config.steps if exported else _fit(plan, run_dir)
        if step < config.steps:
            say(f"Stopped at step {step}. Run the same command to resume.")
            return False
        if leader and not exported:
            gc.collect()  # The Trainer and its callbacks hold each other, and the weights.
            export_checkpoint(final, run_dir.description, run_dir.hf, dtype)
        say(f"Finished {step} steps. The model is in {run_dir.hf}")
    return True


def _fit(plan: Plan, run_dir: RunDir) -> int:
    """Returns the last step taken, which has a checkpoint."""
    sizing = on_first_rank(lambda: size_run(plan, get_world_size()))
    step = max(run_dir.saved_checkpoints(), default=0)
    _announce(plan, sizing, step)
    supervised = plan.config.supervised
    rollouts = None if supervised else Rollouts(plan, sizing, run_dir.logs, run_dir.rollouts)
    if get_rank() == 0:
        discard_from(run_dir.rollouts, step + 1 if step else 0)
        if not step:
            save_description(plan.model, run_dir.description)
    with rollouts if rollouts and get_rank() == 0 else nullcontext():
        trainer = _build_trainer(plan, sizing, run_dir, rollouts)
        trainer.fit()
    return trainer.global_step


def _announce(plan: Plan, sizing: Sizing, step: int) -> None:
    what = "conversations" if plan.config.supervised else "prompts"
    sampler = "" if plan.config.supervised else f", {sizing.backend} sampler"
    say(
        f"{f'Resuming from step {step}' if step else 'Training'}: {plan.model.name} on "
        f"{len(plan.train):,} {what} ({sizing.trainer.device}, {sizing.trainer.precision}{sampler})"
    )


def _build_trainer(
    plan: Plan, sizing: Sizing, run_dir: RunDir, rollouts: Rollouts | None
) -> Trainer:
    config = plan.config
    callbacks: dict[str, Callback] = {
        "metrics_file": MetricsFileCallback(run_dir.metrics),
        "progress": ProgressCallback(),
        "interrupt": InterruptCallback(),
        "step_metrics": StepMetricsCallback(),
        "checkpoint": CheckpointCallback(config.checkpoint.every, config.checkpoint.keep),
        "garbage_collector": GarbageCollectorCallback(gc_interval=10),
    }
    loader: StepLoader
    evaluation: Callback
    if rollouts:
        loader = RolloutDataLoader(rollouts, run_dir.path)
        evaluation = EvalCallback(rollouts, config.eval.every)
        callbacks["parity"] = ParityCallback(config.trainer.max_logprob_gap)
        callbacks["weight_sync"] = WeightSyncCallback(rollouts)
    else:
        loader = DemonstrationLoader(plan, sizing.trainer, run_dir.path)
        evaluation = HeldOutLossCallback(plan.eval, config.eval.every)
    if plan.eval:
        callbacks["eval"] = evaluation
    if config.wandb:
        callbacks["wandb"] = WandbCallback(config, run_dir.path)
    return TrainerConfig(
        save_folder=str(run_dir.checkpoints),
        device=sizing.trainer.device,
        max_duration=Duration.steps(config.steps),
        save_overwrite=True,  # A crash can leave half a checkpoint behind.
        metrics_collect_interval=1,
        cancel_check_interval=1,
        async_bookkeeping=False,
        callbacks=callbacks,
    ).build(GRPOTrainModule(config, plan.model, sizing.trainer), loader)


@contextmanager
def _process_group() -> Iterator[None]:
    distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if distributed:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        init_distributed(backend, _COLLECTIVE_TIMEOUT)
    yield
    if distributed:
        dist.barrier()  # A rank that exits while gloo still tidies up a collective aborts.
        dist.destroy_process_group()
