"""Turns Ctrl-C and SIGTERM into a request to stop at a checkpoint."""

import signal

from open_rl.terminal import say

# The exit status of a command that a signal has stopped.
INTERRUPTED = 130


class StopRequest:
    """Until it is `patient`, there is nothing to save, and a signal ends the process at once."""

    def __init__(self, *, patient: bool = False) -> None:
        self.patient, self.asked = patient, False

    def listen(self) -> None:
        for name in (signal.SIGINT, signal.SIGTERM):
            signal.signal(name, self._handle)

    def _handle(self, number: int, _: object) -> None:
        # Schedulers send SIGTERM more than once, so only Ctrl-C can insist.
        again, self.asked = self.asked, True
        if number == signal.SIGTERM and again:
            return
        if again or not self.patient:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            say("Stopping, with a checkpoint. Press Ctrl-C again to quit now.")
