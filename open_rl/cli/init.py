"""`open-rl init` writes a starter config and its data."""

import shlex
from argparse import Namespace

from open_rl.cli.starter.files import CONFIG, write_starter
from open_rl.system.terminal import say


def run(args: Namespace) -> None:
    files = write_starter(folder := args.folder.expanduser())
    config = shlex.quote(str(folder / CONFIG))
    say(f"Wrote {', '.join(map(str, files))}. Next:")
    say(f"  open-rl check {config}    # reads the data, and shows the first prompt")
    say(f"  open-rl train {config}    # takes minutes on a CPU")
