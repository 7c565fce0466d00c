"""Leads a run as rank 0: claims its folder, starts its other processes, and exports its model."""

import gc
import os
from collections.abc import Mapping
from contextlib import ExitStack

import cloudpickle
from olmo_core.train.callbacks import Callback

from open_rl.cluster.group import process_group, start_ranks
from open_rl.cluster.nodes import LOOPBACK_ONLY, Node, lead_nodes
from open_rl.cluster.ranks import on_rank_zero
from open_rl.errors import ConfigError, Stopped
from open_rl.model.export import export_checkpoint, is_exported
from open_rl.run.inputs import Inputs
from open_rl.run.plan import Plan
from open_rl.run.rank import fit
from open_rl.run.sizing.fit import Sizing, size_run
from open_rl.storage.exports import Exporter
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import discard_from
from open_rl.system.atomic import write_atomically
from open_rl.system.signals import StopRequest
from open_rl.system.terminal import log_to_file, say


def lead(inputs: Inputs, callbacks: Mapping[str, Callback], stop: StopRequest) -> None:
    """Train or resume, and export the model. Raise Stopped if a signal ends the run early."""
    plan, run_dir = inputs.plan, inputs.run_dir
    config, dtype = plan.config, plan.config.checkpoint.export_dtype
    with (
        run_dir.claim(config, plan.prompts_digest),
        log_to_file(run_dir.logs / "trainer-0.log"),
        lead_nodes(config.resources, run_dir.nodes) as nodes,
        Exporter(config.checkpoint, run_dir) as exporter,
    ):
        if skipped := "".join(f"{each.describe(each.total)}\n" for each in plan.skipped):
            write_atomically(run_dir.logs / "skipped-rows.log", skipped.encode(errors="replace"))
        inputs.record()
        step = run_dir.newest_step()
        final = run_dir.checkpoint(step)
        if run_dir.is_last_step(step, config) and is_exported(final, run_dir.hf, dtype):
            say(f"The run in {run_dir.path} had already finished, so nothing is trained.")
            with process_group(config.resources):
                on_rank_zero(lambda: None)  # This dismisses any ranks that torchrun has started.
        else:
            canceled = not _train(plan, run_dir, callbacks, stop, nodes, exporter)
            step = run_dir.newest_step()
            if canceled:
                raise Stopped(f"Stopped at step {step}. Run the same command to resume.")
            stop.deferred = False  # The last step is saved, so a signal can now end the process.
            if step < config.steps:
                run_dir.note_solved(step, config)
            gc.collect()  # The Trainer and its callbacks hold each other, and the weights.
            export_checkpoint(run_dir.checkpoint(step), run_dir.description, run_dir.hf, dtype)
        exporter.finish(step)
    say(f"Finished {step} steps. The model is in {run_dir.hf}")


def _train(
    plan: Plan,
    run_dir: RunDir,
    callbacks: Mapping[str, Callback],
    stop: StopRequest,
    nodes: list[Node],
    exporter: Exporter,
) -> bool:
    """Start the other ranks and train with them. Return whether the run reached its end."""
    config, sizing, step = plan.config, size_run(plan, starts_ranks=True), run_dir.newest_step()
    under_torchrun = "WORLD_SIZE" in os.environ
    copies_callbacks = len(sizing.placement.rank_nodes) > 1 and not under_torchrun
    try:
        pickled = cloudpickle.dumps(dict(callbacks) if copies_callbacks else {})
    except Exception as error:
        raise ConfigError(
            f"callbacks: each rank needs a copy, but pickling fails: {error}"
        ) from None
    _announce(plan, sizing, step)
    discard_from(run_dir.rollouts, step + 1 if step else 0)
    if not (under_torchrun or len(nodes) > 1 or config.actor.urls):
        os.environ.update(LOOPBACK_ONLY)
    with ExitStack() as stack:
        if not under_torchrun:
            command = ["open_rl.run.rank", config.resources.model_dump_json()]
            stack.enter_context(start_ranks(command, sizing.placement, nodes, run_dir.logs))
        # The actors start only after this, so that they get the group's NCCL settings.
        stack.enter_context(process_group(config.resources))
        # The other ranks receive this in `follow_rank_zero`.
        on_rank_zero(lambda: (plan.without_tasks(), sizing, run_dir, pickled))
        return fit(plan, sizing, run_dir, callbacks, stop, nodes, exporter)


def _announce(plan: Plan, sizing: Sizing, step: int) -> None:
    trainer, placement = sizing.trainer, sizing.placement
    sampler = f", {sizing.backend} sampler" if plan.config.sampler else ""
    say(
        f"{f'Resuming from step {step}' if step else 'Training'}: {plan.model.name} on "
        f"{len(plan.train):,} {plan.config.task_noun}s "
        f"({trainer.device}, {trainer.precision}{sampler})"
    )
    if trainer.device == "cuda":
        say(sizing.describe())
    if len(placement.rank_nodes) > 1 or len(placement.actors) > 1:
        say(f"{placement.describe()}; shard degree {trainer.shard_degree}")
