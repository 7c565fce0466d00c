"""Waits out a reward or an environment that has stopped working, so that no prompt is lost."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from open_rl.errors import RewardError
from open_rl.rollout.group_runner import GroupRunner
from open_rl.types import Group, Task

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 10.0
# A probe runs a task again, to see whether an outage is over.
# A probe can fail by chance, or take longer than the whole wait, so one failure proves little.
_MIN_PROBES = 3
# The user is told once this many groups in a row have got no reward.
_FAILURES_TO_TELL = 8


@dataclass
class _Dataset:
    """The recent record of the reward and the env that one dataset uses."""

    successes: int = 0
    failures_in_a_row: int = 0
    failed_probes: int = 0
    # The latest task that got a reward. If it fails too, then no single row is at fault.
    good_task: Task | None = None
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Retries:
    """Samples a group again if all its episodes failed, once its dataset gets rewards again.

    The group stays in flight meanwhile, so the stream stalls and an outage uses up no steps. A
    group that fails twice while others succeed has a fault of its own, and is given up.

    With `needs_rewards`, a group whose rewards are all None also fails, provided that an earlier
    group of its dataset got a reward. A function that catches its errors gives None in an outage.
    """

    def __init__(
        self,
        group_runner: GroupRunner,
        tasks: Sequence[Task],
        seconds: float,
        tell: Callable[[str], None],
        needs_rewards: bool = False,
    ) -> None:
        self._group_runner, self._tasks, self._seconds, self._tell = (
            group_runner,
            tasks,
            seconds,
            tell,
        )
        self._needs_rewards = needs_rewards
        self._datasets: dict[str, _Dataset] = defaultdict(_Dataset)
        self._random = random.Random(0)

    def accept(self, group: Group) -> bool:
        """Record a finished group, and return False if it must go to `retry`."""
        name, dataset = group.task.dataset, self._datasets[group.task.dataset]
        failed = all(episode.score.failed for episode in group.episodes)
        if self._needs_rewards and not failed and set(group.rewards) == {None}:
            if not dataset.successes:
                return True
            failed = True
        if not failed:
            dataset.successes, dataset.good_task = dataset.successes + 1, group.task
        dataset.failures_in_a_row = dataset.failures_in_a_row + 1 if failed else 0
        if dataset.failures_in_a_row == _FAILURES_TO_TELL:
            self._tell(f"No reply of {name} gets a reward. Waiting and retrying: {_cause(group)}")
        return not failed

    async def retry(self, group: Group) -> Group:
        """Return the group that takes the place of one that failed. Raise if the outage lasts."""
        dataset, retried = self._datasets[group.task.dataset], False
        while True:
            failed_probes = dataset.failed_probes
            await self._wait_for_a_success(group)
            if retried and dataset.failed_probes == failed_probes:
                return group
            group, retried = await self._run_again(group.task), True
            if self.accept(group):
                return group

    async def _wait_for_a_success(self, failed: Group) -> None:
        """Probe the dataset with growing delays, until any of its groups gets a reward."""
        name, dataset = failed.task.dataset, self._datasets[failed.task.dataset]
        successes, start, probes = dataset.successes, time.monotonic(), 0
        async with dataset.probing:
            while dataset.successes == successes:
                waited = time.monotonic() - start
                if probes >= _MIN_PROBES and waited >= self._seconds:
                    raise RewardError(
                        f"no reply of {name} has got a reward for {waited:.0f} s "
                        f"(rollout.retry_seconds): {_cause(failed)}"
                    )
                await asyncio.sleep(min(_FIRST_DELAY * 2 ** min(probes, 10), _LONGEST_DELAY))
                if dataset.successes == successes:
                    probe = await self._run_again(dataset.good_task or self._any_task(name))
                    probes += 1
                    if not self.accept(probe):
                        failed, dataset.failed_probes = probe, dataset.failed_probes + 1

    def _any_task(self, dataset: str) -> Task:
        return self._random.choice([task for task in self._tasks if task.dataset == dataset])

    async def _run_again(self, task: Task) -> Group:
        """Run the task with a new seed, since the reward may fail on one particular reply."""
        return await (await self._group_runner.start(task, [self._random.getrandbits(64)]))


def _cause(group: Group) -> str:
    scores = [episode.score for episode in group.episodes]
    silent = "it timed out" if any(score.timed_out for score in scores) else "every reward is None"
    return f"on {group.task.origin}, {next(filter(None, (s.error for s in scores)), silent)}"
