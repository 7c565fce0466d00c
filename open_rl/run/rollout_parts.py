"""Builds the parts of the rollout process, inside that process, each from its own settings."""

import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from open_rl.cluster.nodes import Node
from open_rl.config import Config
from open_rl.data.order import Order
from open_rl.objective.advantages import select
from open_rl.rollout.cache_budget import CacheBudget
from open_rl.rollout.deterministic import DeterministicGroupRunner
from open_rl.rollout.empty_steps import EmptySteps
from open_rl.rollout.evaluator import Evaluator
from open_rl.rollout.group_runner import GroupRunner
from open_rl.rollout.notices import Notices
from open_rl.rollout.retries import Retries
from open_rl.rollout.saving import RolloutSaver
from open_rl.rollout.service import RolloutService
from open_rl.rollout.step_batches import StepPacker
from open_rl.rollout.stream import RolloutStream
from open_rl.run.plan import Plan
from open_rl.run.sizing.disk import peak_model_bytes
from open_rl.run.sizing.fit import Sizing
from open_rl.samplers.base import Sampler, Sampling
from open_rl.samplers.vllm.actor_pool import ActorPool
from open_rl.samplers.vllm.server import ServerSettings, start_server, users_server
from open_rl.types import Task


def build_service(
    plan: Plan, sizing: Sizing, nodes: list[Node], logs: Path, saved: Path | None
) -> RolloutService:
    """Return the service. It saves rollouts under `saved`, unless that is None."""
    config, rollout, notices = plan.config, plan.config.rollout, Notices()
    sampler, caches = _build_sampler(plan, sizing, nodes, logs)
    budget = CacheBudget(caches * sizing.actor.kv_cache_tokens, caches * sizing.actor.max_requests)
    kind: Any = GroupRunner
    if sizing.backend == "embedded" and not rollout.max_staleness:
        most = config.env.max_episodes if config.interactive else sys.maxsize
        kind = partial(DeterministicGroupRunner, max_episodes=most)
    new_runner = partial(kind, sampler, budget, plan.episode_runner(), plan.scorer())
    sampling = Sampling(rollout.max_tokens, plan.model.stop_ids, rollout.temperature)
    runner = new_runner(sampling, plan.train_limits, rollout.samples_per_prompt)
    reserved = peak_model_bytes(plan)
    saver = RolloutSaver(saved, rollout.save_every, reserved, notices.tell) if saved else None
    eval_runner = new_runner(_eval_sampling(plan), plan.eval_limits, config.eval.samples_per_prompt)
    new_retries = partial(Retries, seconds=rollout.retry_seconds, tell=notices.tell)
    evaluator = Evaluator(eval_runner, plan.eval, config.eval, config.seed, new_retries, saver)
    stream = build_stream(config, runner, plan.train, plan.order(), notices.tell)
    packer = StepPacker(config.objective, sizing.trainer.pack_length, sizing.trainer.compile)
    return RolloutService(stream, evaluator, packer, build_empty_steps(config), notices, saver)


def build_stream(
    config: Config,
    runner: GroupRunner,
    tasks: list[Task],
    order: Order,
    tell: Callable[[str], None],
) -> RolloutStream:
    rollout, objective = config.rollout, config.objective
    retries = Retries(runner, tasks, rollout.retry_seconds, tell, objective.uses_rewards)
    selects = partial(select, objective=objective, drop_equal_rewards=config.drops_equal_rewards)
    return RolloutStream(
        runner,
        tasks,
        order,
        rollout,
        selects,
        retries,
        config.steps,
        config.seed,
        config.curriculum,
    )


def build_empty_steps(config: Config) -> EmptySteps:
    goal = config.curriculum.solved_reward if config.curriculum else None
    # A total of 1 may be for format alone, with no right answer. So unless the user has named the
    # goal, the env's reward and each custom reward must also be above 0.
    is_named = goal is not None or "pass_reward" in config.eval.model_fields_set
    unknown = {r.label for r in config.reward if ":" in r.name and r.weight > 0} | {"env"}
    goal = config.eval.pass_reward if goal is None else goal
    return EmptySteps(config.rollout.max_empty_steps, goal, set() if is_named else unknown)


def server_settings(plan: Plan, sizing: Sizing) -> ServerSettings:
    return ServerSettings(
        plan.model,
        sizing.actor,
        sizing.placement,
        sizing.trainer.precision,
        sizing.transfer,
        trains=bool(plan.train),
        seed=plan.config.seed,
        tensor_parallel=plan.config.resources.tensor_parallel,
        extra_args=plan.config.actor.vllm_args,
    )


def _build_sampler(
    plan: Plan, sizing: Sizing, nodes: list[Node], logs: Path
) -> tuple[Sampler, int]:
    """Return the sampler, and its number of KV caches."""
    if sizing.backend == "embedded":
        from open_rl.samplers.embedded.sampler import EmbeddedSampler

        remembered = sizing.actor.kv_cache_tokens // 2 if plan.config.interactive else 0
        device, precision = sizing.trainer.device, sizing.trainer.precision
        return EmbeddedSampler(plan.model, device, precision, remembered), 1
    start = partial(start_server, server_settings(plan, sizing), nodes, logs)
    starts = [partial(start, number) for number in range(len(sizing.placement.actors))]
    starts = starts or [partial(users_server, url) for url in plan.config.actor.urls]
    # Each reply in flight holds a connection, and the usual limit is 1,024 open files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
    trains = bool(plan.train)
    pool = ActorPool(
        starts, plan.config.actor, sizing.transfer, preloaded=not trains, checked=trains
    )
    return pool, len(starts)


def _eval_sampling(plan: Plan) -> Sampling:
    """By default, a single sample is greedy, and several use the training temperature."""
    config, section = plan.config, plan.config.eval
    default = 0.0 if section.samples_per_prompt == 1 else config.rollout.temperature
    temperature = default if section.temperature is None else section.temperature
    stop_ids = plan.model.stop_ids
    return Sampling(config.eval_max_tokens, stop_ids, temperature, section.top_p, section.top_k)
