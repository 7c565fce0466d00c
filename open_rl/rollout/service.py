"""The rollout process: it samples, scores, saves and packs, away from the trainer's Python."""

import asyncio
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from open_rl.cluster.nodes import Node
from open_rl.errors import ActorError
from open_rl.packing.batches import RankBatch, rank_batches
from open_rl.rollout.deterministic import DeterministicGroupRunner
from open_rl.rollout.empty_steps import EmptySteps
from open_rl.rollout.group_runner import CacheBudget, GroupRunner
from open_rl.rollout.metrics import eval_metrics, step_metrics
from open_rl.rollout.notices import Notices
from open_rl.rollout.retries import Retries
from open_rl.rollout.saving import RolloutSaver
from open_rl.rollout.step_batches import step_batches
from open_rl.rollout.stream import RolloutStream, StreamState
from open_rl.rollout.turns import EpisodeLimits
from open_rl.run.plan import Plan
from open_rl.run.sizing.fit import Sizing
from open_rl.samplers.base import Health, Sampler, Sampling
from open_rl.samplers.vllm.actor_pool import ActorPool
from open_rl.samplers.vllm.server import Server, start_server, users_server
from open_rl.types import Episode, Group

# The parity check of a restarted actor takes this many replies, of at most this many tokens.
_CHECKED_REPLIES, _CHECKED_TOKENS = 32, 128


@dataclass
class Step:
    """One rank's part of a step."""

    batch: RankBatch
    metrics: dict[str, float]
    cursor: StreamState
    # Why the task counts as solved, if it does.
    solved: str | None
    notices: list[str]


