"""Joins the vLLM actors of a run into one sampler, which replaces any actor that fails."""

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
    """A `Sampler` that spreads requests over vLLM actors, and retries those of a lost actor.

    An actor serves requests only after a weight update has reached it.

    :param starts: A function for each actor, which takes the number of the attempt, from 0, and
        returns a started server.
    :param config: The `actor` section of the config.
    :param transfer: How weights arrive: "file", "ipc" or "nccl".
    :param preloaded: The servers load the right weights themselves, so they need no update.
    :param checked: A restarted actor also waits for `admit`, so that its parity can be checked
        first.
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
        # An NCCL broadcast needs every member, so losing one actor during it loses all of them.
        self._all_or_none = transfer == "nccl"
        self._up: list[Actor] = []
        self._updating: list[Actor] = []
        self._loading, self._paused_at = False, 0.0
        self._init_info = {"packed": True} if transfer == "ipc" else {}
        self._changed = asyncio.Condition()
        self._tasks: list[asyncio.Task[None]] = []
        self._losses: list[str] = []

    async def connect(self) -> None:
        """Start the actors, and wait until all are up. If one cannot start, `health` raises."""
        self._tasks = [asyncio.create_task(self._supervise(n)) for n in range(len(self._starts))]
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._up) == len(self._starts))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def health(self) -> Health:
        for task in self._tasks:
            # A supervising task ends only with an error, which this raises again.
            if task.done():
                task.result()
        wants_weights = any(actor.version is None for actor in self._up)
        starting = len(self._up) < len(self._starts)
        return Health(starting, wants_weights, tuple(self._losses), serving=bool(self._serving()))

    async def generate(
        self, prompt_ids: np.ndarray, sampling: Sampling, seed: int, affinity: ActorAffinity
    ) -> Turn:
        """Sample one reply on the group's actor, or on the least busy actor if it has none.

        If the actor is lost, the reply starts again on another. vLLM is not given the seed.
        """
        while True:
            async with self._changed:
                serving = await self._changed.wait_for(self._serving)
            if affinity.actor not in serving:
                affinity.actor = min(serving, key=lambda actor: actor.requests)
                affinity.version = affinity.actor.version
                # Moving the chosen actor to the end makes equally busy actors take turns.
                self._up.sort(key=lambda actor: actor is affinity.actor)
            with suppress(Lost):
                return await affinity.actor.generate(prompt_ids, sampling, affinity.version)

    async def sample_unchecked(
        self, prompt_ids: np.ndarray, sampling: Sampling, count: int
    ) -> tuple[str | None, list[Turn]]:
        """Sample `count` replies for a parity check, from an actor that is waiting for `admit`.

        Return the actor's id and the replies, or None and no replies if no actor is waiting.
        """
        for actor in self._with_weights():
            if not actor.admitted:
                replies = (actor.generate(prompt_ids, sampling, self.version) for _ in range(count))
                with suppress(Lost):
                    return actor.id, await asyncio.gather(*replies)
        return None, []

    async def admit(self, actor_id: str) -> None:
        """Let a restarted actor serve requests, now that it has passed the parity check."""
        for actor in self._up:
            actor.admitted |= actor.id == actor_id
        await self._notify()

    def _with_weights(self) -> list[Actor]:
        return [a for a in self._up if a.version is not None and not a.lost.done()]

    def _serving(self) -> list[Actor]:
        return [actor for actor in self._with_weights() if actor.admitted]

    async def pause(self) -> dict[str, int]:
        # Replies in flight keep their KV cache, although older weights computed it. Their logprobs
        # are the ones that they were really sampled with, so the importance weight stays correct.
        self._updating, self._loading = list(self._up), False
        self._paused_at = time.monotonic()
        await self._on_each(lambda actor: actor.post("/pause?mode=keep&clear_cache=false"))
        return {actor.id: actor.world_size for actor in self._updating}

    async def join_group(self, infos: dict[str, dict[str, Any]]) -> bool:
        """Make each actor join a new NCCL group. Return False if an actor was lost meanwhile."""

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
        """Run `work` on every actor in the current update, and return False if any was lost.

        A lost actor drops out of the update. With `all_or_none`, one loss loses every actor in it.
        """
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
        # An actor can be lost after its own work is done. The sender then stops early, which leaves
        # the other actors with an incomplete update.
        share_any_loss()
        self._updating = [actor for actor in actors if not actor.lost.done()]
        return self._updating == actors

    async def _supervise(self, number: int) -> None:
        """Start one actor and restart it after each loss, up to `actor.max_restarts`."""
        lost_at: list[int] = []
        for attempt in itertools.count():
            try:
                actor = Actor(await asyncio.to_thread(self._starts[number], attempt))
            except ClusterError as error:
                raise ActorError(f"vLLM actor {number} cannot start: {error}") from None
            actor.admitted = not (attempt and self._checked)
            loss = f"vLLM actor {number} {await self._run_until_lost(actor)}"
            if actor.version is None and not (attempt and actor.server.process):
                # Either the first start failed, or a user's server did not come back in time.
                raise ActorError(loss)
            lost_at = [v for v in lost_at if v > self.version - _RECENT_STEPS] + [self.version]
            if len(lost_at) > self._config.max_restarts:
                raise ActorError(f"after {len(lost_at) - 1} restarts (actor.max_restarts), {loss}")
            self._losses.append(loss)

    async def _run_until_lost(self, actor: Actor) -> str:
        """Keep an actor in the pool until it is lost, then stop it and return the cause."""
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
        # torch's own message recommends settings that do not help here, so it is replaced.
        if says_out_of_gpu_memory(error_tail):
            return OUT_OF_MEMORY + error_tail[error_tail.rindex("\n") :]
        return how + error_tail

    async def _prepare(self, actor: Actor) -> None:
        """Make a server that has just come up ready for weights. An NCCL group is joined later."""
        await actor.take_over()
        if self._preloaded:
            await actor.name_weights("/update_weight_version", "new_version", 0)
        elif not self._all_or_none:
            await actor.post("/init_weight_transfer_engine", {"init_info": self._init_info})

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
