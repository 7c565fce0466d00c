"""Supervised fine-tuning: written conversations take the place of rollouts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_core.distributed.utils import get_rank, get_world_size

from open_rl.batch import RankBatch, rank_batches
from open_rl.episode import Task
from open_rl.plan import Plan
from open_rl.sizing import TrainerSizing
from open_rl.train.callbacks.evaluation import PeriodicEvaluation
from open_rl.train.loader import StepLoader
from open_rl.train.module import GRPOTrainModule


class DemonstrationLoader(StepLoader):
    def __init__(self, plan: Plan, sizing: TrainerSizing, work_dir: str | Path) -> None:
        super().__init__(work_dir)
        self._plan, self._sizing, self._order = plan, sizing, plan.order()

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        train, size = self._plan.train, self._plan.config.sft.conversations_per_step
        while True:
            first = self._cursor.next_draw
            tasks = [train[self._order[draw]] for draw in range(first, first + size)]
            self._cursor.step, self._cursor.next_draw = self._cursor.step + 1, first + size
            drawn = Counter(f"dataset/{task.dataset}/samples" for task in tasks)
            metrics = {"samples/trained": size, "data/epochs": (first + size) / len(train), **drawn}
            yield {**_batch(tasks, self._sizing), "metrics": metrics}


@dataclass
class HeldOutLossCallback(PeriodicEvaluation):
    sets: dict[str, list[Task]]
    every: int | None = None

    def evaluate(self) -> dict[str, float]:
        module: Any = self.trainer.train_module
        return held_out_losses(module, self.sets)


def held_out_losses(module: GRPOTrainModule, sets: dict[str, list[Task]]) -> dict[str, float]:
    return {
        f"eval/{name}/loss": module.measure(_batch(tasks, module.sizing))["loss/policy"]
        for name, tasks in sets.items()
    }


def _batch(tasks: Sequence[Task], sizing: TrainerSizing) -> RankBatch:
    """Every rank packs the same tasks in the same way, and keeps its share."""
    episodes = [task.demonstration for task in tasks if task.demonstration]
    return rank_batches(
        episodes,
        [1.0] * len(episodes),
        sizing.pack_length,
        ranks=get_world_size(),
        pad=sizing.compile,
    )[get_rank()]
