"""Turns a signal, or the loss of the terminal, into a request to stop at a checkpoint."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from open_rl.system.terminal import console, say

# The exit status of a command that a signal has stopped.
INTERRUPTED = 130
# Each of these would end the process at once. A closed terminal sends SIGHUP, and schedulers send
# the others as a warning that time is running out.
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop a run. One that is ignored, as under nohup, stays ignored."""
    handled = [name for name in _OTHER_SIGNALS if signal.getsignal(name) != signal.SIG_IGN]
    return [signal.SIGINT, signal.SIGTERM, *handled]


class StopRequest:
    """Records that the run should stop.

    Once training begins, a stop is `deferred` until a checkpoint is saved. Before that there is
    nothing to save, so a signal raises KeyboardInterrupt at once.
    """

    def __init__(self, *, deferred: bool = False) -> None:
        self.deferred, self._signalled = deferred, False

    @property
    def asked(self) -> bool:
        return self._signalled or console.lost

    @contextmanager
    def listening(self, *, restore_all: bool = True) -> Iterator[None]:
        """Handle the stop signals, and afterwards put the earlier handlers back.

        Without `restore_all`, SIGINT and SIGTERM are left to the Trainer, which restores those two.
        """
        earlier = {name: signal.signal(name, self._handle) for name in stop_signals()}
        try:
            yield
        finally:
            for name, handler in earlier.items():
                if restore_all or name in _OTHER_SIGNALS:
                    signal.signal(name, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        # Schedulers and shells send their signals more than once, so only a second Ctrl-C quits.
        again, self._signalled = self._signalled, True
        if again and number != signal.SIGINT:
            return
        if again or not self.deferred:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            say("Stopping, with a checkpoint. Press Ctrl-C again to quit now.")
