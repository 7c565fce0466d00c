"""Declares every command and its arguments, with nothing but the standard library."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

# Each command has a line of help here, and a module of its name with a function `run(args)`.
_COMMANDS = {
    "init": "write a starter config, and data to train it on",
    "doctor": "test this machine's GPU path, and time it; download nothing",
    "train": "train, or resume what run_dir holds",
    "check": "validate config, data and rewards; load no weights",
    "eval": "evaluate `model` alone, and print the metrics as JSON",
    "launch": "train as a job on a cluster, which resumes after preemption",
    "mask": "show which tokens of each conversation are trained",
    "score": "score rows that carry a `completion`",
    "export": "write a checkpoint as a Hugging Face folder",
    "metrics": "recompute reward and reply metrics from the saved rollouts, as JSON lines",
    "replay": "run a saved step through the trainer again, with no sampler",
    "report": "write the curves and rollouts of runs as one HTML file",
    "dashboard": "save a wandb workspace that shows how runs are doing",
}


def parse_args(argv: Sequence[str] | None) -> Namespace:
    """Parse a command line. The result's `function` names the function that runs the command."""
    parser = ArgumentParser("open-rl", description="Reinforcement learning for language models.")
    subparsers, commands = parser.add_subparsers(required=True, metavar="COMMAND"), {}
    for name, summary in _COMMANDS.items():
        commands[name] = subparsers.add_parser(name, help=summary, description=summary)
        commands[name].set_defaults(function=f"open_rl.cli.{name}:run")
    _add_arguments(commands)
    args, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first flag, and leaves the later ones in `rest`.
    if "overrides" in args and not any(word.startswith("-") for word in rest):
        args.overrides = [*args.overrides, *rest]
        return args
    return parser.parse_args(argv)


def _add_arguments(commands: dict[str, ArgumentParser]) -> None:
    add = commands["init"].add_argument
    add("folder", metavar="FOLDER", type=Path, nargs="?", default=".", help="default: this one")

    add = commands["doctor"].add_argument
    add("config", metavar="CONFIG", nargs="?", help="a YAML file, whose largest step is also tried")

    add = commands["launch"].add_argument
    add("scheduler", choices=["slurm", "beaker"])
    add("--dry-run", action="store_true", help="only print the script or spec")

    for name in ("train", "check", "eval", "launch"):
        commands[name].add_argument("config", metavar="CONFIG", help="a YAML file")

    for name in ("mask", "score"):
        add = commands[name].add_argument
        add("file", metavar="FILE", help="a data file, glob, folder or Hub path")
        add("--json", action="store_true", help="print an object for each row")
        add("--limit", metavar="N", type=int, help="read only the first rows")
        add("--subset", metavar="NAME", help="of a Hub dataset")
        add("--split", metavar="NAME", help="of a Hub dataset (default: train)")
        add("--revision", metavar="REV", help="a Hub branch, tag or commit")
        text = "read a column under another name, such as answer=label; may be repeated"
        add("--columns", metavar="NAME=COLUMN", action="append", default=[], help=text)

    add = commands["mask"].add_argument
    add("--model", metavar="M", required=True, help="only its tokenizer is read")
    add("--template", metavar="FILE", help="a chat template in place of the model's")
    text = "for the template, such as enable_thinking=false"
    add("--option", metavar="key=value", action="append", default=[], help=text)

    text = "a name, or an entry in YAML; may be repeated (default: by each row's dataset)"
    commands["score"].add_argument("--reward", metavar="R", action="append", help=text)

    for name in ("export", "metrics", "replay"):
        commands[name].add_argument("run_dir", metavar="RUN_DIR")

    add = commands["export"].add_argument
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add("--step", type=int, help="default: the latest checkpoint")
    add("--dtype", choices=["float32", "bfloat16"], help="default: as in the run")
    add("--adapter", action="store_true", help="of a LoRA run: only a PEFT adapter")

    add = commands["replay"].add_argument
    add("--step", type=int, required=True)
    add("--json", action="store_true", help="print the replayed metrics as JSON")

    add = commands["report"].add_argument
    add("run_dirs", metavar="RUN_DIR", nargs="+", help="several are compared")
    add("--out", metavar="FILE", type=Path, help="default: report.html in the first RUN_DIR")
    text = "include the rollouts of these steps only; the curves stay whole"
    add("--steps", metavar="A-B", type=_step_range, default=range(sys.maxsize), help=text)

    add = commands["dashboard"].add_argument
    add("file", metavar="CONFIG", nargs="?", help="gives project and entity")
    add("--project", metavar="P", help="default: that of wandb.project")
    add("--entity", metavar="E", help="default: your default entity")
    add("--name", metavar="N", default="open-rl", help="default: %(default)s")
    add("--dry-run", action="store_true", help="only print the layout")

    # Overrides come after every other positional argument.
    for name in ("doctor", "train", "check", "eval", "launch", "replay"):
        text = "such as objective=cispo" if name == "replay" else "such as optim.lr=1e-6"
        add = commands[name].add_argument
        add("overrides", metavar="key=value", nargs="*", default=[], help=text)


def _step_range(text: str) -> range:
    ends = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not (ends and (steps := range(int(ends[1]), int(ends[2] or ends[1]) + 1))):
        raise ArgumentTypeError(f"expected a step or a range such as 40-60, not {text!r}")
    return steps
