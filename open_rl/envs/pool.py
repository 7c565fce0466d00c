"""Keeps environments and tools in worker processes, and each episode within its time."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from open_rl.config import Config
from open_rl.errors import ActorError, EnvError
from open_rl.worker import Worker

# For `final_reward` and `close`, however little of an episode's time is left.
_CLOSING_SECONDS = 5.0


class Seat:
    """One episode's line to its session. A call raises TimeoutError once its time is spent."""

    def __init__(self, pool: "EnvPool", host: Worker, number: int, seconds: float) -> None:
        self._pool, self._host, self._number, self._seconds = pool, host, number, seconds
        self.spoils_host = True

    @property
    def expired(self) -> bool:
        return self._seconds <= 0

    async def open(self, start: Any) -> Any:
        """It may be queueing for a server, so its time starts anew as other episodes finish."""
        call = asyncio.ensure_future(self._call("act", self._number, "open", start))
        began = time.monotonic()
        while not call.done():
            left = max(began, self._pool.last_finish) + self._seconds - time.monotonic()
            if left <= 0:
                call.cancel()
                self._seconds = 0
                raise TimeoutError
            await asyncio.wait([call], timeout=left)
        return call.result()

    async def act(self, method: str, *args: Any) -> Any:
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds):
                return await self._call("act", self._number, method, *args)
        finally:
            self._seconds -= time.monotonic() - start

    async def close(self, failed: bool) -> float | None:
        try:
            async with asyncio.timeout(max(self._seconds, _CLOSING_SECONDS)):
                reward, self.spoils_host = await self._call("close", self._number, failed)
        except EnvError:
            self.spoils_host = self.expired or self._host.started.exception() is not None
            raise
        return reward

    async def _call(self, *message: Any) -> Any:
        try:
            self._host.started.result()
            return await asyncio.wrap_future(self._host.submit(*message))
        except (ActorError, RuntimeError) as error:
            raise EnvError(str(error)) from None


class EnvPool:
    """A host with a hung thread gets no new episodes, and is killed after its last."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._hosts: list[Worker] = []
        self._episodes: Counter[Worker] = Counter()
        self._numbers = itertools.count()
        self._seats = asyncio.Semaphore(config.env.max_episodes)
        self._tokenizer: Any = None
        self.last_finish = 0.0

    async def describe(self, tokenizer: Any) -> tuple[list[dict[str, Any]], bool]:
        """The schemas of the tools, and whether the env is an agent loop."""
        host = self._least_busy()
        await asyncio.wrap_future(host.started)
        schemas, parameters = await asyncio.wrap_future(host.submit("describe"))
        if "tokenizer" in (parameters or ()):  # It costs each host the import of transformers.
            self._tokenizer = tokenizer
            for host in self._hosts:
                await asyncio.wrap_future(host.submit("keep_tokenizer", tokenizer))
        return schemas, parameters is not None

    @asynccontextmanager
    async def seat(self) -> AsyncIterator[Seat]:
        async with self._seats:
            host = self._least_busy()
            seat = Seat(self, host, next(self._numbers), self._config.rollout.max_seconds)
            self._episodes[host] += 1
            try:
                # An import takes none of the episode's time. Its failure shows in the first call.
                await asyncio.gather(asyncio.wrap_future(host.started), return_exceptions=True)
                yield seat
                if not seat.expired:
                    self.last_finish = time.monotonic()
            finally:
                self._episodes[host] -= 1
                if seat.spoils_host and host in self._hosts:
                    self._hosts.remove(host)
                if host not in self._hosts and not self._episodes[host]:
                    del self._episodes[host]
                    await asyncio.to_thread(host.stop)

    def close(self) -> None:
        for host in {*self._hosts, *self._episodes}:
            host.stop()

    def _least_busy(self) -> Worker:
        self._hosts = [host for host in self._hosts if host.alive]
        while len(self._hosts) < self._config.env.workers:
            # So that a problem built from a set is the same in every host, and after a resume.
            env = {"PYTHONHASHSEED": "0"}
            host = Worker("environment", "open_rl.envs.host:EnvHost", self._config, env=env)
            if self._tokenizer is not None:
                host.submit("keep_tokenizer", self._tokenizer)
            self._hosts.append(host)
        return min(self._hosts, key=self._episodes.__getitem__)
