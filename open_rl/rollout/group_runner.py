"""Plays a task several times and scores the episodes, as fast as the KV cache allows."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from open_rl.rewards.scorer import Scorer
from open_rl.rollout.episode_runner import EpisodeRunner
from open_rl.rollout.turns import EpisodeLimits
from open_rl.samplers.base import ActorAffinity, Sampler, Sampling
from open_rl.types import Episode, Group, Task, Turn

# The expected length is a mean over about so many of the latest replies.
_RECENT_REPLIES = 160


class CacheBudget:
    """Admits work while it fits the sampler. Overfilled, vLLM evicts replies and redoes them."""

    def __init__(self, tokens: int, requests: int) -> None:
        self._capacity = np.array([tokens, requests])
        self._used = np.zeros(2, np.int64)
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve(self, tokens: int, requests: int) -> None:
        """First come, first served. Work larger than the whole cache runs alone."""
        async with self._queue:
            while not self.fits(tokens, requests):
                self._freed.clear()
                await self._freed.wait()
            self._used += (tokens, requests)

    def fits(self, tokens: int, requests: int) -> bool:
        return not self._used.any() or bool(
            (self._capacity - self._used >= (tokens, requests)).all()
        )

    def take_request(self) -> None:
        """For a later turn, which goes ahead of new work and so never waits."""
        self._used += (0, 1)

    def release(self, tokens: int, requests: int) -> None:
        self._used -= (tokens, requests)
        self._freed.set()


class GroupRunner:
    def __init__(
        self,
        sampler: Sampler,
        budget: CacheBudget,
        episode_runner: EpisodeRunner,
        scorer: Scorer,
        sampling: Sampling,
        limits: EpisodeLimits,
        samples: int,
    ) -> None:
        self.sampler, self._budget = sampler, budget
        self._episode_runner, self._scorer = episode_runner, scorer
        self._sampling, self._limits, self._samples = sampling, limits, samples
        # The first guess is the limit, and weighs as much as a few replies.
        self._expected_tokens, self._evidence = float(limits.tokens), 16
        # Turns sampled and groups scored, by which the trainer tells slow from stuck.
        self.progress = 0

    async def start(self, task: Task, seed: Sequence[int]) -> asyncio.Task[Group]:
        """Returns once the group is admitted, with the job that will finish it."""
        tokens = round(self._expected_tokens)
        await self._budget.reserve(*self._needs(task))
        return asyncio.create_task(self._play(task, seed, tokens))

    def _needs(self, task: Task) -> tuple[int, int]:
        return len(task.prompt_ids) + self._samples * round(self._expected_tokens), self._samples

    async def _play(self, task: Task, seed: Sequence[int], tokens: int) -> Group:
        seeds = np.random.SeedSequence(seed).generate_state(self._samples, np.uint64).tolist()
        home = ActorAffinity()
        try:
            episodes = await asyncio.gather(*(self._episode(task, s, tokens, home) for s in seeds))
        finally:
            self._budget.release(len(task.prompt_ids), 0)
        lengths = [len(e.sequences[-1].token_ids) - len(task.prompt_ids) for e in episodes]
        self._learn_lengths(np.maximum(lengths, 1), fmean(len(e.turns) for e in episodes))
        scores = await self._scorer.score(task, episodes, self._limits.tokens)
        for episode, score in zip(episodes, scores, strict=True):
            episode.score = score
        self.progress += 1
        return Group(task, episodes)

    async def _episode(self, task: Task, seed: int, tokens: int, home: ActorAffinity) -> Episode:
        """While it waits for a tool, it keeps its room in the cache and gives up its request."""
        turns = 0

        async def generate(context: np.ndarray, limit: int, stop_ids: tuple[int, ...]) -> Turn:
            nonlocal turns
            if turns:
                self._budget.take_request()
            turns += 1
            stop_ids = (*self._sampling.stop_ids, *stop_ids)
            sampling = replace(self._sampling, max_tokens=limit, stop_ids=stop_ids)
            try:
                turn = await self._sample(context, sampling, seed + turns - 1, home)
            finally:
                self._budget.release(0, 1)
            turn.truncated = int(turn.reply_ids[-1]) not in stop_ids
            return turn

        try:
            episode = await self._episode_runner.run_episode(task, generate, self._limits)
        finally:
            self._budget.release(tokens, not turns)
        return episode

    async def _sample(
        self, context: np.ndarray, sampling: Sampling, seed: int, home: ActorAffinity
    ) -> Turn:
        turn = await self.sampler.generate(context, sampling, seed, home)
        self.progress += 1
        return turn

    def _learn_lengths(self, lengths: np.ndarray, turns: float) -> None:
        # Long replies stay longer, so a reply in flight holds E[L^2] / 2E[L] tokens on average.
        # When all start together, the peak is E[L]. Waits between turns soon break that step.
        together = (0.6 + 0.4 / max(1, turns)) * lengths.mean()
        held = max(together, (lengths**2).sum() / (2 * lengths.sum()))
        self._evidence = min(self._evidence + len(lengths), max(_RECENT_REPLIES, len(lengths)))
        self._expected_tokens += len(lengths) / self._evidence * (held - self._expected_tokens)
