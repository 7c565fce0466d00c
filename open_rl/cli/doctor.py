"""`open-rl doctor`."""

import argparse
from collections.abc import Callable


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    command = add("doctor", _doctor)
    command.add_argument(
        "config", metavar="CONFIG", nargs="?", help="a YAML file, whose largest step is also tried"
    )
    command.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="such as optim.lr=1e-6"
    )


def _doctor(args: argparse.Namespace) -> int:
    """test this machine's GPU path, and time it; download nothing"""
    from open_rl.config.file import load_config

    config = load_config(args.config, args.overrides) if args.config else None

    from open_rl.doctor.runner import Doctor

    return 0 if Doctor().examine(config) else 1
