"""Turns a signal, or the loss of the terminal, into a request to stop at a checkpoint."""

import signal

from open_rl.system.terminal import console, say

# The exit status of a command that a signal has stopped.
INTERRUPTED = 130
# Each of these would end the process at once. A closed terminal sends SIGHUP, and schedulers send
# the others as a warning that time is running out.
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop a run. One that is ignored, as under nohup, stays ignored."""
    heeded = [name for name in _OTHER_SIGNALS if signal.getsignal(name) != signal.SIG_IGN]
    return [signal.SIGINT, signal.SIGTERM, *heeded]


class StopRequest:
    """Until it is `patient`, there is nothing to save, and a signal ends the process at once."""

    def __init__(self, *, patient: bool = False) -> None:
        self.patient, self._signalled = patient, False

    @property
    def asked(self) -> bool:
        return self._signalled or console.lost

    def listen(self) -> None:
        for name in stop_signals():
            signal.signal(name, self._handle)

    def _handle(self, number: int, _: object) -> None:
        # Schedulers and shells send their signals more than once, so only Ctrl-C can insist.
        again, self._signalled = self._signalled, True
        if again and number != signal.SIGINT:
            return
        if again or not self.patient:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            say("Stopping, with a checkpoint. Press Ctrl-C again to quit now.")
