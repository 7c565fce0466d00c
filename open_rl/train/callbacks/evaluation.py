"""Evaluates before the first step, every N steps and after the last."""

import time
from dataclasses import dataclass

from olmo_core.train.callbacks import Callback

from open_rl.rollout.client import Rollouts
from open_rl.train.ranks import on_first_rank


@dataclass
class EvalCallback(Callback):
    """The trainer waits, so one version of the weights answers every prompt."""

    rollouts: Rollouts
    every: int | None = None

    def pre_train(self) -> None:
        if self.step == 0:
            self._evaluate()

    def post_step(self) -> None:
        if self.step == self.trainer.max_steps or (self.every and self.step % self.every == 0):
            self._evaluate()

    def _evaluate(self) -> None:
        start = time.perf_counter()
        for name, value in on_first_rank(self.rollouts.evaluate).items():
            self.trainer.record_metric(name, value)
        self.trainer.record_metric("time/eval", time.perf_counter() - start)
