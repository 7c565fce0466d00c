"""Evaluates before the first step, every N steps, and after the last step."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import ranks_can_act_together
from open_rl.errors import RolloutError
from open_rl.rollout.client import RolloutClient

log = logging.getLogger(__name__)


class PeriodicEvaluation(Callback):
    """Decides when an evaluation is due. Its only state is the last step that has a result."""

    every: int | None
    _evaluated_step: int | None = None

    def evaluate(self) -> None:
        """Start an evaluation, on every rank. Call `report` with its result, now or later."""
        raise NotImplementedError

    def last_started_step(self) -> int | None:
        return self._evaluated_step

    def report(self, step: int, metrics: dict[str, float]) -> None:
        self._evaluated_step = step
        if step == self.step:
            for name, value in metrics.items():
                self.trainer.record_metric(name, value)
        else:  # The Trainer would file these metrics under the current step.
            for callback in self.trainer.callbacks.values():
                callback.log_metrics(step, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated_step": self._evaluated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._evaluated_step = state_dict["evaluated_step"]

    def pre_train(self) -> None:
        self._evaluate_if_due()  # One is due at step 0, or if a stop cut the last one short.

    def post_step(self) -> None:
        self._evaluate_if_due()

    def post_train(self) -> None:
        if not self.trainer.is_canceled:  # Another callback may just have shortened the run.
            self._evaluate_if_due()

    def _evaluate_if_due(self) -> None:
        step, last, every = self.step, self.last_started_step(), self.every
        periodic = last is None or (every and step // every > last // every)
        if step != last and (periodic or step == self.trainer.max_steps):
            start = time.perf_counter()
            self.evaluate()
            self.trainer.record_metric("time/eval", time.perf_counter() - start)


@dataclass
class EvalCallback(PeriodicEvaluation):
    """Samples and scores every eval set, all with one version of the weights.

    :param rollouts: The run's `Rollouts`, whose publisher holds the running evaluation.
    :param every: The steps between two evaluations. With None, only the first and last happen.
    :param background: Whether training goes on meanwhile. A result then reaches the callbacks'
        `log_metrics` after the metrics of later steps.
    """

    rollouts: RolloutClient
    every: int | None = None
    background: bool = False

    def last_started_step(self) -> int | None:
        running = self.rollouts.publisher.evaluating_version
        return self._evaluated_step if running is None else running

    def pre_load_batch(self) -> None:
        """Finish the first evaluation before any update, since no checkpoint keeps its weights."""
        if self._evaluated_step is None:
            self._collect(wait=True)

    def post_step(self) -> None:
        self._collect(wait=False)
        super().post_step()

    def post_train(self) -> None:
        with suppress(RolloutError):  # An error here would stop the last checkpoint.
            super().post_train()
            self._collect(wait=not self.trainer.is_canceled)

    def on_error(self, exc: BaseException) -> None:
        if ranks_can_act_together(exc):
            with suppress(Exception):  # An error here would stop the checkpoint that follows.
                self._collect(wait=False)

    def evaluate(self) -> None:
        self._collect(wait=True)
        if self._evaluated_step != self.step:
            self.rollouts.publisher.start_evaluation()
            if not self.background or self.step == self.trainer.max_steps:
                self._collect(wait=True)

    def _collect(self, *, wait: bool) -> None:
        started = self.last_started_step()
        if result := self.rollouts.publisher.collect_evaluation(wait=wait):
            if (step := result[0]) != started:
                log.warning(
                    f"No actor was left, so step {step} is evaluated in place of {started}."
                )
            self.report(*result)
