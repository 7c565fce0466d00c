"""`open-rl init`."""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path

from open_rl.system.terminal import say


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    add("init", _init).add_argument(
        "folder", metavar="FOLDER", type=Path, nargs="?", default=".", help="default: this one"
    )


def _init(args: argparse.Namespace) -> None:
    """write a starter config, and data to train it on"""
    from open_rl.cli.starter import CONFIG, write_starter

    files = write_starter(folder := args.folder.expanduser())
    config = shlex.quote(str(folder / CONFIG))
    say(f"Wrote {', '.join(map(str, files))}. Next:")
    say(f"  open-rl check {config}    # reads the data, and shows the first prompt")
    say(f"  open-rl train {config}    # takes minutes on a CPU")
