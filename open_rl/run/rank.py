"""What every rank does: it puts the parts together on OLMo-core's Trainer and runs it."""

import sys

from olmo_core.distributed.utils import get_rank
from olmo_core.train import Duration, Trainer, TrainerConfig
from olmo_core.train.callbacks import Callback, GarbageCollectorCallback

from open_rl.cluster.group import process_group
from open_rl.cluster.ranks import on_rank_zero
from open_rl.config import ResourcesConfig
from open_rl.errors import OpenRLError, RolloutError
from open_rl.model.export import loading
from open_rl.rollout.client import Rollouts
from open_rl.run.plan import Plan
from open_rl.run.sizing.fit import Sizing
from open_rl.storage.exports import Exporter
from open_rl.storage.run_dir import RunDir
from open_rl.system.signals import StopRequest
from open_rl.system.terminal import log_to_file
from open_rl.training.callbacks.checkpoint import CheckpointCallback
from open_rl.training.callbacks.evaluation import EvalCallback
from open_rl.training.callbacks.gaps import GapsCallback
from open_rl.training.callbacks.interrupt import InterruptCallback
from open_rl.training.callbacks.metrics_file import MetricsFileCallback
from open_rl.training.callbacks.parity import ParityCallback
from open_rl.training.callbacks.progress import ProgressCallback
from open_rl.training.callbacks.solved import SolvedCallback
from open_rl.training.callbacks.step_metrics import StepMetricsCallback
from open_rl.training.callbacks.wandb import WandbCallback
from open_rl.training.callbacks.weight_sync import WeightSyncCallback
from open_rl.training.loader import RolloutDataLoader, StepLoader
from open_rl.training.module import GRPOTrainModule
from open_rl.training.supervised import DemonstrationLoader, HeldOutLossCallback


def fit(
    plan: Plan,
    sizing: Sizing,
    run_dir: RunDir,
    rollouts: Rollouts,
    stop: StopRequest,
    exporter: Exporter | None = None,
) -> bool:
    """Returns whether the run is finished. Either way, its last step has a checkpoint."""
    trainer = _build_trainer(plan, sizing, run_dir, rollouts, stop, exporter)
    newest = on_rank_zero(lambda: max(run_dir.saved_checkpoints().items(), default=None))
    if newest:
        with loading(newest[1], ". If it is damaged, move it away to resume from the one before"):
            trainer.load_checkpoint(newest[1], load_trainer_state=True, load_optim_state=True)
    try:
        trainer.fit()
    except RolloutError:
        if stop.asked:  # A scheduler's signal ends the samplers too.
            return False
        raise
    return trainer.global_step == trainer.max_steps


def assist(resources: ResourcesConfig) -> None:
    """As a rank other than the first, which says what to do."""
    try:
        with process_group(resources):
            task: tuple[Plan, Sizing, RunDir] | None = on_rank_zero(lambda: None)
            if task:
                (plan, sizing, run_dir), stop = task, StopRequest(patient=True)
                stop.listen()  # The Trainer puts this back before the last checkpoint.
                with log_to_file(run_dir.logs / f"trainer-{get_rank()}.log"):
                    fit(plan, sizing, run_dir, Rollouts(plan, sizing, run_dir.logs), stop)
    except OpenRLError as error:
        if not error.on_every_rank:  # Else the first reports it, and this rank is not at fault.
            raise


def _build_trainer(
    plan: Plan,
    sizing: Sizing,
    run_dir: RunDir,
    rollouts: Rollouts,
    stop: StopRequest,
    exporter: Exporter | None,
) -> Trainer:
    config = plan.config
    keeping = config.checkpoint.model_dump(exclude={"export_dtype", "copy_to"})
    callbacks: dict[str, Callback] = {
        "metrics_file": MetricsFileCallback(run_dir.metrics),
        "progress": ProgressCallback(),
        "interrupt": InterruptCallback(stop),
        "step_metrics": StepMetricsCallback(),
        "checkpoint": CheckpointCallback(**keeping, exporter=exporter, rollouts=run_dir.rollouts),
        "garbage_collector": GarbageCollectorCallback(gc_interval=10),
    }
    loader: StepLoader
    evaluation: Callback
    if config.supervised:
        loader = DemonstrationLoader(plan, sizing.trainer, run_dir.path)
        evaluation = HeldOutLossCallback(plan.eval, config.eval.every)
    else:
        loader = RolloutDataLoader(rollouts, run_dir.path)
        # A checkpoint that depends on the result has to be of the weights that were evaluated.
        background = bool(config.rollout.max_staleness) and not config.checkpoint.best_metric
        evaluation = EvalCallback(rollouts, config.eval.every, background)
        callbacks["parity"] = ParityCallback(config.trainer.max_logprob_gap)
        callbacks["solved"] = SolvedCallback()
        callbacks["gaps"] = GapsCallback(run_dir.rollouts)
        callbacks["weight_sync"] = WeightSyncCallback(rollouts)
    if plan.eval:
        callbacks["eval"] = evaluation
    if config.wandb:
        callbacks["wandb"] = WandbCallback(config, run_dir.path)
    return TrainerConfig(
        save_folder=str(run_dir.checkpoints),
        device=sizing.trainer.device,
        max_duration=Duration.steps(config.steps),
        metrics_collect_interval=1,
        cancel_check_interval=1,
        async_bookkeeping=False,
        callbacks=callbacks,
    ).build(GRPOTrainModule(config, plan.model, sizing.trainer, plan.teacher), loader)


if __name__ == "__main__":
    assist(ResourcesConfig.model_validate_json(sys.argv[1]))
