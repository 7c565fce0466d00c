"""The data loader: each step, it takes a batch from the rollout process."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from olmo_core.data import DataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size

from open_rl.rollout.client import Rollouts
from open_rl.rollout.stream import StreamState

log = logging.getLogger(__name__)


class StepLoader(DataLoaderBase):
    """One endless epoch. A batch is a `RankBatch`, with the step's `metrics`."""

    def __init__(self, work_dir: str | Path) -> None:
        ranks = get_world_size()
        # A step has no fixed size in tokens, but OLMo-core wants one that the ranks divide.
        super().__init__(
            work_dir=work_dir, global_batch_size=ranks, dp_world_size=ranks, dp_rank=get_rank()
        )
        self._cursor = StreamState()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._cursor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._cursor = StreamState(**state_dict)

    def global_num_tokens_in_batch(self, batch: dict[str, Any]) -> int:
        return int(batch["token_counts"].sum())

    @property
    def total_batches(self) -> None:
        return None

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        self._epoch = epoch  # The order reshuffles the tasks each time they run out.

    def get_mock_batch(self) -> dict[str, Any]:
        raise NotImplementedError  # Tells the Trainer to skip its dry run.


class RolloutDataLoader(StepLoader):
    def __init__(self, rollouts: Rollouts, work_dir: str | Path) -> None:
        super().__init__(work_dir)
        self._rollouts = rollouts

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        while True:
            start = time.perf_counter()
            step = self._rollouts.next_step(self._cursor, self.dp_world_size)
            self._cursor = step.cursor
            for notice in step.notices:
                log.warning(notice)
            metrics = step.metrics | {"time/wait_for_rollouts": time.perf_counter() - start}
            yield {**step.batch, "metrics": metrics, "solved": step.solved}
