"""Checks a config against its model, data, rewards and tools, without loading any weights."""

import asyncio
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

from open_rl.cluster.guard import SECRET_VARIABLE
from open_rl.cluster.placement import place
from open_rl.config import Config, DataSource, RewardConfig
from open_rl.data.hub import is_commit, pin_revision
from open_rl.data.order import Order
from open_rl.data.screening import BadRow, SkippedRows, SourceRows, skip_or_refuse
from open_rl.data.sources import expected_rows
from open_rl.data.tasks import TaskReader
from open_rl.envs.settings import EnvSettings
from open_rl.errors import ConfigError, refuse_bad_rows
from open_rl.model.source import ModelSource
from open_rl.model.teacher import open_teacher
from open_rl.rewards.routing import AUTO, Reward, resolve_rewards, unjudgeable, unused_rewards
from open_rl.rewards.scorer import Scorer
from open_rl.rollout.episode_runner import EpisodeRunner
from open_rl.rollout.turns import EpisodeLimits
from open_rl.run.preflight.episodes import try_episodes
from open_rl.run.preflight.objective import try_objective
from open_rl.system.terminal import with_progress
from open_rl.types import Task

# Kept free for what an environment adds to a prompt, unless data.max_prompt_tokens is set.
_OPENING_TOKENS = 2048


@dataclass(frozen=True)
class Plan:
    """A config that is fit to run, with its model's description and its tokenised tasks."""

    config: Config
    model: ModelSource
    train: list[Task]
    # How many of them each source gave.
    source_sizes: list[int]
    eval: dict[str, list[Task]]
    rewards: list[Reward]
    skipped: list[SkippedRows]
    teacher: ModelSource | None = None
    # The commit of each Hub model and dataset, by the name that the config gives it.
    revisions: dict[str, str] = field(default_factory=dict)

    @property
    def tasks(self) -> list[Task]:
        return [*self.train, *chain(*self.eval.values())]

    @cached_property
    def train_limits(self) -> EpisodeLimits:
        return self._limits(self.train, self.config.rollout.max_tokens)

    @cached_property
    def eval_limits(self) -> EpisodeLimits:
        return self._limits(chain(*self.eval.values()), self.config.eval_max_tokens)

    @property
    def longest_trained(self) -> int:
        """The most tokens that one sequence of a pack can have."""
        if self.config.supervised:
            return max(map(task_length, self.tasks))
        return self.train_limits.prompt_tokens + self.train_limits.tokens if self.train else 0

    @property
    def longest_evaluated(self) -> int:
        sampled = self.eval and not self.config.supervised
        return self.eval_limits.prompt_tokens + self.eval_limits.tokens if sampled else 0

    @cached_property
    def prompts_digest(self) -> str:
        """Identifies the training prompts and their order. Answers may be corrected under it."""
        digest = hashlib.sha256()
        for task in self.train:
            digest.update(json.dumps(task.prompt, sort_keys=True, default=str).encode())
        if self.config.chat.template:
            digest.update(self.model.tokenizer.chat_template.encode())
        return digest.hexdigest()

    def order(self) -> Order:
        weights = [source.weight for source in self.config.data.train if source.weight]
        return Order(self.source_sizes, weights, self.config.seed)

    def scorer(self) -> Scorer:
        columns = dict.fromkeys(name for task in self.tasks for name in task.columns)
        return Scorer(self.rewards, list(columns), self.config.steps)

    def episode_runner(self) -> EpisodeRunner:
        return episode_runner(self.config, self.model)

    def _limits(self, tasks: Iterable[Task], max_tokens: int) -> EpisodeLimits:
        rollout, prompt = self.config.rollout, max(map(task_length, tasks), default=0)
        if self.config.env.name:
            room, _ = _prompt_limit(self.config, self.model, max_tokens)
            prompt = min(room, self.config.data.max_prompt_tokens or prompt + _OPENING_TOKENS)
        return EpisodeLimits(max_tokens, prompt, rollout.max_turns, rollout.max_turn_tokens)


def env_settings(config: Config) -> EnvSettings | None:
    limits = (config.rollout.max_seconds, config.rollout.max_tool_characters)
    settings = EnvSettings(config.env, config.tools, config.sandbox.packages, *limits)
    return settings if config.interactive else None


def episode_runner(config: Config, model: ModelSource) -> EpisodeRunner:
    return EpisodeRunner(model, env_settings(config))


def task_length(task: Task) -> int:
    """Of its prompt or, in supervised training, of its longest sequence."""
    if task.demonstration is None:
        return len(task.prompt_ids)
    return max(len(s.prompt_ids) + len(s.reply_ids) for s in task.demonstration.sequences)


