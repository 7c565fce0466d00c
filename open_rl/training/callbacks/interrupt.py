"""Ends the Trainer's loop once a signal has asked the run to stop."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import ClassVar

from olmo_core.train.callbacks import Callback

from open_rl.system.signals import StopRequest


@dataclass
class InterruptCallback(Callback):
    """Replaces the Trainer's signal handlers, which cannot end a wait for the sampler."""

    priority: ClassVar[int] = 5  # The handlers are in place before anything waits for the sampler.

    request: StopRequest = field(default_factory=StopRequest)
    _listening: ExitStack = field(default_factory=ExitStack)

    def is_asked(self) -> bool:
        return self.request.asked

    def pre_train(self) -> None:
        self._listening.enter_context(self.request.listening(restore_all=False))
        self.request.deferred = True

    def post_step(self) -> None:
        if self.request.asked:
            self.trainer.cancel_run("a signal")

    def post_train(self) -> None:
        """Listen again during the last save, since the Trainer has just removed its handlers."""
        self._listening.enter_context(self.request.listening())

    def close(self) -> None:
        self._listening.close()
