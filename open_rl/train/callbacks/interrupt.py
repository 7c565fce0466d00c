"""Makes the first Ctrl-C stop the run at a checkpoint, and the second stop it at once."""

import signal
from dataclasses import dataclass
from typing import ClassVar

from olmo_core.train.callbacks import Callback

from open_rl.terminal import say


@dataclass
class InterruptCallback(Callback):
    """The Trainer puts the earlier handler back when it ends."""

    priority: ClassVar[int] = 5  # In place before anything waits for the sampler.

    _started: bool = False

    def pre_train(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # There is nothing to save yet.

    def pre_optim_step(self) -> None:
        if not self._started:
            self._started = True
            signal.signal(signal.SIGINT, self._stop_after_step)

    def _stop_after_step(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.trainer.cancel_run("Ctrl-C")
        say("Stopping after this step, with a checkpoint. Press Ctrl-C again to quit now.")
