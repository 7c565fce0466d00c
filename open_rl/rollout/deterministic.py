"""Runs groups so that timing does not decide which requests the sampler computes together."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from open_rl.rollout.group_runner import GroupRunner
from open_rl.samplers.base import ActorAffinity, Sampling
from open_rl.types import Episode, Group, Task, Turn

# A turn waits this long for the others. Episodes may be waiting for each other elsewhere, as for a
# server's sessions, and would then never all arrive.
_TIMEOUT_SECONDS = 5.0


@dataclass
class DeterministicGroupRunner(GroupRunner):
    """The last bits of a logprob depend on its batch, so a run repeats only if its batches do.

    Groups run in waves, and a wave starts once the last one is scored. Within a wave, all episodes
    take each turn together, up to the `max_episodes` that the env workers hold at once.
    """

    deterministic: ClassVar[bool] = True

    max_episodes: int = sys.maxsize

    def __post_init__(self) -> None:
        super().__post_init__()
        self._wave: list[asyncio.Task[Group]] = []
        self._wave_has_begun = False
        self._running = self._in_sampler = 0
        # These turns wait for the others, each with its seed.
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def start(self, task: Task, seed: Sequence[int]) -> asyncio.Task[Group]:
        if self._wave and (self._wave_has_begun or not self.budget.fits(*self._needs(task))):
            await asyncio.wait(self._wave)
            self._wave, self._wave_has_begun = [], False
        self._running += self.samples
        self._wave.append(await super().start(task, seed))
        return self._wave[-1]

    async def _run_group(self, task: Task, seed: Sequence[int], tokens: int) -> Group:
        self._wave_has_begun = True
        return await super()._run_group(task, seed, tokens)

    async def _run_episode(
        self, task: Task, seed: int, tokens: int, affinity: ActorAffinity
    ) -> Episode:
        try:
            return await super()._run_episode(task, seed, tokens, affinity)
        finally:
            self._running -= 1
            self._release_if_all_wait()

    async def _sample(
        self, context: np.ndarray, sampling: Sampling, seed: int, affinity: ActorAffinity
    ) -> Turn:
        released = asyncio.get_running_loop().create_future()
        self._waiting.append((seed, released))
        self._release_if_all_wait()
        await released
        try:
            return await super()._sample(context, sampling, seed, affinity)
        finally:
            self._in_sampler -= 1
            self._release_if_all_wait()

    def _release_if_all_wait(self) -> None:
        if self._timer:
            self._timer.cancel()
        if len(self._waiting) >= min(self._running, self.max_episodes):
            self._release()
        elif not self._in_sampler:
            self._timer = asyncio.get_running_loop().call_later(_TIMEOUT_SECONDS, self._release)

    def _release(self) -> None:
        """Send the waiting turns to the sampler, in the order of their seeds."""
        waiting, self._waiting = self._waiting, []
        self._in_sampler += len(waiting)
        # The release comes one tick later, so that the last turn to arrive also keeps its place.
        for _, released in sorted(waiting, key=lambda pair: pair[0]):
            released.get_loop().call_soon(released.set_result, None)

    def _learn_lengths(self, lengths: np.ndarray, turns: float) -> None:
        """Learn nothing, since a resumed run would lack the estimate and form other waves."""
