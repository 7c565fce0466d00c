"""The `open-rl` command. Each subcommand imports only what it needs, so that it starts quickly."""

import argparse
import logging
import os
from collections.abc import Callable, Sequence

from open_rl.cli import dashboard, doctor, on_config, on_data, on_runs, report_page
from open_rl.cli import init as starter
from open_rl.errors import OpenRLError
from open_rl.system.signals import INTERRUPTED
from open_rl.system.terminal import discard_stdout, report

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
    args = _parse(argv)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.getLogger().addHandler(logging.NullHandler())  # Libraries warn as they are imported.
    # On a CPU, torch's CUDA build would warn that it has no GPU to compile extensions for.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    try:
        return args.run(args) or 0
    except OpenRLError as error:
        report(error)
        return 1
    except BrokenPipeError:  # As after `| head`.
        if "config" in args:
            raise
        discard_stdout()
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse takes no more overrides after a flag.
    if "overrides" in args and not any(word.startswith("-") for word in rest):
        args.overrides = [*args.overrides, *rest]
        return args
    return parser.parse_args(argv)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="open-rl", description="Reinforcement learning for language models."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., object]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    for group in (starter, doctor, on_config, on_data, on_runs, report_page, dashboard):
        group.add_commands(add)
    return parser
