"""Starts and stops the env workers, and assigns episodes to them."""

import asyncio
import itertools
from collections.abc import Hashable
from typing import Any

from open_rl.envs.settings import EnvSettings
from open_rl.errors import ActorError
from open_rl.system.worker import Worker

# The episodes that were in a call when a worker died are split among this many new workers.
_QUARANTINE_SPLIT = 4
_MAX_QUARANTINE_WORKERS = 16
_PING_SECONDS = 2.0


class EnvWorker(Worker):
    """One env worker process, as the rollout process sees it. The process runs a SessionHost."""

    def __init__(self, settings: EnvSettings, tokenizer: Any) -> None:
        # With a fixed hash seed, a problem drawn from a set is the same in every worker and run.
        env = {"PYTHONHASHSEED": "0"}
        super().__init__("environment", "open_rl.envs.workers.host:SessionHost", settings, env=env)
        if tokenizer is not None:
            self.submit("keep_tokenizer", tokenizer)
        # These count the episodes that the worker holds now, and those that it has ever held.
        self.episodes = self.total_episodes = 0
        # If a finished episode left a thread running, the worker is given no new episodes.
        self.has_stuck_thread = False
        # After a crash, this counter deals the interrupted episodes out to quarantine workers.
        self.suspects = itertools.count()
        self._ping: asyncio.Future[None] | None = None

    async def call(self, method: str, *args: Any) -> Any:
        """Call a method of the process's SessionHost."""
        return await asyncio.wrap_future(self.submit(method, *args))

    async def stop_if_blocked(self) -> bool:
        """Kill the process if its event loop does not answer a ping. Return whether it is dead."""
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
    """Keeps `env.workers` shared workers running, and gives each new episode the least busy.

    Any other worker, whether it is a quarantine or has a stuck thread, is stopped when its last
    episode leaves.
    """

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings
        self.episode_slots = asyncio.Semaphore(settings.env.max_episodes)
        # This is the monotonic time at which an episode last finished within its time limit.
        self.last_finish = 0.0
        self._running: set[EnvWorker] = set()
        self._shared: list[EnvWorker] = []
        self._quarantines: dict[Hashable, EnvWorker] = {}
        self._worker_stopped = asyncio.Event()
        self._tokenizer: Any = None

    async def describe(self, tokenizer: Any) -> tuple[list[dict[str, Any]], bool]:
        """Start the workers. Return the tools' schemas, and whether the env is an agent loop."""
        worker = self._least_busy()
        await asyncio.wrap_future(worker.started)
        schemas, parameters = await worker.call("describe")
        # The tokenizer is sent only on demand, because loading it imports transformers.
        if "tokenizer" in (parameters or ()):
            self._tokenizer = tokenizer
            for worker in self._shared:
                await worker.call("keep_tokenizer", tokenizer)
        return schemas, parameters is not None

    async def join(self, crashed: EnvWorker | None = None) -> EnvWorker:
        """Assign an episode a worker: a quarantine one if it was in a call when `crashed` died."""
        worker = await self._quarantine(crashed) if crashed else self._least_busy()
        worker.episodes += 1
        worker.total_episodes += 1
        return worker

    async def leave(self, worker: EnvWorker) -> None:
        """Take an episode off a worker, and stop the worker if it is now empty and not shared."""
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
        """Replace any shared worker that has died, and return the one with the fewest episodes."""
        self._shared = [worker for worker in self._shared if worker.alive]
        while len(self._shared) < self.settings.env.workers:
            self._shared.append(self._start())
        return min(self._shared, key=lambda worker: worker.episodes)

    async def _quarantine(self, crashed: EnvWorker) -> EnvWorker:
        """Return the quarantine worker for the next suspect of a crash.

        Each further crash splits the suspects again, until the culprit has a worker to itself.
        """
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
