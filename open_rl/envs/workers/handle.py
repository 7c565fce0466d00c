"""Sends one episode's calls to an env worker, enforces its time limit, and survives crashes.

Many episodes share a worker, so one crash interrupts them all. Each of them then moves to another
worker, where its earlier calls are replayed to rebuild its state. An episode that was in the middle
of a call is a *suspect*, and repeats that call in a *quarantine* worker, which holds only suspects.
An episode is blamed for a crash only if its worker never held another episode.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from open_rl.envs.workers.pool import EnvPool, EnvWorker
from open_rl.errors import ActorError, EnvError
from open_rl.system.processes import describe_exit

# `final_reward` and `close` get at least this long, even if the episode's time has run out.
_CLOSING_SECONDS = 5.0
# While a suspect's call runs, its worker is checked this often for a blocked event loop.
_QUARANTINE_SECONDS = 2.0
_numbers = itertools.count()


class _Interrupted(Exception):
    """The worker died during a call, and another episode may have been the cause."""


class EnvHandle:
    """The rollout process's handle on one episode's session in an env worker.

    A call raises TimeoutError once the episode has used up `rollout.max_seconds`, and EnvError if
    the user's code fails.
    """

    def __init__(self, pool: EnvPool) -> None:
        self._pool, self._number = pool, next(_numbers)
        self._max_seconds = self._seconds_left = pool.settings.max_seconds
        self._worker: EnvWorker | None = None
        self._is_suspect = False
        # These are the calls to replay after a crash, each with a hash of its result.
        self._history: list[tuple[tuple[Any, ...], int]] = []
        # This is set if a replay fails to rebuild the state, so the episode must be sampled anew.
        self.must_restart = False

    @property
    def opening(self) -> int | None:
        """A hash of the session's first result, or None if the session never opened."""
        return self._history[0][1] if self._history else None

    async def act(self, method: str, *args: Any) -> Any:
        """Call a method of the session. All calls but `open` use up the episode's time."""
        message = ("act", self._number, method, *args)
        result, seconds = await self._call(message, self._seconds_left)
        if method != "open":
            self._seconds_left -= seconds
        # The config's tools keep no state, so without an env only `open` needs to be replayed.
        if method == "open" or self._pool.settings.env.name:
            self._history.append((message, hash(repr(result))))
        return result

    async def close(self, failed: bool) -> float | None:
        """Close the session and return its final reward. A `failed` episode asks for none."""
        if failed and not (self._worker and self._worker.alive):
            return None
        stuck, seconds = True, max(self._seconds_left, _CLOSING_SECONDS)
        try:
            (reward, stuck), _ = await self._call(("close", self._number, failed), seconds)
        except EnvError:
            stuck = self._seconds_left <= 0
            raise
        finally:
            if stuck and self._worker:
                self._worker.has_stuck_thread = True
        if self._seconds_left > 0:
            self._pool.last_finish = time.monotonic()
        return reward

    async def leave(self) -> None:
        """Give up the episode's place in its worker."""
        if worker := self._worker:
            self._worker = None
            await self._pool.leave(worker)

    async def _call(self, message: tuple[Any, ...], seconds: float) -> tuple[Any, float]:
        """Make a call, moving to another worker and retrying after each crash.

        Return the result, and the seconds that the successful attempt took.
        """
        crashed = None
        while True:
            try:
                if not (self._worker and self._worker.alive):
                    await self._move(crashed)
                start = time.monotonic()
                return await self._attempt(message, seconds), time.monotonic() - start
            except _Interrupted:
                crashed = self._worker
            except TimeoutError:
                self._seconds_left = 0
                raise

    async def _move(self, crashed: EnvWorker | None) -> None:
        """Join a worker and replay the history there. `crashed` is one that died mid-call."""
        await self.leave()
        self._worker, self._is_suspect = await self._pool.join(crashed), crashed is not None
        try:
            # The worker's imports do not count against the episode's time.
            await asyncio.wrap_future(self._worker.started)
        except (EnvError, ActorError, RuntimeError) as error:
            await asyncio.to_thread(self._worker.stop)
            raise EnvError(str(error)) from None
        if not await self._replay():
            with suppress(EnvError, TimeoutError, _Interrupted):
                await self._attempt(("close", self._number, True), _CLOSING_SECONDS)
            await self.leave()
            self.must_restart = True
            raise EnvError("its process died, and a replay of the episode gave other results")

    async def _replay(self) -> bool:
        """Repeat the earlier calls, and return whether each gives the same result as before."""
        with suppress(EnvError, TimeoutError):
            for message, expected in self._history:
                if hash(repr(await self._attempt(message, self._max_seconds))) != expected:
                    return False
            return True
        return False

    async def _attempt(self, message: tuple[Any, ...], seconds: float) -> Any:
        """Make a call once. Raise _Interrupted if the worker dies and the culprit is unknown."""
        worker = self._worker
        assert worker is not None
        call, start = asyncio.ensure_future(worker.call(*message)), time.monotonic()
        try:
            while not call.done():
                # An `open` may be waiting for a free session on a server, so its clock restarts
                # whenever another episode finishes.
                since = max(start, self._pool.last_finish) if message[2] == "open" else start
                if (left := since + seconds - time.monotonic()) <= 0:
                    if await worker.stop_if_blocked() and worker.total_episodes > 1:
                        raise _Interrupted
                    raise TimeoutError
                on_watch = self._is_suspect and worker.total_episodes > 1
                timeout = min(left, _QUARANTINE_SECONDS) if on_watch else left
                await asyncio.wait([call], timeout=timeout)
                if on_watch and not call.done():
                    await worker.stop_if_blocked()
            return call.result()
        except ActorError as death:
            if worker.total_episodes > 1:
                raise _Interrupted from None
            await asyncio.to_thread(worker.stop)
            raise EnvError(f"{death}: it {describe_exit(worker.status)}") from None
        except RuntimeError as error:
            raise EnvError(str(error)) from None
        finally:
            # Retrieve any error that came too late to matter, or asyncio would log it.
            if not call.cancel():
                call.exception()


@asynccontextmanager
async def open_env_handle(pool: EnvPool) -> AsyncIterator[EnvHandle]:
    """Yield a handle for one episode, once fewer than `env.max_episodes` are running."""
    async with pool.episode_slots:
        handle = EnvHandle(pool)
        try:
            yield handle
        finally:
            await handle.leave()
