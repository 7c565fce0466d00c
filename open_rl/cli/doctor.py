"""`open-rl doctor` tests and times this machine's GPU path."""

from argparse import Namespace

from open_rl.config.file import load_config


def run(args: Namespace) -> int:
    config = load_config(args.config, args.overrides) if args.config else None

    # Importing torch takes seconds, so a bad config is refused first.
    from open_rl.doctor.runner import Doctor

    return 0 if Doctor().examine(config) else 1
