"""The data loaders. A batch is a `RankBatch`, with the `metrics` of its step added."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from open_rl.errors import RolloutError
from open_rl.rollout.client import RolloutClient
from open_rl.rollout.service import Step
from open_rl.rollout.stream import StreamState

log = logging.getLogger(__name__)


class StepLoader(DataLoaderBase):
    """Yields one batch for each step. Its state is a place in the shuffled tasks."""

    def __init__(self, work_dir: str | Path, steps_per_epoch: int) -> None:
        ranks = get_world_size()
        # A step has no fixed size in tokens, but OLMo-core wants one that the ranks divide.
        super().__init__(
            work_dir=work_dir, global_batch_size=ranks, dp_world_size=ranks, dp_rank=get_rank()
        )
        self._state, self._steps_per_epoch = StreamState(), steps_per_epoch

    def next_batch(self) -> dict[str, Any]:
        raise NotImplementedError

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        while self.batches_processed < self.total_batches:
            yield self.next_batch()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._state) | {"batches_processed": self.batches_processed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        self.batches_processed = state.pop("batches_processed", 0)
        self._state = StreamState(**state)

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return int(batch["token_counts"].sum())

    @property
    def total_batches(self) -> int:
        return self._steps_per_epoch

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        self._epoch = epoch  # `Order` itself reshuffles the tasks each time that they run out.

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # This tells the Trainer to skip its dry run.


class RolloutDataLoader(StepLoader):
    """Yields the steps that `WeightSyncCallback` has waited for. Fetching one starts no collective.

    :param rollouts: The run's `Rollouts`.
    :param work_dir: A local folder, which OLMo-core's loaders require.
    """

    def __init__(self, rollouts: RolloutClient, work_dir: str | Path) -> None:
        super().__init__(work_dir, rollouts.steps_per_epoch)
        self._rollouts = rollouts
        self._ready: Step | None = None

    def wait_for_step(self) -> None:
        """Wait on every rank for the next step's rollouts, unless the epoch has no step left."""
        if self.batches_processed < self.total_batches:
            start = time.perf_counter()
            self._ready = self._rollouts.next_step(self._state, self.dp_world_size)
            self._ready.metrics["time/wait_for_rollouts"] = time.perf_counter() - start

    def next_batch(self) -> dict[str, Any]:
        step, self._ready = self._ready, None
        if step is None:
            raise RolloutError("add a WeightSyncCallback, to publish the weights after every step")
        self._state = step.state
        for notice in step.notices:
            log.warning(notice)
        return {**step.batch, "metrics": step.metrics, "solved": step.solved}
