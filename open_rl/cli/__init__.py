"""The `open-rl` command, which takes a command line and gives an exit status.

`parser.py` declares every command and its arguments. Each command has a module of its own, which
is imported only when that command runs, so that `--help` and usage errors appear at once.
"""

from open_rl.cli.entry_point import main

__all__ = ["main"]
