"""Decides which rewards apply to a row, and finds the rows that none could judge."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from open_rl.config import RewardConfig
from open_rl.data.rows import dataset_names
from open_rl.episode import Task
from open_rl.errors import nearest
from open_rl.rewards.builtin import VERIFIER_OF_DATASET, build_verifier
from open_rl.rewards.verifier import Row, Verifier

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
        truths = columns.get("ground_truth")
        paired = isinstance(columns["dataset"], list) and isinstance(truths, list)
        if paired and truths and len(truths) == len(names) and not _is_one_test(names, truths):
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


def resolve_rewards(configs: Sequence[RewardConfig], tasks: Sequence[Task]) -> list[Reward]:
    """Replaces `auto` by a verifier for each dataset that no other reward lists."""
    rewards = [Reward(config, build_verifier(config)) for config in configs if config.name != AUTO]
    taken = {name.lower() for r in rewards if r.judges_answer for name in r.config.datasets}
    for auto in (config for config in configs if config.name == AUTO):
        names = set(map(str.lower, auto.datasets)) or {
            n for t in tasks for n in _datasets(t.columns)
        }
        datasets: dict[str, list[str]] = {}
        for name in sorted((names - taken) & VERIFIER_OF_DATASET.keys()):
            datasets.setdefault(VERIFIER_OF_DATASET[name], []).append(name)
        for verifier, names_of in datasets.items():
            config = auto.model_copy(update={"name": verifier, "datasets": names_of})
            rewards.append(Reward(config, build_verifier(config)))
    return rewards


def unjudgeable(
    configs: Sequence[RewardConfig], rewards: Sequence[Reward], tasks: Sequence[Task], env: bool
) -> list[str]:
    """A reward may pass over a row that another judges, but not over every row."""
    auto = any(config.name == AUTO for config in configs)
    needs_judge = auto or any(reward.judges_answer for reward in rewards)
    listed = {name.lower() for r in rewards if r.judges_answer for name in r.config.datasets}
    problems, idle = [], {id(reward): "" for reward in rewards}
    for task in tasks:
        judged, causes = env, []
        for reward in rewards:
            if (row := reward.row_for(task.columns)) is None:
                continue
            if cause := reward.problem(row):
                causes.append(cause)
                if idle.get(id(reward)) == "":
                    idle[id(reward)] = f"{task.origin}: {cause}"
            else:
                judged |= reward.judges_answer or not needs_judge
                idle.pop(id(reward), None)
        names = _datasets(task.columns)
        if auto and (unknown := [name for name in names if name not in listed]):
            hint = nearest(unknown[0], VERIFIER_OF_DATASET)
            problems.append(
                f"{task.origin}: no verifier is known for its dataset, {unknown[0]}; {hint} "
                "(or list it under a reward's `datasets`)"
            )
        elif not judged:
            lacking = "no reward lists its dataset" if names else "it has no `dataset` to pick a "
            cause = (
                causes[0] if causes else lacking + ("" if names else "verifier by; set `reward`")
            )
            problems.append(f"{task.origin}: {cause}")
    return problems or list(filter(None, idle.values()))


def _datasets(columns: Row) -> list[str]:
    return [name.lower() for name in dataset_names(columns)]


def _is_one_test(names: list[str], truths: list[object]) -> bool:
    """With `dataset: [code]`, a bare list of one test is the tests, not a list of test lists."""
    first = truths[0]
    return VERIFIER_OF_DATASET.get(names[0]) == "code" and (
        isinstance(first, dict) or str(first).startswith("assert")
    )
