"""Keeps the sampler working ahead of the trainer, within a bound on staleness."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from open_rl.config import Config
from open_rl.data.curriculum import Curriculum
from open_rl.data.order import Order
from open_rl.objective.advantages import select
from open_rl.rollout.group_runner import GroupRunner
from open_rl.rollout.retries import Retries
from open_rl.types import Group, Task


@dataclass
class StreamState:
    """Where the stream stands after `step`. Draws count prompts taken from the shuffled data."""

    step: int = 0
    next_draw: int = 0
    # Drawn, but neither trained nor dropped. A resumed run samples these first.
    pending: list[int] = field(default_factory=list)
    # The curriculum's, by task.
    streaks: dict[int, int] = field(default_factory=dict)


@dataclass
class StepGroups:
    """The groups of one step, by draw."""

    kept: dict[int, Group]
    dropped: dict[int, Group]
    cursor: StreamState

    @cached_property
    def by_draw(self) -> dict[int, Group]:
        return dict(sorted((self.kept | self.dropped).items()))


class RolloutStream:
    """Step `t` trains on weights of version `t - 1`, so a group begun at `v` is `t - 1 - v` stale.

    No group is thrown away for its age, which would select against long replies. The stream
    starts only what can be trained in time, and a step waits for a group that cannot wait.
    """

    def __init__(
        self,
        group_runner: GroupRunner,
        tasks: Sequence[Task],
        order: Order,
        config: Config,
        cursor: StreamState,
        tell: Callable[[str], None] = lambda notice: None,
    ) -> None:
        self._retries = Retries(
            group_runner,
            tasks,
            config.rollout.retry_seconds,
            tell,
            needs_rewards=config.objective.uses_rewards,
        )
        self._group_runner, self._tasks, self._order = group_runner, tasks, order
        self._run, self._config = config, config.rollout
        self._step, self._next_draw = cursor.step, cursor.next_draw
        self._redo = deque(cursor.pending)
        self.curriculum = Curriculum(config.curriculum, len(tasks), cursor.streaks)
        self._begun_at: dict[int, int] = {}  # The version of each draw in flight or kept.
        self._jobs: set[asyncio.Task[Group]] = set()
        self._kept: dict[int, Group] = {}
        self._dropped: dict[int, Group] = {}
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()
        self._feeder = asyncio.create_task(self._feed())
        self._feeder.add_done_callback(self._note_failure)

    def wake(self) -> None:
        """Call after the sampler's version has changed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_step(self) -> StepGroups:
        """The sampler may lag, as during an evaluation. Past the bound, this waits for it."""
        await self._until(lambda: self._failure is not None or self._step_is_ready())
        if self._failure:
            raise self._failure
        kept = {draw: self._kept.pop(draw) for draw in self._oldest_kept()}
        for draw in kept:
            del self._begun_at[draw]
        dropped, self._dropped = self._dropped, {}
        # Only now, so that the cursor's streaks leave out the groups that a resume samples again.
        for draw, group in sorted((kept | dropped).items()):
            self.curriculum.note(self._order[draw], group)
        self._step += 1
        self.wake()
        pending, streaks = sorted([*self._begun_at, *self._redo]), dict(self.curriculum.streaks)
        return StepGroups(kept, dropped, StreamState(self._step, self._next_draw, pending, streaks))

    async def _feed(self) -> None:
        while True:
            await self._until(self._has_room)
            while not self._redo and self.curriculum.skips(self._order[self._next_draw]):
                self._next_draw += 1
            draw = self._redo[0] if self._redo else self._next_draw
            task = self._tasks[self._order[draw]]
            job = await self._group_runner.start(task, (self._run.seed, 0, draw))
            if self._redo:
                self._redo.popleft()
            else:
                self._next_draw += 1
            self._begun_at[draw] = self._group_runner.sampler.version
            self._watch(draw, job, retried=False)

    def _watch(self, draw: int, job: asyncio.Task[Group], *, retried: bool) -> None:
        self._jobs.add(job)
        job.add_done_callback(partial(self._collect, draw, retried))

    def _collect(self, draw: int, retried: bool, job: asyncio.Task[Group]) -> None:
        self._jobs.remove(job)
        if job.cancelled() or job.exception():
            self._note_failure(job)
            return
        group = job.result()
        if not (retried or self._retries.accept(group)):
            self._watch(draw, asyncio.create_task(self._retries.retry(group)), retried=True)
        elif select(group, self._run.objective, self._run.drops_equal_rewards):
            self._kept[draw] = group
        else:
            self._dropped[draw] = group
            del self._begun_at[draw]
        self.wake()

    def _note_failure(self, job: asyncio.Task[Group] | asyncio.Task[None]) -> None:
        if not job.cancelled():
            self._failure = self._failure or job.exception()
            self.wake()

    def _unreplaced(self) -> int:
        """Dropped groups beyond the refill bound. Each takes up a place in the step."""
        return max(0, len(self._dropped) - self._config.refill * self._config.prompts_per_step)

    def _has_room(self) -> bool:
        horizon = min(
            self._group_runner.sampler.version + 1 + self._config.max_staleness, self._run.steps
        )
        places = (horizon - self._step) * self._config.prompts_per_step
        # While a whole step waits for the trainer, sampling further would only add staleness.
        wanted = not (self._failure or self._step_is_ready())
        return wanted and len(self._begun_at) + self._unreplaced() < places

    def _oldest_kept(self) -> list[int]:
        by_age = sorted(self._kept, key=lambda draw: (self._begun_at[draw], draw))
        return by_age[: self._config.prompts_per_step]

    def _step_is_ready(self) -> bool:
        """Whether the step is full, and every group that it leaves can still be trained in time."""
        size = self._config.prompts_per_step
        if len(self._kept) + self._unreplaced() < size:
            return False
        taken = set(self._oldest_kept())
        left = sorted(version for draw, version in self._begun_at.items() if draw not in taken)
        return all(
            self._step + 1 + place // size - version <= self._config.max_staleness
            for place, version in enumerate(left)
        )

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
