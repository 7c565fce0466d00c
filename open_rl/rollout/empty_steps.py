"""Decides what a series of steps with nothing to train on means: solved data, or a fault."""

from open_rl.errors import NoSignalError
from open_rl.rollout.stream import StepGroups
from open_rl.types import Group


class EmptySteps:
    """Counts the steps in a row that train nothing, and acts once there are `limit` of them.

    The training set is solved if every group of those steps passes. A group passes if most of its
    episodes have a reward, and each of those reaches both `goal` and its dataset's best so far, is
    not `wrong`, and is above 0 on each reward in `must_be_positive`.
    """

    def __init__(self, limit: int, goal: float, must_be_positive: set[str]) -> None:
        self._limit, self._goal, self._must_be_positive = limit, goal, must_be_positive
        # The reward that counts as solved in each dataset: the goal, or the best seen above it.
        self._full_rewards: dict[str, float] = {}
        self._empty = self._solved = 0

    def note(self, groups: StepGroups, metrics: dict[str, float]) -> str | None:
        """Return why the training set is solved, if it is. Raise if it teaches nothing."""
        everything = groups.by_draw.values()
        for group in everything:
            known = self._full_rewards.get(group.task.dataset, self._goal)
            judged = (reward for reward in group.rewards if reward is not None)
            self._full_rewards[group.task.dataset] = max([known, *judged])
        solved = not groups.kept and all(map(self._passes, everything))
        self._empty = 0 if groups.kept else self._empty + 1
        self._solved = self._solved + 1 if solved else 0
        if self._empty < self._limit:
            return None
        if self._solved >= self._limit:
            return f"every reply of the last {self._solved} steps earned the full reward"
        if solved:  # The next steps will show whether the data stays solved.
            return None
        errors = (episode.score.error for group in everything for episode in group.episodes)
        error = next(filter(None, errors), None)
        raise NoSignalError(
            f"for {self._empty} steps (rollout.max_empty_steps), no episode was left to "
            f"train on, so there is nothing to learn from. In the last, {self._cause(metrics)}."
            + (f" One reward error was: {error}" if error else "")
        )

    def _passes(self, group: Group) -> bool:
        scores = [episode.score for episode in group.episodes if episode.score.reward is not None]
        parts = (score.parts.get(name) for score in scores for name in self._must_be_positive)
        return (
            2 * len(scores) > len(group.episodes)
            and group.passes(self._full_rewards[group.task.dataset]) == len(scores)
            and not any(score.wrong for score in scores)
            and all(part is None or part > 0 for part in parts)
        )

    def _cause(self, metrics: dict[str, float]) -> str:
        if metrics["samples/dropped_truncated"]:
            return "objective.mask_truncated left no reply to train; raise rollout.max_tokens"
        if "reward/mean" not in metrics:
            return f"every reward abstained ({metrics['reward/timeouts']} timed out)"
        return (
            f"the mean reward is {metrics['reward/mean']:.3g} and "
            f"{metrics['reply/truncated_fraction']:.0%} of replies are truncated. The problems are "
            "too hard, or the reward misreads the replies. If that reward means solved, set "
            "eval.pass_reward to it"
        )
