"""Runs the command that a command line names, and turns its errors into an exit status."""

import logging
from collections.abc import Sequence
from pkgutil import resolve_name

from open_rl.cli.parser import parse_args
from open_rl.errors import OpenRLError
from open_rl.system.library_settings import library_settings
from open_rl.system.signals import INTERRUPTED
from open_rl.system.terminal import discard_stdout, report


def main(argv: Sequence[str] | None = None) -> int:
    """Run `open-rl` with these arguments, or with the process's own, and return the exit status."""
    args = parse_args(argv)
    # With no handler, the warnings that libraries log on import would reach the terminal.
    logging.getLogger().addHandler(logging.NullHandler())
    # On a CPU, torch's CUDA build would warn that it has no GPU to compile extensions for.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    try:
        with library_settings():
            return resolve_name(args.function)(args) or 0
    except OpenRLError as error:
        report(error)
        return 1
    except BrokenPipeError:
        # A command that takes a config has pipes to its workers too, so this may be a real fault.
        if "config" in args:
            raise
        discard_stdout()  # The reader of our output has gone, as `| head` does.
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
