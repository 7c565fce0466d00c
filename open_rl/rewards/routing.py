"""Decides which rewards apply to a row, and finds the rows that no reward could judge."""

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
# In these datasets of open-instruct, `ground_truth` holds tests or constraints, not an answer.
_NO_ANSWER = re.compile(r"ifeval(_old)?|code(_stdio)?|general-\w+")
# These verifiers would misread such a `ground_truth` as the reference answer.
_COMPARE_ANSWERS = ("math", "exact", "choice", "f1")


@dataclass(frozen=True)
class Reward:
    """One reward of the run. `verifier` is None if the reward is a user's function."""

    config: RewardConfig
    verifier: Verifier | None

    @property
    def judges_answer(self) -> bool:
        """Whether the reward grades the answer itself, and not just its format or length."""
        return self.verifier is None or self.verifier.judges_answer

    def row_for(self, columns: Row) -> Row | None:
        """Return the row as this reward sees it, or None if the reward's `datasets` exclude it.

        A row of open-instruct may list several datasets, each with its own `ground_truth`. The
        reward then sees only the ground truth of its own dataset.
        """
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
        """Return the reason why this reward cannot judge the row, or None if it can."""
        if self.verifier is None:
            return None
        if self.config.name in _COMPARE_ANSWERS and not self.config.datasets:
            for name in filter(_NO_ANSWER.fullmatch, _datasets(row)):
                return f"its dataset, {name}, is not one for {self.config.name}; see reward: auto"
        return self.verifier.problem(row)


def resolve_rewards(
    configs: Sequence[RewardConfig], tasks: Sequence[Task], packages: Sequence[str] = ()
) -> list[Reward]:
    """Build the rewards, replacing `auto` by a verifier for each dataset that no reward lists.

    `packages` is the config's `sandbox.packages`, which the `code` verifier needs.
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
    """Return each task whose answer no reward would judge, with the reason.

    `env` says whether the run has an environment, which can give a reward for any task.
    """
    auto = any(config.name == AUTO for config in configs)
    known = _listed(rewards) | VERIFIER_OF_DATASET.keys()
    judges = [reward for reward in rewards if reward.judges_answer] or ([] if auto else rewards)
    # Finding the nearest name is slow, and the same unknown name occurs in many rows.
    hint = cache(partial(nearest, choices=VERIFIER_OF_DATASET))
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
    """Return an error message for each reward that applies to none of the tasks."""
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
    """Return the datasets that are named by a reward that judges answers."""
    return {name.lower() for r in rewards if r.judges_answer for name in r.config.datasets}
