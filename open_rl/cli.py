"""The `open-rl` command. Each subcommand imports only what it needs, so that it starts quickly."""

import argparse
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from open_rl.errors import OpenRLError, RunDirError
from open_rl.terminal import printable, say

if TYPE_CHECKING:
    from open_rl.plan import Plan
    from open_rl.run_dir import RunDir

_INTERRUPTED = 130

# Libraries read these on import. A value that the user has set wins.
_ENVIRONMENT = {
    # On a CPU, trainer and sampler share the cores. Threads that spin while they wait for each
    # other make both several times slower.
    "OMP_WAIT_POLICY": "PASSIVE",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.getLogger().addHandler(logging.NullHandler())  # Libraries warn as they are imported.
    try:
        return args.run(args) or 0
    except OpenRLError as error:
        print(printable(f"open-rl: {type(error).__name__}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="open-rl", description="Reinforcement learning for language models."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: object) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    for command in (add("train", _train), add("check", _check), add("eval", _evaluate)):
        command.add_argument("config", metavar="CONFIG", help="a YAML file")
        command.add_argument(
            "overrides", metavar="key=value", nargs="*", default=[], help="such as optim.lr=1e-6"
        )
    export = add("export", _export)
    export.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    export.add_argument("--step", type=int, help="default: the latest checkpoint")
    export.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: as in the run")
    return parser


def _plan_training(args: argparse.Namespace) -> tuple["Plan", "RunDir"]:
    from open_rl.config_file import load_config
    from open_rl.run_dir import RunDir

    config = load_config(args.config, args.overrides)
    if config.run_dir is None:
        config = config.model_copy(update={"run_dir": f"runs/{Path(args.config).stem}"})
    run_dir = RunDir(str(config.run_dir))
    run_dir.require_fit_for(config)

    from open_rl.plan import make_plan

    plan = make_plan(config)
    run_dir.require_same_prompts(plan.prompts_digest)
    if plan.skipped_prompts:
        say(f"Leaving out {plan.skipped_prompts:,} training prompts that are too long.")
    return plan, run_dir


def _train(args: argparse.Namespace) -> int:
    """train, or resume what run_dir holds"""
    plan, run_dir = _plan_training(args)

    from open_rl.train.run import train

    return 0 if train(plan, run_dir) else _INTERRUPTED


def _check(args: argparse.Namespace) -> None:
    """validate config, data and rewards; load no weights"""
    plan, run_dir = _plan_training(args)

    from open_rl.data.rows import reference_answers

    say(f"model: {plan.model.name} ({plan.model.config.model_type})")
    for name, tasks in [("train", plan.train), *((f"eval/{n}", t) for n, t in plan.eval.items())]:
        lengths = [len(task.prompt_ids) for task in tasks]
        say(f"{name}: {len(tasks):,} prompts of {min(lengths):,} to {max(lengths):,} tokens")
    first = plan.train[0]
    say(f"first prompt: {plan.model.tokenizer.decode(first.prompt_ids)!r:.2000}")
    if answers := reference_answers(first.columns):
        say(f"its answer: {' or '.join(map(repr, answers)):.200}")
    say(f"reward: {' + '.join(f'{r.weight:g} x {r.name}' for r in plan.config.reward)}")
    step = max(run_dir.saved_checkpoints(), default=0)
    say(f"OK: would {f'resume from step {step}' if step else 'start a new run'} in {run_dir.path}")


def _evaluate(args: argparse.Namespace) -> None:
    """evaluate `model` alone, and print the metrics as JSON"""
    from open_rl.config_file import load_config

    config = load_config(args.config, args.overrides)

    from open_rl.plan import make_plan
    from open_rl.rollout.client import Rollouts
    from open_rl.sizing import size_run

    plan = make_plan(config, training=False)
    logs = Path(tempfile.mkdtemp(prefix="open-rl-eval-"))
    with Rollouts(plan, size_run(plan), logs) as rollouts:
        print(json.dumps(rollouts.evaluate(), indent=2))
    shutil.rmtree(logs)  # After a failure they stay, and the error names them.


def _export(args: argparse.Namespace) -> None:
    """write a checkpoint as a Hugging Face folder"""
    from open_rl.config_file import load_config
    from open_rl.run_dir import RunDir

    run_dir = RunDir(args.run_dir)
    run_dir.require_known_format()
    saved = run_dir.saved_checkpoints()
    step = max(saved, default=None) if args.step is None else args.step
    if step not in saved:
        steps = ", ".join(map(str, saved))
        raise RunDirError(
            f"{run_dir.path} has "
            + (f"checkpoints of steps {steps} only" if saved else "no checkpoint")
        )
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        raise RunDirError(f"{args.out} exists and is not an empty folder")

    from open_rl.model.export import export_checkpoint

    dtype = args.dtype or load_config(run_dir.config).checkpoint.export_dtype
    export_checkpoint(saved[step], run_dir.description, args.out.resolve(), dtype)
    say(f"Wrote step {step} to {args.out}")
