"""Runs a task several times and scores the episodes, as fast as the sampler's KV cache allows."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar

import numpy as np

from open_rl.rewards.scorer import Scorer
from open_rl.rollout.cache_budget import CacheBudget
from open_rl.rollout.episode_runner import EpisodeRunner
from open_rl.rollout.turns import EpisodeLimits
from open_rl.samplers.base import ActorAffinity, Sampler, Sampling
from open_rl.types import Episode, Group, Task, Turn

# The KV cache that an episode is expected to hold is a running mean over about this many episodes.
_RECENT_REPLIES = 160


@dataclass
class GroupRunner:
    """Runs groups of `samples` episodes. Training and evaluation each have one of their own."""

    deterministic: ClassVar[bool] = False

    sampler: Sampler
    budget: CacheBudget
    episode_runner: EpisodeRunner
    scorer: Scorer
    sampling: Sampling
    limits: EpisodeLimits
    samples: int

    def __post_init__(self) -> None:
        # The first guess at a reply's length is the limit, and it weighs as much as 16 replies.
        self._expected_tokens, self._evidence = float(self.limits.tokens), 16
        # This counts sampled turns and scored groups, so that the trainer can tell slow from stuck.
        self.progress = 0

    async def start(self, task: Task, seed: Sequence[int]) -> asyncio.Task[Group]:
        """Wait until the group fits the KV cache, and return the job that will finish it."""
        tokens = round(self._expected_tokens)
        await self.budget.reserve(*self._needs(task))
        return asyncio.create_task(self._run_group(task, seed, tokens))

    def _needs(self, task: Task) -> tuple[int, int]:
        """Return the tokens and requests that a group takes. Its episodes share the prompt."""
        return len(task.prompt_ids) + self.samples * round(self._expected_tokens), self.samples

    async def _run_group(self, task: Task, seed: Sequence[int], tokens: int) -> Group:
        seeds = np.random.SeedSequence(seed).generate_state(self.samples, np.uint64).tolist()
        affinity = ActorAffinity()
        try:
            jobs = (self._run_episode(task, seed, tokens, affinity) for seed in seeds)
            episodes = await asyncio.gather(*jobs)
        finally:
            self.budget.release(len(task.prompt_ids), 0)
        lengths = [len(e.sequences[-1].token_ids) - len(task.prompt_ids) for e in episodes]
        self._learn_lengths(np.maximum(lengths, 1), fmean(len(e.turns) for e in episodes))
        scores = await self.scorer.score(task, episodes, self.limits.tokens)
        for episode, score in zip(episodes, scores, strict=True):
            episode.score = score
        self.progress += 1
        return Group(task, episodes)

    async def _run_episode(
        self, task: Task, seed: int, tokens: int, affinity: ActorAffinity
    ) -> Episode:
        """Run one episode. During a tool call, the budget counts its `tokens` but no request."""
        turns = 0

        async def generate(context: np.ndarray, limit: int, stop_ids: tuple[int, ...]) -> Turn:
            nonlocal turns
            if turns:
                self.budget.take_request()
            turns += 1
            stop_ids = (*self.sampling.stop_ids, *stop_ids)
            sampling = replace(self.sampling, max_tokens=limit, stop_ids=stop_ids)
            try:
                turn = await self._sample(context, sampling, seed + turns - 1, affinity)
            finally:
                self.budget.release(0, 1)
            turn.truncated = int(turn.reply_ids[-1]) not in stop_ids
            return turn

        try:
            return await self.episode_runner.run_episode(task, generate, self.limits)
        finally:
            self.budget.release(tokens, not turns)

    async def _sample(
        self, context: np.ndarray, sampling: Sampling, seed: int, affinity: ActorAffinity
    ) -> Turn:
        turn = await self.sampler.generate(context, sampling, seed, affinity)
        self.progress += 1
        return turn

    def _learn_lengths(self, lengths: np.ndarray, turns: float) -> None:
        """Update the estimate of the KV cache that one episode holds, from a group's lengths L."""
        # Long replies stay longer, so a reply in flight holds E[L^2] / (2 E[L]) tokens on average.
        # Single turns start together and peak at E[L]. Many turns spread out, to about 0.6 E[L].
        together = (0.6 + 0.4 / max(1, turns)) * lengths.mean()
        held = max(together, (lengths**2).sum() / (2 * lengths.sum()))
        self._evidence = min(self._evidence + len(lengths), max(_RECENT_REPLIES, len(lengths)))
        self._expected_tokens += len(lengths) / self._evidence * (held - self._expected_tokens)
