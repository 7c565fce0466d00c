"""Supervised fine-tuning: written conversations take the place of rollouts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from olmo_core.distributed.utils import get_world_size

from open_rl.cluster.ranks import scatter_from_rank_zero
from open_rl.packing.batches import RankBatch, rank_batches
from open_rl.run.plan import Plan
from open_rl.run.sizing.memory import TrainerSizing
from open_rl.training.callbacks.evaluation import PeriodicEvaluation
from open_rl.training.loader import StepLoader
from open_rl.training.module import GRPOTrainModule
from open_rl.types import Task


class DemonstrationLoader(StepLoader):
    def __init__(self, plan: Plan, sizing: TrainerSizing, work_dir: str | Path) -> None:
        super().__init__(work_dir)
        self._plan, self._sizing, self._order = plan, sizing, plan.order()

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        size = self._plan.config.sft.conversations_per_step
        while True:
            draws = range(self._cursor.next_draw, self._cursor.next_draw + size)
            self._cursor.step, self._cursor.next_draw = self._cursor.step + 1, draws.stop
            yield scatter_from_rank_zero(partial(self._step, draws))

    def _step(self, draws: range) -> list[dict[str, Any]]:
        train = self._plan.train
        tasks = [train[self._order[draw]] for draw in draws]
        drawn = Counter(f"dataset/{task.dataset}/samples" for task in tasks)
        metrics = {"samples/trained": len(draws), "data/epochs": draws.stop / len(train), **drawn}
        return [{**batch, "metrics": metrics} for batch in _batches(tasks, self._sizing)]


@dataclass
class HeldOutLossCallback(PeriodicEvaluation):
    sets: dict[str, list[Task]]
    every: int | None = None

    def evaluate(self) -> None:
        module: Any = self.trainer.train_module
        self.report(self.step, held_out_losses(module, self.sets))


def held_out_losses(module: GRPOTrainModule, sets: dict[str, list[Task]]) -> dict[str, float]:
    def loss(tasks: list[Task]) -> float:
        batch = scatter_from_rank_zero(lambda: _batches(tasks, module.sizing))
        return module.measure(batch)["loss/policy"]

    return {f"eval/{name}/loss": loss(tasks) for name, tasks in sets.items()}


def _batches(tasks: Sequence[Task], sizing: TrainerSizing) -> list[RankBatch]:
    episodes = [task.demonstration for task in tasks if task.demonstration]
    weights = [1.0] * len(episodes)
    return rank_batches(
        episodes, weights, sizing.pack_length, ranks=get_world_size(), pad=sizing.compile
    )
