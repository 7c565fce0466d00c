"""Ends a run early, as a success, once the policy has solved its training set."""

from typing import Any

from olmo_core.train import Duration
from olmo_core.train.callbacks import Callback

from open_rl.system.terminal import say


class SolvedCallback(Callback):
    """Makes the current step the last, so that it is evaluated, saved and exported as such."""

    _reason: str | None = None

    def pre_step(self, batch: dict[str, Any]) -> None:
        self._reason = batch.get("solved")

    def post_train_batch(self) -> None:
        """Shorten the duration only now, since it also sets the step's learning rate."""
        if self._reason:
            say(f"The training set is solved, so step {self.step} is the last: {self._reason}.")
            self.trainer.max_duration = Duration.steps(self.step)
