"""Makes one episode's calls to its host, within its time, and carries it past a host's death.

Many episodes share a host, so one crash interrupts them all. Each then moves to another host,
where its earlier calls are replayed to rebuild its state. Those that were in a call are suspects,
and repeat that call in quarantine. An episode is blamed only for a host that held no other.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from open_rl.envs.workers.pool import EnvPool, Host
from open_rl.errors import ActorError, EnvError
from open_rl.system.processes import describe_exit

# For `final_reward` and `close`, however little of an episode's time is left.
_CLOSING_SECONDS = 5.0
# A suspect's call may take this long before its host is checked for being blocked.
_QUARANTINE_SECONDS = 2.0
_numbers = itertools.count()


class _Interrupted(Exception):
    """The host died during a call, and another episode may have been the cause."""


class EnvHandle:
    """A call raises TimeoutError once the episode's time is spent."""

    def __init__(self, pool: EnvPool) -> None:
        self._pool, self._number = pool, next(_numbers)
        self._allowance = self._seconds = pool.settings.max_seconds
        self._host: Host | None = None
        self._is_suspect = False
        # The calls that made the session's state, each with a hash of its result.
        self._history: list[tuple[tuple[Any, ...], int]] = []
        # The episode's state was lost with a host, and a replay did not rebuild it.
        self.must_restart = False

    @property
    def opening(self) -> int | None:
        """A hash of what the env began the episode with."""
        return self._history[0][1] if self._history else None

    async def act(self, method: str, *args: Any) -> Any:
        message = ("act", self._number, method, *args)
        result, seconds = await self._call(message, self._seconds)
        if method != "open":
            self._seconds -= seconds
        if (
            method == "open" or self._pool.settings.env.name
        ):  # Listed tools keep no episode's state.
            self._history.append((message, hash(repr(result))))
        return result

    async def close(self, failed: bool) -> float | None:
        """Return the final reward."""
        if failed and not (self._host and self._host.worker.alive):
            return None
        message, stuck = ("close", self._number, failed), True
        try:
            (reward, stuck), _ = await self._call(message, max(self._seconds, _CLOSING_SECONDS))
        except EnvError:
            stuck = self._seconds <= 0
            raise
        finally:
            if stuck and self._host:
                self._host.spoiled = True
        if self._seconds > 0:
            self._pool.last_finish = time.monotonic()
        return reward

    async def leave(self) -> None:
        if host := self._host:
            self._host = None
            await self._pool.leave(host)

    async def _call(self, message: tuple[Any, ...], seconds: float) -> tuple[Any, float]:
        """Return the result, and the time of the one attempt that gave it."""
        crashed = None
        while True:
            try:
                if not (self._host and self._host.worker.alive):
                    await self._move(crashed)
                start = time.monotonic()
                return await self._attempt(message, seconds), time.monotonic() - start
            except _Interrupted:
                crashed = self._host
            except TimeoutError:
                self._seconds = 0
                raise

    async def _move(self, crashed: Host | None) -> None:
        await self.leave()
        self._host, self._is_suspect = await self._pool.join(crashed), crashed is not None
        try:  # An import takes none of the episode's time.
            await asyncio.wrap_future(self._host.worker.started)
        except (EnvError, ActorError, RuntimeError) as error:
            await asyncio.to_thread(self._host.worker.stop)
            raise EnvError(str(error)) from None
        if not await self._replay():
            with suppress(EnvError, TimeoutError, _Interrupted):
                await self._attempt(("close", self._number, True), _CLOSING_SECONDS)
            await self.leave()
            self.must_restart = True
            raise EnvError("its process died, and a replay of the episode gave other results")

    async def _replay(self) -> bool:
        """Return whether each earlier call has the result that it had before."""
        with suppress(EnvError, TimeoutError):
            for message, expected in self._history:
                if hash(repr(await self._attempt(message, self._allowance))) != expected:
                    return False
            return True
        return False

    async def _attempt(self, message: tuple[Any, ...], seconds: float) -> Any:
        host = self._host
        assert host is not None
        call, start = asyncio.ensure_future(host.call(*message)), time.monotonic()
        try:
            while not call.done():
                # An `open` may be queueing for a server, so its time restarts as others finish.
                since = max(start, self._pool.last_finish) if message[2] == "open" else start
                if (left := since + seconds - time.monotonic()) <= 0:
                    if await host.stop_if_blocked() and host.admitted > 1:
                        raise _Interrupted
                    raise TimeoutError
                watch = self._is_suspect and host.admitted > 1
                await asyncio.wait(
                    [call], timeout=min(left, _QUARANTINE_SECONDS) if watch else left
                )
                if watch and not call.done():
                    await host.stop_if_blocked()
            return call.result()
        except ActorError as death:
            if host.admitted > 1:
                raise _Interrupted from None
            await asyncio.to_thread(host.worker.stop)
            raise EnvError(f"{death}: it {describe_exit(host.worker.status)}") from None
        except RuntimeError as error:
            raise EnvError(str(error)) from None
        finally:
            if not call.cancel():
                call.exception()  # Or asyncio would log an error that came too late to matter.


@asynccontextmanager
async def open_env_handle(pool: EnvPool) -> AsyncIterator[EnvHandle]:
    async with pool.seats:
        seat = EnvHandle(pool)
        try:
            yield seat
        finally:
            await seat.leave()
