"""`open-rl train` as the first rank: it starts the other processes of the run, and ends them."""

import gc
import os
from contextlib import ExitStack
from dataclasses import replace

from open_rl.cluster.group import process_group, start_ranks
from open_rl.cluster.nodes import LOOPBACK_ONLY, Node, lead_nodes
from open_rl.cluster.ranks import on_rank_zero
from open_rl.errors import writing
from open_rl.model.export import export_checkpoint, is_exported, save_description
from open_rl.model.lora import save_adapter_config
from open_rl.rollout.client import Rollouts
from open_rl.run import rank
from open_rl.run.inputs import Inputs
from open_rl.run.plan import Plan
from open_rl.run.sizing.fit import Sizing, size_run
from open_rl.storage.exports import Exporter
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import discard_from
from open_rl.system.atomic import write_atomically
from open_rl.system.signals import StopRequest
from open_rl.system.terminal import log_to_file, say


def train(inputs: Inputs, stop: StopRequest) -> bool:
    """Trains, or resumes. Returns False if a signal stopped the run before its end."""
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
        step, final = max(run_dir.saved_checkpoints().items(), default=(0, run_dir.checkpoints))
        if exported := run_dir.is_last_step(step, config) and is_exported(final, run_dir.hf, dtype):
            with process_group(config.resources):
                on_rank_zero(lambda: None)  # Dismisses any ranks that torchrun has started.
        elif not _lead(plan, run_dir, nodes, stop, exporter) or stop.asked:
            step = max(run_dir.saved_checkpoints(), default=0)
            say(f"Stopped at step {step}. Run the same command to resume.")
            return False
        stop.patient = False
        step, final = max(run_dir.saved_checkpoints().items())
        if step < config.steps:
            run_dir.note_solved(step, config)
        if not exported:
            gc.collect()  # The Trainer and its callbacks hold each other, and the weights.
            export_checkpoint(final, run_dir.description, run_dir.hf, dtype)
        exporter.finish(step)
    say(f"Finished {step} steps. The model is in {run_dir.hf}")
    return True


def _lead(
    plan: Plan, run_dir: RunDir, nodes: list[Node], stop: StopRequest, exporter: Exporter
) -> bool:
    config, started = plan.config, int(os.environ.get("WORLD_SIZE", 0))
    sizing = size_run(plan, started or None)
    step = max(run_dir.saved_checkpoints(), default=0)
    _announce(plan, sizing, step)
    discard_from(run_dir.rollouts, step + 1 if step else 0)
    if not step:
        with writing(run_dir.description):
            save_description(plan.model, run_dir.description)
            if config.lora:
                save_adapter_config(config.lora, plan.model, run_dir.description)
    if not (started or len(nodes) > 1 or config.actor.urls):
        os.environ.update(LOOPBACK_ONLY)
    rollouts = Rollouts(
        plan, sizing, run_dir.logs, run_dir.rollouts, nodes=nodes, stopping=lambda: stop.asked
    )
    with ExitStack() as stack:
        if not started:
            command = [rank.__name__, config.resources.model_dump_json()]
            stack.enter_context(start_ranks(command, sizing.placement, nodes, run_dir.logs))
        stack.enter_context(process_group(config.resources))
        if not config.supervised:  # Only now, so that actors get the group's NCCL settings.
            stack.enter_context(rollouts)
        # Only the first rank reads tasks.
        outline = replace(plan, train=[], eval={name: [] for name in plan.eval}, rewards=[])
        on_rank_zero(lambda: (outline, sizing, run_dir))
        return rank.fit(plan, sizing, run_dir, rollouts, stop, exporter)


def _announce(plan: Plan, sizing: Sizing, step: int) -> None:
    what = "conversations" if plan.config.supervised else "prompts"
    sampler = "" if plan.config.supervised else f", {sizing.backend} sampler"
    say(
        f"{f'Resuming from step {step}' if step else 'Training'}: {plan.model.name} on "
        f"{len(plan.train):,} {what} ({sizing.trainer.device}, {sizing.trainer.precision}{sampler})"
    )
    placement = sizing.placement
    if sizing.trainer.device == "cuda":
        say(sizing.describe())
    if len(placement.rank_nodes) > 1 or len(placement.actors) > 1:
        say(f"{placement.describe()}; shard degree {sizing.trainer.shard_degree}")
