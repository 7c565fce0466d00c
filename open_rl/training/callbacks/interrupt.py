"""Ends the Trainer's loop once a signal has asked the run to stop."""

from dataclasses import dataclass
from typing import ClassVar

from olmo_core.train.callbacks import Callback

from open_rl.system.signals import StopRequest


@dataclass
class InterruptCallback(Callback):
    priority: ClassVar[int] = 5  # In place before anything waits for the sampler.

    request: StopRequest

    def pre_train(self) -> None:
        self.request.listen()  # The Trainer has just put its own handlers in place of these.
        self.request.patient = True

    def post_step(self) -> None:
        if self.request.asked:
            self.trainer.cancel_run("a signal")
