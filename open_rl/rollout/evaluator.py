"""Runs every eval set on one version of the weights."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from open_rl.config import EvalConfig
from open_rl.errors import ActorError
from open_rl.rollout.group_runner import GroupRunner
from open_rl.rollout.metrics import eval_metrics
from open_rl.rollout.retries import Retries
from open_rl.rollout.saving import RolloutSaver
from open_rl.types import Group, Task


@dataclass
class Evaluator:
    """Runs one group for each task of `sets`, and keeps nothing between evaluations."""

    group_runner: GroupRunner
    sets: dict[str, list[Task]]
    config: EvalConfig
    seed: int
    new_retries: Callable[[GroupRunner, list[Task]], Retries]
    saver: RolloutSaver | None

    async def evaluate(self) -> tuple[int, dict[str, float]]:
        """Return the version of the weights that the sampler has, and the metrics of every set."""
        sampler: Any = self.group_runner.sampler
        version, finished = sampler.version, await self._run_sets()
        episodes = (e for groups in finished.values() for group in groups for e in group.episodes)
        used = {v for episode in episodes for turn in episode.turns for v in turn.policy_versions}
        if used - {version}:
            if sampler.version == version:
                raise ActorError(f"the evaluation of step {version} met versions {sorted(used)}")
            # The only actor was replaced and got newer weights, so evaluate those instead.
            return await self.evaluate()
        metrics: dict[str, float] = {}
        for name, groups in finished.items():
            if self.saver:
                rows = dict(enumerate(groups))
                await asyncio.to_thread(self.saver.save_evaluation, name, version, rows)
            metrics |= eval_metrics(groups, self.config.pass_reward, f"eval/{name}/")
        if self.group_runner.deterministic:
            sampler.forget_prefixes()  # A run that resumes here would not have them cached.
        return version, metrics

    async def _run_sets(self) -> dict[str, list[Group]]:
        runner, tasks = self.group_runner, [task for tasks in self.sets.values() for task in tasks]
        retries = self.new_retries(runner, tasks)

        async def with_retries(job: asyncio.Task[Group]) -> Group:
            group = await job
            return group if retries.accept(group) else await retries.retry(group)

        jobs = {
            name: [
                asyncio.create_task(with_retries(await runner.start(task, (self.seed, 1, row))))
                for row, task in enumerate(tasks)
            ]
            for name, tasks in self.sets.items()
        }
        return {name: await asyncio.gather(*jobs[name]) for name in jobs}
