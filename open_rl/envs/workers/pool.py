"""Starts and stops the worker processes that hold environments and tools."""

import asyncio
import itertools
from collections.abc import Hashable
from typing import Any

from open_rl.envs.settings import EnvSettings
from open_rl.errors import ActorError
from open_rl.system.worker import Worker

# The episodes that were in a call when a host died are split among so many quarantine hosts.
_QUARANTINE_SPLIT = 4
_MAX_QUARANTINE_HOSTS = 16
_PING_SECONDS = 2.0


class Host:
    """One process, with counts of the episodes that it holds and that it has ever held."""

    def __init__(self, settings: EnvSettings, tokenizer: Any) -> None:
        # So that a problem built from a set is the same in every host, and after a resume.
        env = {"PYTHONHASHSEED": "0"}
        self.worker = Worker("environment", "open_rl.envs.workers.host:EnvHost", settings, env=env)
        if tokenizer is not None:
            self.worker.submit("keep_tokenizer", tokenizer)
        self.episodes = self.admitted = 0
        # A thread of an episode that has ended is still running in it.
        self.spoiled = False
        self.suspects = itertools.count()
        self._ping: asyncio.Future[None] | None = None

    async def call(self, method: str, *args: Any) -> Any:
        return await asyncio.wrap_future(self.worker.submit(method, *args))

    async def stop_if_blocked(self) -> bool:
        """Kill the process if its event loop does not answer. Return whether it is dead."""
        if self._ping is None or self._ping.done():
            self._ping = asyncio.ensure_future(self._answer_or_stop())
        await asyncio.shield(self._ping)
        return not self.worker.alive

    async def _answer_or_stop(self) -> None:
        try:
            await asyncio.wait_for(self.call("ping"), _PING_SECONDS)
        except (TimeoutError, ActorError):
            await asyncio.to_thread(self.worker.stop)


class EnvPool:
    """New episodes share `env.workers` hosts. Any other host is stopped after its last episode."""

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings
        self.seats = asyncio.Semaphore(settings.env.max_episodes)
        self.last_finish = 0.0
        self._running: set[Host] = set()
        self._shared: list[Host] = []
        self._quarantines: dict[Hashable, Host] = {}
        self._host_stopped = asyncio.Event()
        self._tokenizer: Any = None

    async def describe(self, tokenizer: Any) -> tuple[list[dict[str, Any]], bool]:
        """The schemas of the tools, and whether the env is an agent loop."""
        host = self._least_busy()
        await asyncio.wrap_future(host.worker.started)
        schemas, parameters = await host.call("describe")
        if "tokenizer" in (parameters or ()):  # It costs each host the import of transformers.
            self._tokenizer = tokenizer
            for host in self._shared:
                await host.call("keep_tokenizer", tokenizer)
        return schemas, parameters is not None

    async def join(self, crashed: Host | None = None) -> Host:
        """Give an episode a host: a quarantine host if it was in a call when `crashed` died."""
        host = await self._quarantine(crashed) if crashed else self._least_busy()
        host.episodes += 1
        host.admitted += 1
        return host

    async def leave(self, host: Host) -> None:
        host.episodes -= 1
        self._shared = [h for h in self._shared if h.worker.alive and not h.spoiled]
        if host not in self._shared and not host.episodes:
            self._quarantines = {key: h for key, h in self._quarantines.items() if h is not host}
            self._host_stopped.set()
            await asyncio.to_thread(host.worker.stop)
            self._running.discard(host)

    def close(self) -> None:
        for host in self._running:
            host.worker.stop()

    def _least_busy(self) -> Host:
        self._shared = [host for host in self._shared if host.worker.alive]
        while len(self._shared) < self.settings.env.workers:
            self._shared.append(self._start())
        return min(self._shared, key=lambda host: host.episodes)

    async def _quarantine(self, crashed: Host) -> Host:
        """Each crash splits its suspects further, until the one at fault has a host to itself."""
        key = (crashed, next(crashed.suspects) % _QUARANTINE_SPLIT)
        while key not in self._quarantines and len(self._quarantines) >= _MAX_QUARANTINE_HOSTS:
            self._host_stopped.clear()
            await self._host_stopped.wait()
        if key not in self._quarantines:
            self._quarantines[key] = self._start()
        return self._quarantines[key]

    def _start(self) -> Host:
        self._running.add(host := Host(self.settings, self._tokenizer))
        return host
