"""The commands that take a config."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from open_rl.system.signals import INTERRUPTED, StopRequest
from open_rl.system.terminal import printable, say

if TYPE_CHECKING:
    from open_rl.config import Config
    from open_rl.run.inputs import Inputs
    from open_rl.storage.run_dir import RunDir

_LISTED_ROWS = 20


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    runs = add("train", _train), add("check", _check), add("eval", _evaluate)
    launch = add("launch", _launch)
    launch.add_argument("scheduler", choices=["slurm", "beaker"])
    launch.add_argument("--dry-run", action="store_true", help="only print the script or spec")
    for command in (*runs, launch):
        command.add_argument("config", metavar="CONFIG", help="a YAML file")
        command.add_argument(
            "overrides", metavar="key=value", nargs="*", default=[], help="such as optim.lr=1e-6"
        )


def _open_run(args: argparse.Namespace) -> tuple["Config", "RunDir"]:
    from open_rl.config.file import load_config
    from open_rl.storage.run_dir import RunDir

    config = load_config(args.config, args.overrides)
    if config.run_dir is None:
        config = config.model_copy(update={"run_dir": f"runs/{Path(args.config).stem}"})
    run_dir = RunDir(str(config.run_dir))
    return run_dir.resumed(config), run_dir


def _plan_training(config: "Config", run_dir: "RunDir") -> "Inputs":
    run_dir.require_fit_for(config)
    run_dir.require_intact_checkpoint()

    from open_rl.data.overlap import report_overlap
    from open_rl.run.inputs import Fingerprints, Inputs
    from open_rl.run.plan import make_plan

    plan = make_plan(config, revisions=Fingerprints.of_run(run_dir).revisions)
    inputs = Inputs(plan, run_dir)
    for change in inputs.compare():
        say(change)
    for skipped in plan.skipped:
        say(skipped.describe(_LISTED_ROWS))
    for line in report_overlap(plan.train, plan.eval, env=bool(config.env.name)):
        say(line)
    return inputs


def _train(args: argparse.Namespace) -> int:
    """train, or resume what run_dir holds"""
    from open_rl.cluster.follower import Follower
    from open_rl.cluster.nodes import node_number

    config, run_dir = _open_run(args)
    if os.environ.get("RANK", "0") != "0":
        from open_rl.run.rank import assist

        assist(config.resources)
        return 0
    stop = StopRequest()
    stop.listen()

    from open_rl.cluster.gpus import require_usable_gpus

    require_usable_gpus(config)  # Sizing checks this too, but only once all the data is read.
    if number := node_number(config.resources):
        Follower().serve(number, run_dir.nodes, config.resources.timeout)
        return 0
    inputs = _plan_training(config, run_dir)

    from open_rl.run.train import train

    return 0 if train(inputs, stop) else INTERRUPTED


def _check(args: argparse.Namespace) -> None:
    """validate config, data and rewards; load no weights"""
    config, run_dir = _open_run(args)
    plan = _plan_training(config, run_dir).plan

    from open_rl.cli.summary import describe_plan

    for line in describe_plan(plan):
        say(line)
    step = max(run_dir.saved_checkpoints(), default=0)
    say(f"OK: would {f'resume from step {step}' if step else 'start a new run'} in {run_dir.path}")


def _launch(args: argparse.Namespace) -> None:
    """train as a job on a cluster, which resumes after preemption"""
    from open_rl.cluster.launch import beaker, slurm

    config, run_dir = _open_run(args)
    run_dir.require_fit_for(config)
    launch = slurm.launch if args.scheduler == "slurm" else beaker.launch
    launch(config, run_dir, dry_run=args.dry_run)


def _evaluate(args: argparse.Namespace) -> None:
    """evaluate `model` alone, and print the metrics as JSON"""
    from open_rl.config.file import load_config

    config = load_config(args.config, args.overrides)

    from open_rl.rollout.client import Rollouts
    from open_rl.run.plan import make_plan
    from open_rl.run.sizing.fit import size_run

    plan = make_plan(config, training=False)
    for skipped in plan.skipped:
        print(printable(skipped.describe(_LISTED_ROWS)), file=sys.stderr)
    if config.supervised:
        from open_rl.training.module import GRPOTrainModule
        from open_rl.training.supervised import held_out_losses

        module = GRPOTrainModule(config, plan.model, size_run(plan).trainer, plan.teacher)
        print(json.dumps(held_out_losses(module, plan.eval), indent=2))
        return
    logs = Path(tempfile.mkdtemp(prefix="open-rl-eval-"))
    with Rollouts(plan, size_run(plan), logs) as rollouts:
        print(json.dumps(rollouts.evaluate(), indent=2))
    shutil.rmtree(logs)  # After a failure they stay, and the error names them.
