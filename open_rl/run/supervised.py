"""Supervised fine-tuning, in which written conversations take the place of rollouts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from olmo_core.distributed.utils import get_world_size

from open_rl.cluster.ranks import scatter_from_rank_zero
from open_rl.data.order import Order
from open_rl.packing.batches import RankBatch, rank_batches
from open_rl.run.plan import Plan
from open_rl.run.spec import RunSpec
from open_rl.training.callbacks.evaluation import PeriodicEvaluation
from open_rl.training.loader import StepLoader
from open_rl.training.module import GRPOTrainModule
from open_rl.training.sizing import TrainerSizing
from open_rl.types import Task


class DemonstrationLoader(StepLoader):
    """Yields `sft.conversations_per_step` conversations for each step.

    :param plan: The result of `make_plan`. Only rank 0 reads its tasks.
    :param sizing: The `trainer` of the result of `size_run`.
    :param work_dir: A local folder, which OLMo-core's loaders require.
    """

    def __init__(self, plan: RunSpec, sizing: TrainerSizing, work_dir: str | Path) -> None:
        super().__init__(work_dir, plan.steps_per_epoch)
        self._plan, self._sizing = cast(Plan, plan), sizing

    @cached_property
    def _order(self) -> Order:
        return self._plan.order()

    def next_batch(self) -> dict[str, Any]:
        draws = range(self._state.next_draw, self._state.next_draw + self._plan.step_tasks)
        self._state.step, self._state.next_draw = self._state.step + 1, draws.stop
        return scatter_from_rank_zero(partial(self._rank_batches, draws))

    def _rank_batches(self, draws: range) -> list[dict[str, Any]]:
        train = self._plan.train
        tasks = [train[self._order[draw]] for draw in draws]
        drawn = Counter(f"dataset/{task.dataset}/samples" for task in tasks)
        metrics = {"samples/trained": len(draws), "data/epochs": draws.stop / len(train), **drawn}
        return [{**batch, "metrics": metrics} for batch in _pack(tasks, self._sizing)]


@dataclass
class HeldOutLossCallback(PeriodicEvaluation):
    """Reports the loss on each eval set."""

    plan: RunSpec
    every: int | None = None

    def evaluate(self) -> None:
        module: Any = self.trainer.train_module
        self.report(self.step, held_out_losses(module, self.plan))


def held_out_losses(module: GRPOTrainModule, plan: RunSpec) -> dict[str, float]:
    """Return the mean loss of each eval set. Only rank 0 reads the plan's tasks."""

    def loss(name: str) -> float:
        batch = scatter_from_rank_zero(lambda: _pack(cast(Plan, plan).eval[name], module.sizing))
        return module.measure(batch)["loss/policy"]

    return {f"eval/{name}/loss": loss(name) for name in plan.eval_names}


def _pack(tasks: Sequence[Task], sizing: TrainerSizing) -> list[RankBatch]:
    """Pack demonstrations. An advantage of 1 makes the policy loss the cross-entropy."""
    episodes = [task.demonstration for task in tasks if task.demonstration]
    advantages = [1.0] * len(episodes)
    return rank_batches(
        episodes, advantages, sizing.pack_length, ranks=get_world_size(), pad=sizing.compile
    )
