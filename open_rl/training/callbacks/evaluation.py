"""Evaluates before the first step, every N steps and after the last."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import ranks_can_act_together
from open_rl.rollout.client import Rollouts

log = logging.getLogger(__name__)


class PeriodicEvaluation(Callback):
    every: int | None
    _begun_step: int | None = None
    _evaluated_step: int | None = None

    def evaluate(self) -> None:
        """Called on every rank. Now or later, it calls `report`."""
        raise NotImplementedError

    def report(self, step: int, metrics: dict[str, float]) -> None:
        self._evaluated_step = step
        if step == self.step:
            for name, value in metrics.items():
                self.trainer.record_metric(name, value)
        else:  # The Trainer would file them under the current step.
            for callback in self.trainer.callbacks.values():
                callback.log_metrics(step, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated_step": self._evaluated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._begun_step = self._evaluated_step = state_dict["evaluated_step"]

    def pre_train(self) -> None:
        self._evaluate_if_due()  # At step 0, or for an evaluation that a stop cut short.

    def post_step(self) -> None:
        self._evaluate_if_due()

    def _evaluate_if_due(self) -> None:
        step, last, every = self.step, self._begun_step, self.every
        periodic = last is None or (every and step // every > last // every)
        if step != last and (periodic or step == self.trainer.max_steps):
            start = time.perf_counter()
            self.evaluate()
            self._begun_step = step
            self.trainer.record_metric("time/eval", time.perf_counter() - start)


@dataclass
class EvalCallback(PeriodicEvaluation):
    """One version of the weights answers every prompt.

    In the `background`, training goes on, and a result reaches `log_metrics` after later steps.
    """

    rollouts: Rollouts
    every: int | None = None
    background: bool = False

    def post_step(self) -> None:
        self._collect(wait=False)
        super().post_step()

    def on_error(self, exc: BaseException) -> None:
        if ranks_can_act_together(exc):  # A checkpoint follows, and an error here would stop it.
            with suppress(Exception):
                self._collect(wait=False)

    def evaluate(self) -> None:
        self._collect(wait=True)
        if self._evaluated_step != self.step:
            # The first is a baseline, whose weights no checkpoint would keep.
            self.rollouts.begin_evaluation(before_next_step=self._begun_step is None)
            self._begun_step = self.step
            if not self.background or self.step == self.trainer.max_steps:
                self._collect(wait=True)

    def _collect(self, *, wait: bool) -> None:
        if result := self.rollouts.finished_evaluation(wait=wait):
            step, begun = result[0], self._begun_step
            if step != begun:
                log.warning(f"No actor was left, so step {step} is evaluated in place of {begun}.")
            self.report(*result)
