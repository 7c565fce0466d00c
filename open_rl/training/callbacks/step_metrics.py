"""Records the metrics that come with each batch, and where each step's time went."""

import time
from dataclasses import dataclass
from typing import Any, ClassVar

from olmo_core.train.callbacks import SpeedMonitorCallback


@dataclass
class StepMetricsCallback(SpeedMonitorCallback):
    """Stands in for OLMo-core's speed monitor, which assumes batches of one size."""

    # This runs early, so time/train omits the weight update and time/step omits the evaluation.
    priority: ClassVar[int] = 2

    _asked: float = 0.0
    _received: float = 0.0
    _tokens: int = 0

    def pre_load_batch(self) -> None:
        self._asked = time.perf_counter()

    def pre_step(self, batch: dict[str, Any]) -> None:
        self._received, self._tokens = time.perf_counter(), int(batch["token_counts"].sum())
        for name, value in batch.get("metrics", {}).items():
            self.trainer.record_metric(name, value)

    def post_train_batch(self) -> None:
        self.trainer.record_metric("time/train", time.perf_counter() - self._received)

    def post_step(self) -> None:
        seconds = time.perf_counter() - self._asked
        self.trainer.record_metric("time/step", seconds)
        self.trainer.record_metric("tokens/trained_per_second", self._tokens / seconds)
