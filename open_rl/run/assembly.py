"""Puts a run's callbacks, data loader and train module together on OLMo-core's Trainer."""

from collections.abc import Mapping
from pathlib import Path

from olmo_core.train import Duration, Trainer, TrainerConfig
from olmo_core.train.callbacks import Callback, GarbageCollectorCallback

from open_rl.rollout.client import RolloutClient
from open_rl.run.sizing.fit import Sizing
from open_rl.run.spec import RunSpec
from open_rl.run.supervised import DemonstrationLoader, HeldOutLossCallback
from open_rl.storage.exports import Exporter
from open_rl.storage.run_dir import RunDir
from open_rl.training.callbacks.checkpoint import CheckpointCallback
from open_rl.training.callbacks.evaluation import EvalCallback
from open_rl.training.callbacks.gaps import GapsCallback
from open_rl.training.callbacks.metrics_file import MetricsFileCallback
from open_rl.training.callbacks.parity import ParityCallback
from open_rl.training.callbacks.run_folder import RunFolderCallback
from open_rl.training.callbacks.step_metrics import StepMetricsCallback
from open_rl.training.callbacks.wandb import WandbCallback
from open_rl.training.callbacks.weight_sync import WeightSyncCallback
from open_rl.training.loader import RolloutDataLoader
from open_rl.training.module import GRPOTrainModule


def build_callbacks(
    plan: RunSpec,
    rollouts: RolloutClient | None,
    folder: str | Path,
    exporter: Exporter | None = None,
) -> dict[str, Callback]:
    """Return the callbacks of `open-rl train`. The train module adds those that need no settings.

    :param plan: The result of `make_plan`.
    :param rollouts: The run's `Rollouts`, or None in supervised training.
    :param folder: The run folder. The Trainer's `save_folder` should be its `checkpoints`.
    :param exporter: What exports checkpoints during the run, if anything does.
    """
    config, run_dir = plan.config, RunDir(folder)
    keeping = config.checkpoint.model_dump(exclude={"export_dtype", "copy_to"})
    # A checkpoint saves each callback's state under its name here, so these names must not change.
    callbacks: dict[str, Callback] = {
        "run_folder": RunFolderCallback(run_dir, config, plan.model),
        "metrics_file": MetricsFileCallback(run_dir.metrics),
        "step_metrics": StepMetricsCallback(),
        "checkpoint": CheckpointCallback(**keeping, exporter=exporter, rollouts=run_dir.rollouts),
        "garbage_collector": GarbageCollectorCallback(gc_interval=10),
    }
    evaluation: Callback = HeldOutLossCallback(plan, config.eval.every)
    if rollouts:
        # A checkpoint that is kept for its result has to hold the weights that were evaluated.
        background = bool(config.rollout.max_staleness) and not config.checkpoint.best_metric
        evaluation = EvalCallback(rollouts, config.eval.every, background)
        callbacks["parity"] = ParityCallback(config.trainer.max_logprob_gap)
        callbacks["gaps"] = GapsCallback(run_dir.rollouts)
        callbacks["weight_sync"] = WeightSyncCallback(rollouts)
    if plan.eval_names:
        callbacks["eval"] = evaluation
    if config.wandb:
        callbacks["wandb"] = WandbCallback(config, run_dir.path)
    return callbacks


def build_trainer(
    plan: RunSpec,
    sizing: Sizing,
    run_dir: RunDir,
    rollouts: RolloutClient | None,
    callbacks: Mapping[str, Callback],
) -> Trainer:
    loader = (
        RolloutDataLoader(rollouts, run_dir.path)
        if rollouts
        else DemonstrationLoader(plan, sizing.trainer, run_dir.path)
    )
    return TrainerConfig(
        save_folder=str(run_dir.checkpoints),
        device=sizing.trainer.device,
        max_duration=Duration.steps(plan.config.steps),
        metrics_collect_interval=1,
        cancel_check_interval=1,
        async_bookkeeping=False,
        callbacks=dict(callbacks),
    ).build(GRPOTrainModule(plan.config, plan.model, sizing.trainer, plan.teacher), loader)
