"""Decides which episodes are trained, and turns their rewards into advantages.

An advantage function takes one group's `rewards`, of shape [episodes], and returns that shape.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from open_rl.config.objective import ObjectiveConfig
from open_rl.errors import AdvantageError
from open_rl.objective.function import ObjectiveFunction
from open_rl.types import Episode, Group

_STD_EPSILON = 1e-6


def rewards_differ(rewards: Sequence[float | None] | np.ndarray) -> bool:
    """Return whether the rewards differ by more than rounding error. A None is ignored."""
    judged = [reward for reward in rewards if reward is not None]
    return bool(judged) and not math.isclose(min(judged), max(judged), rel_tol=1e-12, abs_tol=1e-12)


def centred(rewards: np.ndarray) -> np.ndarray:
    """Subtract the group's mean. Equal rewards give exactly 0, so no rounding error is trained."""
    return rewards - rewards.mean() if rewards_differ(rewards) else np.zeros_like(rewards)


def standardised(rewards: np.ndarray) -> np.ndarray:
    """Subtract the group's mean and divide by its standard deviation, as GRPO does."""
    return batch_normalised(rewards, rewards)


def batch_normalised(rewards: np.ndarray, step_rewards: np.ndarray) -> np.ndarray:
    """Subtract the group's mean, and divide by the deviation over the step's trained groups."""
    spread = step_rewards.std(ddof=1) if len(step_rewards) > 1 else 0.0
    return centred(rewards) / (spread + _STD_EPSILON)


def leave_one_out(rewards: np.ndarray) -> np.ndarray:
    """Subtract from each reward the mean of the group's other rewards, as RLOO does."""
    # For a group of n, that difference equals the centred reward times n / (n - 1).
    return centred(rewards) * len(rewards) / max(1, len(rewards) - 1)


def none(episodes: list[Episode]) -> np.ndarray:
    """Give every episode an advantage of 0, for objectives that use no rewards."""
    return np.zeros(len(episodes))


_BUILTINS: dict[str, Callable[..., np.ndarray]] = {
    function.__name__: function
    for function in (centred, standardised, batch_normalised, leave_one_out, none)
}


def select(group: Group, objective: ObjectiveConfig, drop_equal_rewards: bool) -> bool:
    """Set the status of each episode of a group, and return whether any of them is trained.

    An episode that an env began with another problem than most of its group loses its reward.
    An episode is not trained if it "abstained" (it has no reward), if its group has
    "equal_rewards", or if it was "truncated" under `objective.mask_truncated`. An objective that
    uses no rewards does train an episode without one, unless the episode failed or is empty.
    """
    if objective.uses_rewards:
        _keep_one_problem(group)
    dropped = drop_equal_rewards and not rewards_differ(group.rewards)
    for episode in group.episodes:
        broken = episode.score.failed or not episode.trained_tokens
        if episode.score.reward is None and (objective.uses_rewards or broken):
            episode.status = "abstained"
        elif dropped:
            episode.status = "equal_rewards"
        else:
            masked = objective.mask_truncated and episode.truncated
            episode.status = "truncated" if masked else "trained"
    return group.trained


def _keep_one_problem(group: Group) -> None:
    """Remove the reward of each episode whose opening is not the most common in its group.

    An environment may draw a different problem each time, and those rewards cannot be compared.
    """
    judged = [episode for episode in group.episodes if episode.score.reward is not None]
    openings = Counter(episode.text.opening for episode in judged)
    for episode in judged:
        if episode.text.opening != openings.most_common(1)[0][0]:
            episode.score.reward = None
            episode.score.error = (
                f"env: episodes of {group.task.origin} began from different problems. Draw the "
                "problem from the row, or see env.check_same_problem"
            )


class Advantages(ObjectiveFunction):
    """The function that `objective.advantages` names, applied to the groups of a step."""

    def __init__(self, config: ObjectiveConfig) -> None:
        inputs = ("rewards", "step_rewards", "episodes")
        super().__init__(config, "advantages", _BUILTINS, inputs, AdvantageError)

    def assign(self, groups: Sequence[Group]) -> list[Episode]:
        """Set the advantages in groups that `select` has seen, and return the trained episodes.

        An episode that abstained has no effect on the others. A truncated episode that is masked is
        not trained, but its reward still counts in its group's baseline.
        """
        kept = [group for group in groups if group.trained]
        judged = [[e for e in group.episodes if e.status != "abstained"] for group in kept]
        rewards = [np.array([e.score.reward for e in group], np.float64) for group in judged]
        step_rewards = np.concatenate([[], *rewards])
        step_rewards.flags.writeable = False
        for group, episodes, own in zip(kept, judged, rewards, strict=True):
            given = self(rewards=own, step_rewards=step_rewards, episodes=episodes)
            try:
                values = np.asarray(given, np.float64)
            except (TypeError, ValueError):
                values = np.empty(0)
            if values.shape != own.shape or not np.isfinite(values).all():
                raise self.fault(
                    f"must return a finite number for each reward, but for {own.tolist()} "
                    f"({group.task.origin}) it gave {given!r:.200}"
                )
            for episode, value in zip(episodes, values.tolist(), strict=True):
                episode.advantage = value
        return [episode for group in judged for episode in group if episode.status == "trained"]
