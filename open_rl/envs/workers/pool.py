"""Starts and stops the worker processes that hold environments and tools."""

import asyncio
import itertools
from collections.abc import Hashable
from typing import Any

from open_rl.envs.settings import EnvSettings
from open_rl.errors import ActorError
from open_rl.system.worker import Worker

# The episodes that were in a call when a worker died are split among so many quarantine workers.
_QUARANTINE_SPLIT = 4
_MAX_QUARANTINE_WORKERS = 16
_PING_SECONDS = 2.0


class EnvWorker(Worker):
    """One process, with counts of the episodes that it holds and that it has ever held."""

    def __init__(self, settings: EnvSettings, tokenizer: Any) -> None:
        # So that a problem built from a set is the same in every worker, and after a resume.
        env = {"PYTHONHASHSEED": "0"}
        super().__init__("environment", "open_rl.envs.workers.host:SessionHost", settings, env=env)
        if tokenizer is not None:
            self.submit("keep_tokenizer", tokenizer)
        self.episodes = self.total_episodes = 0
        # A thread of an episode that has ended is still running in it.
        self.has_stuck_thread = False
        self.suspects = itertools.count()
        self._ping: asyncio.Future[None] | None = None

    async def call(self, method: str, *args: Any) -> Any:
        return await asyncio.wrap_future(self.submit(method, *args))

    async def stop_if_blocked(self) -> bool:
        """Kill the process if its event loop does not answer. Return whether it is dead."""
        if self._ping is None or self._ping.done():
            self._ping = asyncio.ensure_future(self._answer_or_stop())
        await asyncio.shield(self._ping)
        return not self.alive

    async def _answer_or_stop(self) -> None:
        try:
            await asyncio.wait_for(self.call("ping"), _PING_SECONDS)
        except (TimeoutError, ActorError):
            await asyncio.to_thread(self.stop)


class EnvPool:
    """New episodes share `env.workers` workers. Any other stops after its last episode."""

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings
        self.episode_slots = asyncio.Semaphore(settings.env.max_episodes)
        self.last_finish = 0.0
        self._running: set[EnvWorker] = set()
        self._shared: list[EnvWorker] = []
        self._quarantines: dict[Hashable, EnvWorker] = {}
        self._worker_stopped = asyncio.Event()
        self._tokenizer: Any = None

    async def describe(self, tokenizer: Any) -> tuple[list[dict[str, Any]], bool]:
        """The schemas of the tools, and whether the env is an agent loop."""
        worker = self._least_busy()
        await asyncio.wrap_future(worker.started)
        schemas, parameters = await worker.call("describe")
        if "tokenizer" in (parameters or ()):  # It costs each worker the import of transformers.
            self._tokenizer = tokenizer
            for worker in self._shared:
                await worker.call("keep_tokenizer", tokenizer)
        return schemas, parameters is not None

    async def join(self, crashed: EnvWorker | None = None) -> EnvWorker:
        """Give an episode a worker: a quarantine worker if it was in a call when `crashed` died."""
        worker = await self._quarantine(crashed) if crashed else self._least_busy()
        worker.episodes += 1
        worker.total_episodes += 1
        return worker

    async def leave(self, worker: EnvWorker) -> None:
        worker.episodes -= 1
        self._shared = [w for w in self._shared if w.alive and not w.has_stuck_thread]
        if worker not in self._shared and not worker.episodes:
            self._quarantines = {key: w for key, w in self._quarantines.items() if w is not worker}
            self._worker_stopped.set()
            await asyncio.to_thread(worker.stop)
            self._running.discard(worker)

    def close(self) -> None:
        for worker in self._running:
            worker.stop()

    def _least_busy(self) -> EnvWorker:
        self._shared = [worker for worker in self._shared if worker.alive]
        while len(self._shared) < self.settings.env.workers:
            self._shared.append(self._start())
        return min(self._shared, key=lambda worker: worker.episodes)

    async def _quarantine(self, crashed: EnvWorker) -> EnvWorker:
        """Each crash splits its suspects further, until the one at fault has a worker to itself."""
        key = (crashed, next(crashed.suspects) % _QUARANTINE_SPLIT)
        while key not in self._quarantines and len(self._quarantines) >= _MAX_QUARANTINE_WORKERS:
            self._worker_stopped.clear()
            await self._worker_stopped.wait()
        if key not in self._quarantines:
            self._quarantines[key] = self._start()
        return self._quarantines[key]

    def _start(self) -> EnvWorker:
        self._running.add(worker := EnvWorker(self.settings, self._tokenizer))
        return worker
