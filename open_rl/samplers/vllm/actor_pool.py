"""The vLLM actors of a run as one sampler, which replaces those that fail."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from open_rl.config import ActorConfig
from open_rl.errors import ActorError, ClusterError, says_out_of_gpu_memory
from open_rl.samplers.base import OUT_OF_MEMORY, ActorAffinity, Health, Sampling
from open_rl.samplers.vllm.actor import Actor, Lost
from open_rl.samplers.vllm.server import Server
from open_rl.system.processes import describe_exit
from open_rl.types import Turn

# actor.max_restarts counts the restarts within this many steps.
_RECENT_STEPS = 20


class ActorPool:
    """Each of `starts` gives a server for an attempt. It samples once an update has reached it.

    If the pool is `checked`, a restarted actor also waits for `admit`.
    """

    def __init__(
        self,
        starts: Sequence[Callable[[int], Server]],
        config: ActorConfig,
        transfer: str,
        *,
        preloaded: bool = False,
        checked: bool = False,
    ) -> None:
        self.version = 0
        self._starts, self._config, self._preloaded = starts, config, preloaded
        self._checked = checked
        # An NCCL broadcast needs every member, so it loses either none or all of them.
        self._all_or_none = transfer == "nccl"
        self._up: list[Actor] = []
        self._updating: list[Actor] = []
        self._loading, self._paused_at = False, 0.0
        self._init_info = {"packed": True} if transfer == "ipc" else {}
        self._changed = asyncio.Condition()
        self._tasks: list[asyncio.Task[None]] = []
        self._losses: list[str] = []

    async def connect(self) -> None:
        """Returns once all are up. `health` raises if one never will be."""
        self._tasks = [asyncio.create_task(self._supervise(n)) for n in range(len(self._starts))]
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._up) == len(self._starts))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def health(self) -> Health:
        for task in self._tasks:
            if task.done():
                task.result()
        wants_weights = any(actor.version is None for actor in self._up)
        starting = len(self._up) < len(self._starts)
        return Health(starting, wants_weights, tuple(self._losses), serving=bool(self._serving()))

    async def generate(
        self, prompt_ids: np.ndarray, sampling: Sampling, seed: int, affinity: ActorAffinity
    ) -> Turn:
        while True:
            async with self._changed:
                serving = await self._changed.wait_for(self._serving)
            if affinity.actor not in serving:
                affinity.actor = min(serving, key=lambda actor: actor.requests)
                affinity.version = affinity.actor.version
                self._up.sort(key=lambda actor: actor is affinity.actor)  # Ties go round.
            with suppress(Lost):
                return await affinity.actor.generate(prompt_ids, sampling, affinity.version)

    async def sample_unchecked(
        self, prompt_ids: np.ndarray, sampling: Sampling, count: int
    ) -> tuple[str | None, list[Turn]]:
        """Return the id of an actor that has weights but is not admitted, and replies from it."""
        for actor in self._with_weights():
            if not actor.admitted:
                replies = (actor.generate(prompt_ids, sampling, self.version) for _ in range(count))
                with suppress(Lost):
                    return actor.id, await asyncio.gather(*replies)
        return None, []

    async def admit(self, actor_id: str) -> None:
        for actor in self._up:
            actor.admitted |= actor.id == actor_id
        await self._notify()

    def _with_weights(self) -> list[Actor]:
        return [a for a in self._up if a.version is not None and not a.lost.done()]

    def _serving(self) -> list[Actor]:
        return [actor for actor in self._with_weights() if actor.admitted]

    async def pause(self) -> dict[str, int]:
        # Replies in flight keep their cache. Their logprobs are those that they were really
        # sampled with, so the importance weight stays right.
        self._updating, self._loading = list(self._up), False
        self._paused_at = time.monotonic()
        await self._on_each(lambda actor: actor.post("/pause?mode=keep&clear_cache=false"))
        return {actor.id: actor.world_size for actor in self._updating}

    async def join_group(self, infos: dict[str, dict[str, Any]]) -> bool:
        async def join(actor: Actor) -> None:
            await actor.post("/shutdown_weight_transfer_engine")
            await actor.post("/init_weight_transfer_engine", {"init_info": infos[actor.id]})

        return await self._on_each(join, self._all_or_none)

    async def load_weights(self, info: dict[str, Any]) -> bool:
        first, self._loading = not self._loading, True

        async def load(actor: Actor) -> None:
            if first:
                await actor.post("/start_weight_update")
            await actor.post("/update_weights", {"update_info": info})

        return await self._on_each(load, self._all_or_none)

    async def resume(self, version: int) -> float:
        finish = ("/finish_weight_update", "weight_version", version)
        await self._on_each(lambda actor: actor.name_weights(*finish))
        self.version = version
        await self._on_each(lambda actor: actor.post("/resume"))
        await self._notify()
        return time.monotonic() - self._paused_at

    async def _on_each(
        self, work: Callable[[Actor], Awaitable[Any]], all_or_none: bool = False
    ) -> bool:
        """Returns whether every actor in the update came through. The others leave it."""
        actors = self._updating

        def share_any_loss() -> None:
            if all_or_none and any(actor.lost.done() for actor in actors):
                for actor in actors:
                    actor.give_up("was in a weight broadcast that another actor broke off")

        async def attempt(actor: Actor) -> None:
            try:
                await work(actor)
            except Lost:
                share_any_loss()

        await asyncio.gather(*map(attempt, actors))
        share_any_loss()  # One may be lost after its part, and the sender then stops short.
        self._updating = [actor for actor in actors if not actor.lost.done()]
        return self._updating == actors

    async def _supervise(self, number: int) -> None:
        lost_at: list[int] = []
        for attempt in itertools.count():
            try:
                actor = Actor(await asyncio.to_thread(self._starts[number], attempt))
            except ClusterError as error:
                raise ActorError(f"vLLM actor {number} cannot start: {error}") from None
            actor.admitted = not (attempt and self._checked)
            loss = f"vLLM actor {number} {await self._run_until_lost(actor)}"
            if actor.version is None and not (attempt and actor.server.process):
                raise ActorError(loss)  # It never worked, or it is the user's and stayed away.
            lost_at = [v for v in lost_at if v > self.version - _RECENT_STEPS] + [self.version]
            if len(lost_at) > self._config.max_restarts:
                raise ActorError(f"after {len(lost_at) - 1} restarts (actor.max_restarts), {loss}")
            self._losses.append(loss)

    async def _run_until_lost(self, actor: Actor) -> str:
        """Until it is lost. Returns how."""
        process, config = actor.server.process, self._config
        try:
            await actor.wait_until_up(config.timeout)
            async with asyncio.timeout(config.timeout):
                await self._prepare(actor)
            self._up.append(actor)
            await self._notify()
            await actor.watch(min(config.hang_timeout, config.timeout))
        except (Lost, TimeoutError):
            actor.give_up(f"answered nothing for {config.timeout:g} s (actor.timeout)")
        finally:
            self._up = [other for other in self._up if other is not actor]
            died = process and actor.lost.done() and await asyncio.to_thread(process.ended.wait, 1)
            if process:
                await asyncio.to_thread(process.stop)
            await actor.close()
        if process is None:
            return f"({actor.server.url}) {actor.lost.result()}"
        how = describe_exit(process.status) if died and process.status else actor.lost.result()
        error_tail = process.error_tail()
        # torch's own advice names settings that do not help.
        if says_out_of_gpu_memory(error_tail):
            return OUT_OF_MEMORY + error_tail[error_tail.rindex("\n") :]
        return how + error_tail

    async def _prepare(self, actor: Actor) -> None:
        await actor.take_over()
        if self._preloaded:
            await actor.name_weights("/update_weight_version", "new_version", 0)
        elif not self._all_or_none:
            await actor.post("/init_weight_transfer_engine", {"init_info": self._init_info})

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
