"""Scores a task's episodes with each reward that applies, and sums the rewards by weight."""

import asyncio
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

from open_rl.chat.reasoning import OPEN
from open_rl.rewards.pool import RewardPool
from open_rl.rewards.routing import Reward
from open_rl.rewards.verifiers.base import Reply
from open_rl.types import Episode, Score, Task


class Scorer:
    """Scores episodes. Entering this async context manager starts each reward's workers.

    `columns` names the columns of the whole dataset. As in TRL, a reward function gets all of them,
    with None where a row lacks one. `steps` becomes `trainer_state.max_steps`.
    """

    def __init__(self, rewards: Sequence[Reward], columns: Sequence[str], steps: int) -> None:
        self._pools = [RewardPool(reward) for reward in rewards]
        self._columns = [name for name in columns if name != "prompt"]
        self.max_steps = steps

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

    async def score(
        self, task: Task, episodes: Sequence[Episode], max_tokens: int | None = None
    ) -> list[Score]:
        """Return each episode's total score, which includes its env's reward with weight 1."""
        calls = (self._score(pool, task, episodes, max_tokens) for pool in self._pools)
        by_reward = await asyncio.gather(*calls)
        applied = [(p, scores) for p, scores in zip(self._pools, by_reward, strict=True) if scores]
        return [
            _combine(episode.score, [(pool.reward, scores[i]) for pool, scores in applied])
            for i, episode in enumerate(episodes)
        ]

    async def _score(
        self, pool: RewardPool, task: Task, episodes: Sequence[Episode], max_tokens: int | None
    ) -> list[Score]:
        """Return one reward's score for each episode, or [] if it does not apply to the task."""
        if not pool.reward.applies_to(task.columns):
            return []
        if pool.reward.verifier is None:
            return await pool.score(self._arguments(task, episodes), len(episodes))
        # A verifier gets one reply per call, so a reply that hangs it costs no other its score.
        row = pool.reward.row_for(task.columns)
        calls = ({"reply": _reply(task, e, max_tokens), "row": row} for e in episodes)
        return [score for (score,) in await asyncio.gather(*map(pool.score, calls))]

    def _arguments(self, task: Task, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Return the keyword arguments that TRL would pass to a reward function."""
        texts = [episode.completion for episode in episodes]
        messages = [
            e.text.messages or [{"role": "assistant", "content": e.completion}] for e in episodes
        ]
        # This is the version that began the group, which can lag behind the trainer's step.
        step = next((episode.policy_versions[0] for episode in episodes if episode.turns), 0)
        extra = {name for episode in episodes for name in episode.score.extra}
        return {
            **{name: [task.columns.get(name)] * len(episodes) for name in self._columns},
            **{name: [episode.score.extra.get(name) for episode in episodes] for name in extra},
            "prompts": [episode.text.prompt or task.prompt for episode in episodes],
            "completions": texts if isinstance(task.prompt, str) else messages,
            "completion_ids": [
                [token for sequence in episode.sequences for token in sequence.reply_ids.tolist()]
                for episode in episodes
            ],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.max_steps),
        }


def _reply(task: Task, episode: Episode, max_tokens: int | None) -> Reply:
    """Return an episode's last turn for a verifier, with the <think> that the prompt opened."""
    opened = episode.text.opens_reasoning
    text = OPEN * (task.opens_reasoning if opened is None else opened) + episode.completion
    prompt = episode.text.prompt or task.prompt
    cut_off = bool(episode.turns) and episode.turns[-1].truncated
    return Reply(text, prompt, episode.length or None, max_tokens, cut_off)


def _combine(from_env: Score, parts: Sequence[tuple[Reward, Score]]) -> Score:
    """Add the weighted rewards of one episode to the score that its env gave."""
    total = Score(None, dict(from_env.parts), from_env.timed_out, from_env.error)
    total.extra |= from_env.extra
    terms = [] if from_env.reward is None else [from_env.reward]
    # A reward that returns None is left out of the sum. A reward that fails voids the total,
    # because the sum of the others would rank this episode wrongly within its group.
    failed = from_env.failed
    for reward, part in parts:
        total.parts[reward.config.label] = part.reward
        total.timed_out |= part.timed_out
        total.error = total.error or (part.error and f"{reward.config.name}: {part.error}")
        total.extra |= part.extra
        total.metrics |= part.metrics
        failed |= part.failed
        if reward.verifier and reward.judges_answer:
            total.wrong |= part.reward == 0
        if part.reward is not None:
            terms.append(reward.config.weight * part.reward)
    total.reward = sum(terms) if terms and not failed else None
    total.wrong &= not (failed or total.timed_out)
    return total
