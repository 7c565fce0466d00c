"""Keeps the sampler working ahead of the trainer, within a bound on staleness.

A *draw* is one prompt taken from the shuffled training data, and draws are numbered from 0. Each
draw becomes one group, unless the curriculum has retired its task. A finished group is *kept* if it
has something to train, or else *dropped*.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from open_rl.config import CurriculumConfig, RolloutConfig
from open_rl.data.curriculum import Curriculum
from open_rl.data.order import Order
from open_rl.rollout.group_runner import GroupRunner
from open_rl.rollout.retries import Retries
from open_rl.types import Group, Task


@dataclass
class StreamState:
    """The stream's place in the data after `step`. A checkpoint saves it."""

    step: int = 0
    next_draw: int = 0
    # These draws were started, but neither trained nor dropped. A resumed run samples them first.
    pending: list[int] = field(default_factory=list)
    # The curriculum's count of how often in a row each task was solved.
    streaks: dict[int, int] = field(default_factory=dict)


@dataclass
class StepGroups:
    """The groups of one step by their draw, and the state of the stream after that step."""

    kept: dict[int, Group]
    dropped: dict[int, Group]
    state: StreamState

    @cached_property
    def by_draw(self) -> dict[int, Group]:
        return dict(sorted((self.kept | self.dropped).items()))


@dataclass
class RolloutStream:
    """Starts groups as the staleness bound allows, and collects the finished ones into steps.

    Step `t` trains the weights of version `t - 1`, so a group begun at version `v` is `t - 1 - v`
    stale. Discarding old groups would select against long replies. Instead, the stream starts only
    what can be trained in time, and a step blocks on any group that would otherwise get too stale.
    """

    group_runner: GroupRunner
    tasks: Sequence[Task]
    order: Order
    config: RolloutConfig
    # This marks each episode of a finished group as trained or not, and says whether any is.
    select: Callable[[Group], bool]
    retries: Retries
    last_step: int
    seed: int = 0
    curriculum_config: CurriculumConfig | None = None

    def __post_init__(self) -> None:
        self._begun_at: dict[int, int] = {}  # The version at which each running or kept draw began.
        self._kept: dict[int, Group] = {}
        self._dropped: dict[int, Group] = {}
        self._jobs: set[asyncio.Task[Group]] = set()  # asyncio itself keeps only weak references.
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()
        self._feeder: asyncio.Task[None] | None = None

    def wake(self) -> None:
        """Make every wait check its condition again. Call it when the sampler's version changes."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_step(self, state: StreamState) -> StepGroups:
        """Wait for the next step's groups. The first call starts sampling from `state`."""
        if self._feeder is None:
            self._start(state)
        self.wake()
        await self._until(lambda: self._failure is not None or self._step_is_ready())
        if self._failure:
            raise self._failure
        kept = {draw: self._kept.pop(draw) for draw in self._oldest_kept()}
        for draw in kept:
            del self._begun_at[draw]
        dropped, self._dropped = self._dropped, {}
        # The curriculum counts a group only now, since a resumed run samples pending draws again.
        for draw, group in sorted((kept | dropped).items()):
            self.curriculum.note(self.order[draw], group)
        self._step += 1
        self.wake()
        pending, streaks = sorted([*self._begun_at, *self._redo]), dict(self.curriculum.streaks)
        return StepGroups(kept, dropped, StreamState(self._step, self._next_draw, pending, streaks))

    def _start(self, state: StreamState) -> None:
        self._step, self._next_draw, self._redo = state.step, state.next_draw, deque(state.pending)
        self.curriculum = Curriculum(self.curriculum_config, len(self.tasks), state.streaks)
        self._feeder = asyncio.create_task(self._feed())
        self._feeder.add_done_callback(self._note_failure)

    async def _feed(self) -> None:
        """Start a group whenever there is room, taking the draws to redo before new ones."""
        while True:
            await self._until(self._has_room)
            while not self._redo and self.curriculum.skips(self.order[self._next_draw]):
                self._next_draw += 1
            draw = self._redo[0] if self._redo else self._next_draw
            job = await self.group_runner.start(self.tasks[self.order[draw]], (self.seed, 0, draw))
            if self._redo:
                self._redo.popleft()
            else:
                self._next_draw += 1
            self._begun_at[draw] = self.group_runner.sampler.version
            self._watch(draw, job, retried=False)

    def _watch(self, draw: int, job: asyncio.Task[Group], *, retried: bool) -> None:
        self._jobs.add(job)
        job.add_done_callback(partial(self._collect, draw, retried))

    def _collect(self, draw: int, retried: bool, job: asyncio.Task[Group]) -> None:
        """Keep or drop a finished group, or run it again if all its rewards failed."""
        self._jobs.remove(job)
        if job.cancelled() or job.exception():
            self._note_failure(job)
            return
        group = job.result()
        if not (retried or self.retries.accept(group)):
            self._watch(draw, asyncio.create_task(self.retries.retry(group)), retried=True)
        elif self.select(group):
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
        """Count the dropped groups beyond `refill` steps' worth. The step has that many fewer."""
        return max(0, len(self._dropped) - self.config.refill * self.config.prompts_per_step)

    def _has_room(self) -> bool:
        """Return whether a group started now has a place in a step that is not too late for it."""
        latest = self.group_runner.sampler.version + 1 + self.config.max_staleness
        places = (min(latest, self.last_step) - self._step) * self.config.prompts_per_step
        # While a full step waits for the trainer, sampling further would only add staleness.
        wanted = not (self._failure or self._step_is_ready())
        return wanted and len(self._begun_at) + self._unreplaced() < places

    def _oldest_kept(self) -> list[int]:
        by_age = sorted(self._kept, key=lambda draw: (self._begun_at[draw], draw))
        return by_age[: self.config.prompts_per_step]

    def _step_is_ready(self) -> bool:
        """Return whether the step is full, and each group it leaves can be trained in time."""
        size = self.config.prompts_per_step
        if len(self._kept) + self._unreplaced() < size:
            return False
        taken = set(self._oldest_kept())
        left = sorted(version for draw, version in self._begun_at.items() if draw not in taken)
        return all(
            self._step + 1 + place // size - version <= self.config.max_staleness
            for place, version in enumerate(left)
        )

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
