"""`open-rl train`."""

import signal
from argparse import Namespace

from open_rl.errors import Stopped
from open_rl.run.train import train
from open_rl.system.signals import INTERRUPTED, stop_signals
from open_rl.system.terminal import say


def run(args: Namespace) -> int:
    try:
        train(args.config, args.overrides)
    except Stopped as stopped:
        for name in stop_signals():  # A scheduler may repeat its signal while this process exits.
            signal.signal(name, signal.SIG_IGN)
        say(str(stopped))
        return INTERRUPTED
    return 0
