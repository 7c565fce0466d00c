"""Refuses an env that gives no reward, or that gives the episodes of a group different problems."""

import random
import time
from collections.abc import Sequence
from itertools import zip_longest

from open_rl.config import Config
from open_rl.envs.workers.probe import Probe
from open_rl.errors import EnvError
from open_rl.rewards.routing import Reward
from open_rl.rollout.episode_runner import EpisodeRunner
from open_rl.rollout.turns import EpisodeLimits
from open_rl.types import Task

# This many rows are probed, each this many times. With fewer rows, each is probed more often.
_ROWS, _REPEATS, _MAX_REPEATS = 16, 3, 12
# A slow env is probed on fewer rows, but always twice on the first.
_SECONDS = 10.0
_DRAW_FROM_THE_ROW = 'Draw the problem from the row, as with random.Random(row["seed"])'


async def check_env(
    config: Config,
    tasks: Sequence[Task],
    rewards: Sequence[Reward],
    episode_runner: EpisodeRunner,
    limits: EpisodeLimits,
) -> None:
    """Probe the training `tasks`. Neither check applies if the objective reads no rewards."""
    if not (config.env.name and tasks and config.objective.uses_rewards):
        return
    probes = await _probe_rows(tasks, episode_runner, limits)
    causes = [probe.why_no_reward for _, episodes in probes for probe in episodes]
    # A teacher, or a user's own advantages, can teach without a reward.
    if causes and all(causes) and not (config.teacher or ":" in config.objective.advantages):
        for task in (t for t in tasks if not any(r.applies_to(t.columns) for r in rewards)):
            raise EnvError(
                f"env: {config.env.name} can never give a reward: {causes[0]}. No `reward` in the "
                f"config applies to {task.origin} either, so there is nothing to learn from"
            )
    if config.env.check_same_problem and config.rollout.samples_per_prompt > 1:
        is_remote = config.env.name == "openenv"
        fix = "The server must use the `seed` of a reset" if is_remote else _DRAW_FROM_THE_ROW
        for task, episodes in probes:
            if difference := _difference(episodes, is_remote):
                raise EnvError(
                    f"env: episodes of {task.origin} begin from different problems, so their "
                    f"rewards cannot be compared: {difference}. {fix}. If the problem is in fact "
                    "the same, set env.check_same_problem=false"
                )


async def _probe_rows(
    tasks: Sequence[Task], episode_runner: EpisodeRunner, limits: EpisodeLimits
) -> list[tuple[Task, list[Probe]]]:
    """Begin several episodes of the first row, and of a fixed sample of the others."""
    others = random.Random(0).sample(range(1, len(tasks)), min(len(tasks), _ROWS) - 1)
    probes: list[tuple[Task, list[Probe]]] = [(tasks[place], []) for place in (0, *others)]
    deadline = time.monotonic() + _SECONDS
    for task, episodes in probes:
        for attempt in range(min(_ROWS * _REPEATS // len(probes), _MAX_REPEATS)):
            if time.monotonic() > deadline and (attempt > 1 or task is not tasks[0]):
                return probes
            try:
                episodes.append(await episode_runner.probe(task, limits))
            except (EnvError, TimeoutError):  # In a run, such a row's episodes abstain.
                break
    return probes


def _difference(episodes: Sequence[Probe], is_remote: bool) -> str | None:
    """Describe the evidence that the episodes have different problems, if there is any."""
    if len(openings := sorted({probe.opening for probe in episodes})) > 1:
        pairs = enumerate(zip_longest(*openings[:2]))
        start = max(0, next(place for place, (a, b) in pairs if a != b) - 30)
        first, second = (opening[start : start + 80] for opening in openings[:2])
        return f"one begins with ...{first}..., and another with ...{second}..."
    names = sorted({name for probe in episodes for name in probe.state})
    drawn = [name for name in names if len({probe.state.get(name) for probe in episodes}) > 1]
    answers_differ = len({probe.answers for probe in episodes}) > 1
    if is_remote and (drawn or answers_differ):
        what = "hidden fields of the first observation" if drawn else "answers to the same action"
        return f"the server's {what} differ"
    # An attribute alone may be a counter or a port, and answers alone may be a game's own noise.
    if drawn and (answers_differ or len({probe.random_state for probe in episodes} - {None}) > 1):
        return f"they look alike, but `self.{drawn[0]}` differs after `reset`"
    return None
