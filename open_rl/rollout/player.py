"""Plays a task several times and scores the replies, as fast as the KV cache allows."""

import asyncio
from collections.abc import Callable, Sequence

import numpy as np

from open_rl.episode import Episode, Group, Task
from open_rl.rewards.scorer import Scorer
from open_rl.rollout.sampler import Sampler, Sampling


class CacheBudget:
    """Admits work while it fits the sampler. Overfilled, vLLM evicts replies and redoes them."""

    def __init__(self, tokens: int, requests: int) -> None:
        self._capacity = np.array([tokens, requests])
        self._used = np.zeros(2, np.int64)
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve(self, tokens: int, requests: int) -> None:
        """First come, first served. Work larger than the whole cache runs alone."""
        wanted = np.array([tokens, requests])
        async with self._queue:
            while self._used.any() and (self._used + wanted > self._capacity).any():
                self._freed.clear()
                await self._freed.wait()
            self._used += wanted

    def release(self, tokens: int, requests: int) -> None:
        self._used -= (tokens, requests)
        self._freed.set()


class Player:
    def __init__(
        self,
        sampler: Sampler,
        budget: CacheBudget,
        scorer: Scorer,
        decode: Callable[[list[int]], str],
        sampling: Sampling,
        samples: int,
    ) -> None:
        self.sampler, self._budget, self._scorer, self._decode = sampler, budget, scorer, decode
        self._sampling, self._samples = sampling, samples
        self._expected_tokens = float(sampling.max_tokens)

    async def start(self, task: Task, seed: Sequence[int]) -> asyncio.Task[Group]:
        """Returns once the group is admitted, with the job that will finish it."""
        tokens = round(self._expected_tokens)
        await self._budget.reserve(len(task.prompt_ids) + self._samples * tokens, self._samples)
        return asyncio.create_task(self._play(task, seed, tokens))

    async def _play(self, task: Task, seed: Sequence[int], tokens: int) -> Group:
        seeds = np.random.SeedSequence(seed).generate_state(self._samples, np.uint64).tolist()
        try:
            episodes = await asyncio.gather(*(self._sample(task, s, tokens) for s in seeds))
        finally:
            self._budget.release(len(task.prompt_ids), 0)
        self._learn_lengths(np.array([len(episode.reply_ids) for episode in episodes]))
        for episode, score in zip(episodes, await self._scorer.score(task, episodes), strict=True):
            episode.score = score
        return Group(task, episodes)

    async def _sample(self, task: Task, seed: int, tokens: int) -> Episode:
        try:
            episode = await self.sampler.generate(task.prompt_ids, self._sampling, seed)
        finally:
            self._budget.release(tokens, 1)
        reply = episode.reply_ids.tolist()
        episode.truncated = reply[-1] not in self._sampling.stop_ids
        episode.completion = self._decode(reply if episode.truncated else reply[:-1])
        return episode

    def _learn_lengths(self, lengths: np.ndarray) -> None:
        # Long replies stay longer, so a reply in flight holds E[L^2] / 2E[L] tokens on average.
        # When all start together, the peak is at most E[L].
        held = max(lengths.mean(), (lengths**2).sum() / (2 * lengths.sum()))
        self._expected_tokens += 0.1 * (held - self._expected_tokens)