class RolloutService:
    def __init__(
        self, plan: Plan, sizing: Sizing, nodes: list[Node], logs: Path, saved: Path | None
    ) -> None:
        self._plan, self._config, self._sizing = plan, plan.config, sizing
        self._notices = Notices()
        self._saver = RolloutSaver(plan, saved, self._notices.tell) if saved else None
        self._scorer, self._episode_runner = plan.scorer(), plan.episode_runner()
        self._stream: RolloutStream | None = None
        self._group_runners: dict[str, GroupRunner] = {}
        self._empty_steps = EmptySteps(plan.config)
        self._deterministic = (
            sizing.backend == "embedded" and not self._config.rollout.max_staleness
        )
        starts = _ways_to_start(plan, sizing, nodes, logs)
        actors = max(1, len(starts))
        self._budget = CacheBudget(actors * sizing.kv_cache_tokens, actors * sizing.max_requests)
        self._sampler: Any
        if starts:
            _allow_many_connections()
            trains = bool(plan.train)
            pool = ActorPool(
                starts, self._config.actor, sizing.transfer, preloaded=not trains, checked=trains
            )
            self._sampler, self.join_group, self.admit_actor = pool, pool.join_group, pool.admit
        else:
            from open_rl.samplers.embedded.sampler import EmbeddedSampler

            remembered = sizing.kv_cache_tokens // 2 if self._config.interactive else 0
            self._sampler = EmbeddedSampler(
                plan.model, sizing.trainer.device, sizing.trainer.precision, remembered
            )
        sampler: Sampler = self._sampler
        self.pause, self.load_weights, self.close = (
            sampler.pause,
            sampler.load_weights,
            sampler.close,
        )

    async def connect(self) -> None:
        # Their workers end with this process.
        await asyncio.gather(
            self._sampler.connect(), self._scorer.__aenter__(), self._episode_runner.__aenter__()
        )

    async def report(self) -> tuple[list[int], Health, list[str]]:
        health = self._sampler.health()
        progress = [
            health.progress,
            *(group_runner.progress for group_runner in self._group_runners.values()),
        ]
        return progress, health, self._notices.take()

    async def resume(self, version: int) -> float:
        paused = await self._sampler.resume(version)
        if (
            self._stream and not self._deterministic
        ):  # Or it would share batches with an evaluation.
            self._stream.wake()
        return paused

    async def sample_restarted_actor(self, ranks: int) -> tuple[str | None, list[RankBatch]]:
        """Return an actor that awaits its parity check, if any, and each rank's replies of it."""
        rollout, model, trainer = self._config.rollout, self._plan.model, self._sizing.trainer
        prompt = self._plan.train[0].prompt_ids
        if not len(prompt):  # An environment writes it. Any context serves to compare logprobs.
            prompt = np.array(model.stop_ids[:1])
        tokens = min(rollout.max_tokens, _CHECKED_TOKENS)
        sampling = Sampling(tokens, model.stop_ids, rollout.temperature)
        actor, replies = await self._sampler.sample_unchecked(prompt, sampling, _CHECKED_REPLIES)
        if actor is None:
            return None, []
        layout: dict[str, Any] = {"ranks": ranks, "pad": trainer.compile}
        episodes = [Episode(prompt, turn.reply_ids, turn.signals["logprobs"]) for turn in replies]
        return actor, rank_batches(episodes, [0.0] * len(replies), trainer.pack_length, **layout)

    async def next_step(self, cursor: StreamState, ranks: int) -> list[Step]:
        """The step after `cursor`. The first call starts the stream there."""
        config, plan = self._config, self._plan
        if self._stream is None:
            rollout = config.rollout
            sampling = Sampling(rollout.max_tokens, plan.model.stop_ids, rollout.temperature)
            group_runner = self._group_runner(
                "train", sampling, plan.train_limits, rollout.samples_per_prompt
            )
            self._stream = RolloutStream(
                group_runner, plan.train, plan.order(), config, cursor, self._notices.tell
            )
        self._stream.wake()
        groups = await self._stream.next_step()
        everything, step = list(groups.by_draw.values()), groups.cursor.step
        batches = step_batches(everything, config, self._sizing.trainer, ranks)
        if self._saver:
            await asyncio.to_thread(self._saver.save_step, step, groups.by_draw)
        self._notices.look_over(episode for group in everything for episode in group.episodes)
        metrics = step_metrics(everything, step)
        solved = self._empty_steps.note(groups, metrics)
        if self._stream.curriculum.all_retired:
            solved = f"all {len(plan.train):,} prompts have retired"
        metrics["groups/pending"] = len(groups.cursor.pending)
        if config.curriculum:
            metrics["curriculum/retired"] = len(self._stream.curriculum.retired)
        if self._sizing.backend == "vllm":
            metrics["actor/restarts"] = len(self._sampler.health().losses)
        notices = self._notices.take()
        return [Step(batch, metrics, groups.cursor, solved, notices) for batch in batches]

    async def evaluate(self) -> tuple[int, dict[str, float]]:
        """The version of the weights that the sampler has, and the metrics of every eval set."""
        config, version = self._config.eval, self._sampler.version
        temperature = config.temperature
        if temperature is None:
            temperature = (
                0.0 if config.samples_per_prompt == 1 else self._config.rollout.temperature
            )
        sampling = Sampling(
            self._config.eval_max_tokens,
            self._plan.model.stop_ids,
            temperature,
            config.top_p,
            config.top_k,
        )
        group_runner = self._group_runner(
            "eval", sampling, self._plan.eval_limits, config.samples_per_prompt
        )
        tasks = [task for tasks in self._plan.eval.values() for task in tasks]
        retries = Retries(
            group_runner, tasks, self._config.rollout.retry_seconds, self._notices.tell
        )

        async def settled(job: asyncio.Task[Group]) -> Group:
            group = await job
            return group if retries.accept(group) else await retries.retry(group)

        seed = self._config.seed
        jobs = {
            name: [
                asyncio.create_task(settled(await group_runner.start(task, (seed, 1, row))))
                for row, task in enumerate(tasks)
            ]
            for name, tasks in self._plan.eval.items()
        }
        played = {name: await asyncio.gather(*jobs[name]) for name in jobs}
        episodes = (e for groups in played.values() for group in groups for e in group.episodes)
        if (used := {v for e in episodes for turn in e.turns for v in turn.policy_versions}) - {
            version
        }:
            if self._sampler.version == version:
                raise ActorError(f"the evaluation of step {version} met versions {sorted(used)}")
            # A new actor needed weights, and the trainer had moved on.
            return await self.evaluate()
        metrics: dict[str, float] = {}
        for name, groups in played.items():
            if self._saver:
                rows = dict(enumerate(groups))
                await asyncio.to_thread(self._saver.save_evaluation, name, version, rows)
            metrics |= eval_metrics(groups, config.pass_reward, f"eval/{name}/")
        if self._deterministic:
            self._sampler.forget_prefixes()  # A run that resumes here would not have them.
        return version, metrics

    def _group_runner(
        self, name: str, sampling: Sampling, limits: EpisodeLimits, samples: int
    ) -> GroupRunner:
        shared = (self._sampler, self._budget, self._episode_runner, self._scorer)
        kind: Any = GroupRunner
        if self._deterministic:
            seats = self._config.env.max_episodes if self._config.interactive else sys.maxsize
            kind = partial(DeterministicGroupRunner, seats=seats)
        # An evaluation keeps what the last has learnt of its lengths.
        return self._group_runners.setdefault(name, kind(*shared, sampling, limits, samples))


def _ways_to_start(
    plan: Plan, sizing: Sizing, nodes: list[Node], logs: Path
) -> list[Callable[[int], Server]]:
    if own := range(len(sizing.placement.actors)):
        return [partial(start_server, plan, sizing, nodes, logs, number) for number in own]
    return [partial(users_server, url) for url in plan.config.actor.urls if plan.train]


def _allow_many_connections() -> None:
    """Each reply in flight holds one, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
