"""Decides which rewards apply to a row, and finds the rows that none could judge."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from open_rl.config import RewardConfig
from open_rl.data.cells import decoded
from open_rl.data.rows import dataset_names
from open_rl.errors import ConfigError, nearest
from open_rl.rewards.verifiers.base import Row, Verifier
from open_rl.rewards.verifiers.registry import VERIFIER_OF_DATASET, build_verifier
from open_rl.types import Task

AUTO = "auto"
# open-instruct's datasets whose `ground_truth` is tests or constraints, and not an answer.
_NO_ANSWER = re.compile(r"ifeval(_old)?|code(_stdio)?|general-\w+")
_COMPARE_ANSWERS = ("math", "exact", "choice", "f1")


@dataclass(frozen=True)
class Reward:
    config: RewardConfig
    # None for a user's function.
    verifier: Verifier | None

    @property
    def judges_answer(self) -> bool:
        return self.verifier is None or self.verifier.judges_answer

    def row_for(self, columns: Row) -> Row | None:
        """The row as this reward should see it; None if its `datasets` leave the row out."""
        if not self.config.datasets:
            return columns
        wanted, names = [name.lower() for name in self.config.datasets], _datasets(columns)
        place = next((i for i, name in enumerate(names) if name in wanted), None)
        if place is None:
            return None
        truths = decoded(columns.get("ground_truth"))
        if len(names) > 1 and isinstance(truths, list) and len(truths) == len(names):
            return {**columns, "ground_truth": truths[place]}
        return columns

    def applies_to(self, columns: Row) -> bool:
        return (row := self.row_for(columns)) is not None and not self.problem(row)

    def problem(self, row: Row) -> str | None:
        if self.verifier is None:
            return None
        if self.config.name in _COMPARE_ANSWERS and not self.config.datasets:
            for name in filter(_NO_ANSWER.fullmatch, _datasets(row)):
                return f"its dataset, {name}, is not one for {self.config.name}; see reward: auto"
        return self.verifier.problem(row)


def resolve_rewards(
    configs: Sequence[RewardConfig], tasks: Sequence[Task], packages: Sequence[str] = ()
) -> list[Reward]:
    """Replaces `auto` by a verifier for each dataset that no other reward takes.

    `packages` are those of `sandbox.packages`.
    """
    rewards = [Reward(c, build_verifier(c, packages)) for c in configs if c.name != AUTO]
    everywhere = {reward.config.name for reward in rewards if not reward.config.datasets}
    for auto in (config for config in configs if config.name == AUTO):
        if auto.options or auto.datasets:
            raise ConfigError("reward: auto takes no options or datasets; give them to a verifier")
        datasets = defaultdict(list)
        for name in sorted(_all_datasets(tasks) & VERIFIER_OF_DATASET.keys() - _listed(rewards)):
            datasets[VERIFIER_OF_DATASET[name]].append(name)
        for verifier in sorted(datasets.keys() - everywhere):
            config = auto.model_copy(update={"name": verifier, "datasets": datasets[verifier]})
            rewards.append(Reward(config, build_verifier(config, packages)))
    return rewards


def unjudgeable(
    configs: Sequence[RewardConfig], rewards: Sequence[Reward], tasks: Sequence[Task], env: bool
) -> list[tuple[Task, str]]:
    """Return each task whose answer nothing would judge, with the cause."""
    auto = any(config.name == AUTO for config in configs)
    known = _listed(rewards) | VERIFIER_OF_DATASET.keys()
    judges = [reward for reward in rewards if reward.judges_answer] or ([] if auto else rewards)
    hint = cache(partial(nearest, choices=VERIFIER_OF_DATASET))  # It is slow, and names repeat.
    problems = []
    for task in tasks:
        names = _datasets(task.columns)
        if auto and (unknown := next((name for name in names if name not in known), None)):
            cause = (
                f"no verifier is known for its dataset, {unknown}; "
                f"{hint(unknown)} (or list it under a reward's `datasets`)"
            )
            problems.append((task, cause))
        elif not (env or any(reward.applies_to(task.columns) for reward in judges)):
            causes = (r.problem(row) for r in judges if (row := r.row_for(task.columns)))
            lacking = "it has no `dataset` to pick a verifier by; set `reward`"
            cause = next(causes, None) or ("no reward lists its dataset" if names else lacking)
            problems.append((task, cause))
    return problems


def unused_rewards(rewards: Sequence[Reward], tasks: Sequence[Task]) -> list[str]:
    """A reward may pass over a row that another judges, but not over every row."""
    problems = []
    for reward in (r for r in rewards if not any(r.applies_to(task.columns) for task in tasks)):
        rows = ((task, reward.row_for(task.columns)) for task in tasks)
        cause = next((f"{task.origin}: {reward.problem(row)}" for task, row in rows if row), None)
        if cause is None:
            wanted, names = reward.config.datasets[0], sorted(_all_datasets(tasks))[:20]
            hint = f"; {nearest(wanted, names)}" if names else ""
            cause = f"no row has the `dataset` {wanted}{hint}"
        problems.append(f"reward {reward.config.name} applies to no row: {cause}")
    return problems


def _datasets(columns: Row) -> list[str]:
    return [name.lower() for name in dataset_names(columns)]


def _all_datasets(tasks: Sequence[Task]) -> set[str]:
    return {name for task in tasks for name in _datasets(task.columns)}


def _listed(rewards: Sequence[Reward]) -> set[str]:
    return {name.lower() for r in rewards if r.judges_answer for name in r.config.datasets}
