"""Runs one rank's Trainer. Rank 0 starts the other ranks by running this module."""

import pickle
import sys
from collections.abc import Mapping
from contextlib import nullcontext

from olmo_core.distributed.utils import get_rank
from olmo_core.train.callbacks import Callback

from open_rl.cluster.group import process_group
from open_rl.cluster.nodes import Node
from open_rl.cluster.ranks import on_rank_zero
from open_rl.config import ResourcesConfig
from open_rl.errors import OpenRLError, RolloutError
from open_rl.model.export import loading
from open_rl.run.assembly import build_callbacks, build_trainer
from open_rl.run.rollouts import Rollouts
from open_rl.run.sizing.fit import Sizing
from open_rl.run.spec import RunSpec
from open_rl.storage.exports import Exporter
from open_rl.storage.run_dir import RunDir
from open_rl.system.signals import StopRequest
from open_rl.system.terminal import log_to_file
from open_rl.training.callbacks.interrupt import InterruptCallback


def fit(
    plan: RunSpec,
    sizing: Sizing,
    run_dir: RunDir,
    users_callbacks: Mapping[str, Callback],
    stop: StopRequest,
    nodes: list[Node] | None = None,
    exporter: Exporter | None = None,
) -> bool:
    """Train, and return whether the run reached its end. Either way, its last step is saved."""
    sampled = Rollouts(plan, sizing, run_dir.logs, run_dir.rollouts, nodes)
    with sampled if plan.config.sampler else nullcontext() as rollouts:
        callbacks = build_callbacks(plan, rollouts, run_dir.path, exporter)
        callbacks["interrupt"] = InterruptCallback(stop)
        for name, callback in users_callbacks.items():
            callbacks[f"user_{name}" if name in callbacks else name] = callback
        trainer = build_trainer(plan, sizing, run_dir, rollouts, callbacks)
        if step := on_rank_zero(run_dir.newest_step):
            checkpoint = run_dir.checkpoint(step)
            with loading(
                checkpoint, ". If it is damaged, move it away to resume from the one before"
            ):
                trainer.load_checkpoint(checkpoint, load_trainer_state=True, load_optim_state=True)
        try:
            trainer.fit()
        except RolloutError:
            if not stop.asked:  # A scheduler's signal ends the samplers too.
                raise
        return trainer.global_step == trainer.max_steps and not stop.asked


def follow_rank_zero(resources: ResourcesConfig, callbacks: Mapping[str, Callback] | None) -> None:
    """Run as a rank other than 0. Without `callbacks` of its own, it takes a copy of rank 0's."""
    try:
        with process_group(resources):
            # Rank 0 broadcasts the job, or None if the run has already finished.
            if job := on_rank_zero(lambda: None):
                (spec, sizing, run_dir, pickled), stop = job, StopRequest(deferred=True)
                with stop.listening(), log_to_file(run_dir.logs / f"trainer-{get_rank()}.log"):
                    fit(spec, sizing, run_dir, callbacks or pickle.loads(pickled), stop)
    except OpenRLError as error:
        if not error.on_every_rank:  # Otherwise rank 0 reports it, and this rank is not at fault.
            raise


if __name__ == "__main__":
    follow_rank_zero(ResourcesConfig.model_validate_json(sys.argv[1]), None)
