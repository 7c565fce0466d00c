"""Scores the replies to one task with every reward, and combines the rewards by weight."""

import asyncio
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

from open_rl.config import RewardConfig
from open_rl.episode import Episode, Score, Task
from open_rl.rewards.pool import RewardPool


class Scorer:
    """`columns` are those of the whole dataset: as in TRL, a row that lacks one gives None."""

    def __init__(self, rewards: Sequence[RewardConfig], columns: Sequence[str], steps: int) -> None:
        self._pools = [RewardPool(reward) for reward in rewards]
        self._columns = columns
        self._steps = steps

    async def __aenter__(self) -> Self:
        try:
            await asyncio.gather(*(pool.start() for pool in self._pools))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for pool in self._pools:
            pool.close()

    async def score(self, task: Task, episodes: Sequence[Episode]) -> list[Score]:
        by_reward = await asyncio.gather(*(self._score(p, task, episodes) for p in self._pools))
        return [self._combine(parts) for parts in zip(*by_reward, strict=True)]

    async def _score(
        self, pool: RewardPool, task: Task, episodes: Sequence[Episode]
    ) -> list[Score]:
        # A built-in gets one reply per call, so that a reply that hangs it costs no other.
        calls = [[episode] for episode in episodes] if pool.builtin else [episodes]
        opening = "<think>" if pool.builtin and task.opens_reasoning else ""
        results = await asyncio.gather(
            *(pool.score(self._arguments(task, c, opening)) for c in calls)
        )
        return [score for scores in results for score in scores]

    def _arguments(self, task: Task, episodes: Sequence[Episode], opening: str) -> dict[str, Any]:
        """The keyword arguments of a TRL reward function."""
        texts = [opening + episode.completion for episode in episodes]
        messages = [[{"role": "assistant", "content": text}] for text in texts]
        step = episodes[0].policy_versions[0]
        return {name: [task.columns.get(name)] * len(episodes) for name in self._columns} | {
            "prompts": [task.prompt] * len(episodes),
            "completions": texts if isinstance(task.prompt, str) else messages,
            "completion_ids": [episode.reply_ids.tolist() for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._steps),
        }

    def _combine(self, parts: Sequence[Score]) -> Score:
        total, terms = Score(), []
        for pool, part in zip(self._pools, parts, strict=True):
            total.parts[pool.config.label] = part.reward
            total.timed_out |= part.timed_out
            total.error = total.error or (part.error and f"{pool.config.name}: {part.error}")
            total.extra |= part.extra
            total.metrics |= part.metrics
            if part.reward is not None:
                terms.append(pool.config.weight * part.reward)
        # A reward that returns None does not apply. One that failed may have, so the sum of the
        # others would rank this reply wrongly.
        if terms and not (total.timed_out or total.error):
            total.reward = sum(terms)
        return total