def make_plan(
    config: Config, *, training: bool = True, revisions: Mapping[str, str] | None = None
) -> Plan:
    """Raises an OpenRLError that names what is wrong. Without `training`, reads only eval data.

    `revisions` are the Hub commits of an earlier plan, to which a resumed run returns.
    """
    commits = dict(revisions or {})
    data, needed = config.data, "train" if training else "eval"
    if not getattr(data, needed):
        raise ConfigError(f"data.{needed}: this key is required")
    model = ModelSource.open(config.model, config.chat, commits.get(config.model))
    if training:
        _check_resources(config, model)
    teacher = None
    if training and config.teacher:
        teacher = open_teacher(config.teacher, model, commits.get(config.teacher.model))
    commits |= {each.name: each.revision for each in (model, teacher) if each and each.revision}
    reader = TaskReader(
        model.chat,
        data.model_copy(update={"wrap_prompts": data.wrap_prompts or config.interactive}),
        asyncio.run(_tool_schemas(config, model)) if config.tools else [],
        config.supervised,
        prompt_is_optional=bool(config.env.name),
    )
    load = partial(_load, reader, config, model)
    train_rows = [
        load(_pinned(source, commits), is_eval=False) for source in data.train if training
    ]
    eval_rows = [load(_pinned(source, commits), is_eval=True) for source in data.eval]
    sources, has_env = [*train_rows, *eval_rows], bool(config.env.name)
    configs = config.reward or ([] if has_env or config.supervised else [RewardConfig(name=AUTO)])
    packages = config.sandbox.packages
    rewards = resolve_rewards(configs, [t for rows in sources for t in rows.tasks], packages)
    if not config.supervised:
        for rows in sources if config.objective.uses_rewards or config.curriculum else eval_rows:
            rows.reject(unjudgeable(configs, rewards, rows.tasks, has_env))
    skipped = skip_or_refuse(sources, data)
    train = [task for rows in train_rows for task in rows.tasks]
    evals = {source.label: rows.tasks for source, rows in zip(data.eval, eval_rows, strict=True)}
    tasks, sizes = [*train, *chain(*evals.values())], [len(rows.tasks) for rows in train_rows]
    if skipped:  # `auto` may now need fewer verifiers.
        rewards = resolve_rewards(configs, tasks, packages)
    if training:
        refuse_bad_rows(unused_rewards(rewards, tasks))
    plan = Plan(config, model, train, sizes, evals, rewards, skipped, teacher, commits)
    if config.trainer.pack_length and config.trainer.pack_length < plan.longest_trained:
        raise ConfigError(
            f"trainer.pack_length: one episode can have {plan.longest_trained:,} tokens"
        )
    if teacher and teacher.context_length < plan.longest_trained:
        raise ConfigError(
            f"teacher.model: one episode can have {plan.longest_trained:,} tokens, but the context "
            f"of {teacher.name} is {teacher.context_length:,}; lower rollout.max_tokens"
        )
    if training:
        labels = [r.config.label for r in rewards if r.applies_to(train[0].columns)]
        try_objective(config, train[0], labels)
    if not config.supervised:
        limits = plan.train_limits if training else plan.eval_limits
        runner, scorer = plan.episode_runner(), plan.scorer()
        asyncio.run(try_episodes(config, model, tasks, train, rewards, runner, scorer, limits))
    return plan


def _pinned(source: DataSource, commits: dict[str, str]) -> DataSource:
    """Return the source at the commit that `commits` has for it, adding one if it has none."""
    name = f"dataset {source.path}" + (f" at {source.revision}" if source.revision else "")
    if name not in commits and is_commit(commit := pin_revision(source).revision):
        commits[name] = str(commit)
    return source.model_copy(update={"revision": commits.get(name, source.revision)})


def _load(
    reader: TaskReader, config: Config, model: ModelSource, source: DataSource, *, is_eval: bool
) -> SourceRows:
    max_tokens = config.eval_max_tokens if is_eval else config.rollout.max_tokens
    limit, reason = _prompt_limit(config, model, 0 if config.supervised else max_tokens)
    what = "conversation" if config.supervised else "prompt"

    def within_limit(result: Task | BadRow) -> Task | BadRow:
        if isinstance(result, BadRow) or (length := task_length(result)) <= limit:
            return result
        cause = f"the {what} has {length:,} tokens, but {reason}"
        return BadRow(result.origin, cause, too_long=True)

    rows, results = (
        SourceRows(source.path, is_eval),
        reader.read(source, "test" if is_eval else "train"),
    )
    rows.add(map(within_limit, with_progress(results, source.path, expected_rows(source))))
    return rows


def _check_resources(config: Config, model: ModelSource) -> None:
    """As far as they can be without the hardware."""
    wanted, heads = config.resources, model.config.num_attention_heads
    if wanted.gpus_per_node is not None:
        place(config.resources, config.sampler, wanted.gpus_per_node)
    width, kv_heads = wanted.tensor_parallel, model.config.num_key_value_heads
    if heads % width or max(width, kv_heads) % min(width, kv_heads):
        raise ConfigError(
            f"resources.tensor_parallel: {heads} heads and {kv_heads} KV heads do not split "
            f"{width} ways"
        )
    if config.actor.urls and not config.supervised and not os.environ.get(SECRET_VARIABLE):
        raise ConfigError(f"actor.urls: set {SECRET_VARIABLE} to the secret of your servers")


async def _tool_schemas(config: Config, model: ModelSource) -> list[dict[str, Any]]:
    async with episode_runner(config, model) as runner:
        return runner.tools


def _prompt_limit(config: Config, model: ModelSource, max_tokens: int) -> tuple[int, str]:
    room, chosen = model.context_length - max_tokens, config.data.max_prompt_tokens
    context = f"the model's context of {model.context_length:,}"
    if room < 1:
        raise ConfigError(f"max_tokens: replies of {max_tokens:,} leave no room in {context}")
    if chosen and chosen < room:
        return chosen, f"data.max_prompt_tokens is {chosen:,}"
    if not max_tokens:
        return room, f"it must fit {context}"
    return room, f"replies of {max_tokens:,} leave {room:,} of {context}"
