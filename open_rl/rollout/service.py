"""The rollout process. It samples, scores, saves and packs, so that the trainer's Python is free.

`RolloutProcess` calls these methods from the trainer, and `run/rollout_parts.py` builds the parts.
"""

import asyncio
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from open_rl.packing.batches import RankBatch
from open_rl.rollout.empty_steps import EmptySteps
from open_rl.rollout.evaluator import Evaluator
from open_rl.rollout.metrics import step_metrics
from open_rl.rollout.notices import Notices
from open_rl.rollout.saving import RolloutSaver
from open_rl.rollout.step_batches import StepPacker
from open_rl.rollout.stream import RolloutStream, StreamState
from open_rl.samplers.base import Health
from open_rl.samplers.vllm.actor_pool import ActorPool
from open_rl.types import Episode

# The parity check of a restarted actor takes this many replies, of at most this many tokens.
_CHECKED_REPLIES, _CHECKED_TOKENS = 32, 128


@dataclass
class Step:
    """One rank's part of a training step, and the state of the stream after that step."""

    batch: RankBatch
    metrics: dict[str, float]
    state: StreamState
    # If the training set is solved, so that the run should end early, this says why.
    solved: str | None
    notices: list[str]


@dataclass
class RolloutService:
    stream: RolloutStream
    evaluator: Evaluator
    packer: StepPacker
    empty_steps: EmptySteps
    notices: Notices
    saver: RolloutSaver | None

    def __post_init__(self) -> None:
        self._runner = self.stream.group_runner
        sampler: Any = self._runner.sampler
        # These sampler methods are exposed to the trainer, which calls them through RolloutProcess.
        self.pause, self.load_weights = sampler.pause, sampler.load_weights
        self.close = sampler.close
        if isinstance(sampler, ActorPool):
            self.join_group, self.admit_actor = sampler.join_group, sampler.admit

    async def connect(self) -> None:
        """Start the sampler and the reward and env workers, which all end with this process."""
        runner = self._runner
        workers = (runner.scorer.__aenter__(), runner.episode_runner.__aenter__())
        await asyncio.gather(runner.sampler.connect(), *workers)

    async def set_last_step(self, step: int) -> None:
        self.stream.last_step = self._runner.scorer.max_steps = step

    async def report(self) -> tuple[list[int], Health, list[str]]:
        """Return counters that grow while work gets done, the sampler's health, and any notices."""
        health = self._runner.sampler.health()
        progress = [health.progress, self._runner.progress, self.evaluator.group_runner.progress]
        return progress, health, self.notices.take()

    async def resume(self, version: int) -> float:
        """Finish a weight update, and return the seconds for which sampling paused."""
        paused = await self._runner.sampler.resume(version)
        # A deterministic stream waits, since decoding beside an evaluation would change its bits.
        if not self._runner.deterministic:
            self.stream.wake()
        return paused

    async def next_step(self, state: StreamState, ranks: int) -> list[Step]:
        """Return each rank's part of the step after `state`. The first call starts the stream."""
        groups = await self.stream.next_step(state)
        everything, step = list(groups.by_draw.values()), groups.state.step
        batches = self.packer.step_batches(everything, ranks)
        if self.saver:
            await asyncio.to_thread(self.saver.save_step, step, groups.by_draw)
        self.notices.look_over(episode for group in everything for episode in group.episodes)
        metrics = step_metrics(everything, step)
        metrics["groups/pending"] = len(groups.state.pending)
        if self.stream.curriculum_config:
            metrics["curriculum/retired"] = len(self.stream.curriculum.retired)
        solved = self.empty_steps.note(groups, metrics)
        if self.stream.curriculum.all_retired:
            solved = f"all {len(self.stream.tasks):,} prompts have retired"
        if isinstance(sampler := self._runner.sampler, ActorPool):
            metrics["actor/restarts"] = len(sampler.health().losses)
        notices = self.notices.take()
        return [Step(batch, metrics, groups.state, solved, notices) for batch in batches]

    async def evaluate(self) -> tuple[int, dict[str, float]]:
        return await self.evaluator.evaluate()

    async def sample_restarted_actor(self, ranks: int) -> tuple[str | None, list[RankBatch]]:
        """Return an actor that awaits its parity check, if any, and its replies for each rank."""
        sampler, sampling = self._runner.sampler, self._runner.sampling
        if not isinstance(sampler, ActorPool):
            return None, []
        prompt = self.stream.tasks[0].prompt_ids
        if not len(prompt):  # An env writes the prompt, but any context serves to compare logprobs.
            prompt = np.array(sampling.stop_ids[:1])
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, _CHECKED_TOKENS))
        actor, turns = await sampler.sample_unchecked(prompt, sampling, _CHECKED_REPLIES)
        episodes = [Episode(prompt) for _ in turns]
        for episode, turn in zip(episodes, turns, strict=True):
            episode.add_turn(prompt, turn)
        return actor, self.packer.pack(episodes, ranks) if actor else []
