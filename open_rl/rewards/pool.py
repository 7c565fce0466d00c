"""Runs one reward in worker processes, and kills a worker whose call does not return."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from open_rl.errors import ActorError, RewardError
from open_rl.rewards.routing import Reward
from open_rl.system.worker import Worker
from open_rl.types import Score

_FUNCTION_TIMEOUT = 300.0
_IMPORT_TIMEOUT = 600.0
# An async reward is cancelled at its timeout. If it blocks its event loop so that it cannot be
# cancelled, its process is killed this many seconds later.
_CANCEL_GRACE = 2.0


class RewardPool:
    """The workers of one reward. A sync call has a worker to itself, and async calls share."""

    def __init__(self, reward: Reward) -> None:
        self.reward, config = reward, reward.config
        default = reward.verifier.default_timeout if reward.verifier else _FUNCTION_TIMEOUT
        self._timeout = config.timeout or default
        self._slots = asyncio.Semaphore(config.workers or min(8, (os.cpu_count() or 1) // 2 or 1))
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []
        self._is_async = False

    async def start(self) -> None:
        """Start the first worker, so that a reward that cannot be loaded fails at once."""
        async with self._borrow() as worker:
            self._is_async = await asyncio.wrap_future(worker.submit("is_async"))

    async def score(self, arguments: dict[str, Any], replies: int = 1) -> list[Score]:
        """Call the reward with these keyword arguments, and return `replies` scores.

        A timeout or a worker's death is recorded in the scores, and is not raised.
        """
        async with self._borrow() as worker:
            if not self._is_async:
                return await self._call(worker, arguments, replies)
        return await self._call(worker, arguments, replies)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    async def _call(self, worker: Worker, arguments: dict[str, Any], replies: int) -> list[Score]:
        try:
            call = asyncio.wrap_future(worker.submit("score", arguments, replies, self._timeout))
            return await asyncio.wait_for(call, self._timeout + _CANCEL_GRACE * self._is_async)
        except (TimeoutError, ActorError) as failure:
            worker.stop()
            self._workers.discard(worker)
            hung = isinstance(failure, TimeoutError)
            error = None if hung else str(failure)
            return [Score(timed_out=hung, error=error) for _ in range(replies)]

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[Worker]:
        """Yield an idle worker, or a new one if none is idle and the limit allows it."""
        async with self._slots:
            self._idle = [worker for worker in self._idle if worker.alive]
            worker = self._idle.pop() if self._idle else await self._spawn()
            yield worker
            self._idle.append(worker)

    async def _spawn(self) -> Worker:
        name = self.reward.config.name
        worker = Worker(f"{name} reward", "open_rl.rewards.function:RewardFunction", self.reward)
        self._workers.add(worker)
        try:
            await asyncio.wait_for(asyncio.wrap_future(worker.started), _IMPORT_TIMEOUT)
        except TimeoutError:
            raise RewardError(f"reward: {name} took over {_IMPORT_TIMEOUT:g} s to load") from None
        return worker
