"""Plays so that timing has no say in which requests the sampler computes together."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

from open_rl.rollout.group_runner import GroupRunner
from open_rl.samplers.base import ActorAffinity, Sampling
from open_rl.types import Episode, Group, Task, Turn

# Episodes may wait for each other outside, as for the sessions of a server.
_PATIENCE_SECONDS = 5.0


class DeterministicGroupRunner(GroupRunner):
    """A logprob's last bits depend on its batch, so a run repeats only if its batches do.

    Groups go in waves, each after the last is scored. In a wave, all episodes take turns together.
    """

    def __init__(self, *arguments: Any, seats: int) -> None:
        super().__init__(*arguments)
        self._seats = seats
        self._wave: list[asyncio.Task[Group]] = []
        self._wave_has_begun = False
        self._playing = self._in_sampler = 0
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def start(self, task: Task, seed: Sequence[int]) -> asyncio.Task[Group]:
        if self._wave and (self._wave_has_begun or not self._budget.fits(*self._needs(task))):
            await asyncio.wait(self._wave)
            self._wave, self._wave_has_begun = [], False
        self._playing += self._samples
        self._wave.append(await super().start(task, seed))
        return self._wave[-1]

    async def _play(self, task: Task, seed: Sequence[int], tokens: int) -> Group:
        self._wave_has_begun = True
        return await super()._play(task, seed, tokens)

    async def _episode(self, task: Task, seed: int, tokens: int, home: ActorAffinity) -> Episode:
        try:
            return await super()._episode(task, seed, tokens, home)
        finally:
            self._playing -= 1
            self._review()

    async def _sample(
        self, context: np.ndarray, sampling: Sampling, seed: int, home: ActorAffinity
    ) -> Turn:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((seed, turn))
        self._review()
        await turn
        try:
            return await super()._sample(context, sampling, seed, home)
        finally:
            self._in_sampler -= 1
            self._review()

    def _review(self) -> None:
        if self._timer:
            self._timer.cancel()
        if len(self._waiting) >= min(self._playing, self._seats):
            self._go()
        elif not self._in_sampler:
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._go)

    def _go(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._in_sampler += len(waiting)
        # A tick later, so that the last to arrive waits too, and goes in its place in the order.
        for _, turn in sorted(waiting, key=lambda pair: pair[0]):
            turn.get_loop().call_soon(turn.set_result, None)

    def _learn_lengths(self, lengths: np.ndarray, turns: float) -> None:
        """A resumed run would not know what had been learnt, and would form other waves."""
