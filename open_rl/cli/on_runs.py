"""The commands that take a run folder."""

import argparse
from collections.abc import Callable
from pathlib import Path

from open_rl.errors import RunDirError
from open_rl.terminal import say


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    export = add("export", _export)
    export.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    export.add_argument("--step", type=int, help="default: the latest checkpoint")
    export.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: as in the run")


def _export(args: argparse.Namespace) -> None:
    """write a checkpoint as a Hugging Face folder"""
    from open_rl.config.file import load_config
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
