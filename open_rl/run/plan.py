"""Checks a config against its model, data, rewards and tools, without loading any weights."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import chain
from typing import Any

from open_rl.cluster.guard import SECRET_VARIABLE
from open_rl.cluster.placement import place
from open_rl.config import Config, DataSource, RewardConfig
from open_rl.config.file import ConfigLike, as_config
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
from open_rl.run.preflight.episodes import try_episodes
from open_rl.run.preflight.objective import try_objective
from open_rl.run.spec import RunSpec, make_spec, prompt_limit, task_length
from open_rl.system.event_loop import run_coroutine
from open_rl.system.terminal import with_progress
from open_rl.types import Task


@dataclass(frozen=True)
class Plan(RunSpec):
    """A run that has passed every check, with its tokenised tasks and its rewards."""

    train: list[Task]
    # This many of the training tasks come from each source.
    source_sizes: list[int]
    eval: dict[str, list[Task]]
    rewards: list[Reward]
    skipped: list[SkippedRows]
    # The commit of each Hub model and dataset, by the name that the config gives it.
    revisions: dict[str, str]

    @property
    def tasks(self) -> list[Task]:
        return [*self.train, *chain(*self.eval.values())]

    def without_tasks(self) -> RunSpec:
        return RunSpec(*(getattr(self, field.name) for field in fields(RunSpec)))

    @cached_property
    def prompts_digest(self) -> str:
        """A digest of the training prompts and their order. It leaves out the answers."""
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
        return _episode_runner(self.config, self.model)


def _episode_runner(config: Config, model: ModelSource) -> EpisodeRunner:
    limits = (config.rollout.max_seconds, config.rollout.max_tool_characters)
    settings = EnvSettings(config.env, config.tools, config.sandbox.packages, *limits)
    return EpisodeRunner(model, settings if config.interactive else None)


def make_plan(
    config: ConfigLike, *, training: bool = True, revisions: Mapping[str, str] | None = None
) -> Plan:
    """Read the data and try the rewards and the env. Raise an OpenRLError that names any fault.

    :param config: The path of a YAML file, a dict with the same keys, or a `Config`.
    :param training: With False, only the eval sets are read.
    :param revisions: The Hub commits of an earlier plan, to which a resumed run returns.
    """
    config, commits = as_config(config), dict(revisions or {})
    data, needed = config.data, "train" if training else "eval"
    if not getattr(data, needed):
        raise ConfigError(f"data.{needed}: this key is required")
    model, teacher = ModelSource.open(config.model, config.chat, commits.get(config.model)), None
    if training:
        _check_resources(config, model)
    if training and config.teacher:
        teacher = open_teacher(config.teacher, model, commits.get(config.teacher.model))
    commits |= {each.name: each.revision for each in (model, teacher) if each and each.revision}

    reader = TaskReader(
        model.chat,
        data.model_copy(update={"wrap_prompts": data.wrap_prompts or config.interactive}),
        run_coroutine(_tool_schemas(config, model)) if config.tools else [],
        config.supervised,
        prompt_is_optional=bool(config.env.name),
    )
    load = partial(_load, reader, config, model)
    train_rows = [load(_pinned(each, commits), is_eval=False) for each in data.train if training]
    eval_rows = [load(_pinned(each, commits), is_eval=True) for each in data.eval]
    if config.sampler:
        rewards, skipped = _choose_rewards(config, train_rows, eval_rows)
    else:
        rewards, skipped = [], skip_or_refuse([*train_rows, *eval_rows], data)
    train = [task for rows in train_rows for task in rows.tasks]
    evals = {source.label: rows.tasks for source, rows in zip(data.eval, eval_rows, strict=True)}
    spec = make_spec(config, model, train, evals, teacher)
    sizes = [len(rows.tasks) for rows in train_rows]
    found: dict[str, Any] = {"rewards": rewards, "skipped": skipped, "revisions": commits}
    plan = Plan(**vars(spec), train=train, source_sizes=sizes, eval=evals, **found)

    _check_lengths(plan)
    if training:
        refuse_bad_rows(unused_rewards(rewards, plan.tasks))
        labels = [r.config.label for r in rewards if r.applies_to(train[0].columns)]
        try_objective(config, train[0], labels)
    if config.sampler:
        limits = plan.train_limits if training else plan.eval_limits
        parts = (plan.episode_runner(), plan.scorer(), limits)
        run_coroutine(try_episodes(config, model, plan.tasks, train, rewards, *parts))
    return plan


def _choose_rewards(
    config: Config, train_rows: list[SourceRows], eval_rows: list[SourceRows]
) -> tuple[list[Reward], list[SkippedRows]]:
    """Return the rewards, and skip or refuse each row that is bad or that no reward can judge."""
    sources, has_env = [*train_rows, *eval_rows], bool(config.env.name)
    configs = config.reward or ([] if has_env else [RewardConfig(name=AUTO)])

    def resolve() -> list[Reward]:
        tasks = [task for rows in sources for task in rows.tasks]
        return resolve_rewards(configs, tasks, config.sandbox.packages)

    rewards = resolve()
    for rows in sources if config.objective.uses_rewards or config.curriculum else eval_rows:
        rows.reject(unjudgeable(configs, rewards, rows.tasks, has_env))
    skipped = skip_or_refuse(sources, config.data)
    return resolve() if skipped else rewards, skipped  # `auto` may now need fewer verifiers.


def _check_lengths(spec: RunSpec) -> None:
    longest, teacher = spec.longest_trained, spec.teacher
    if (spec.config.trainer.pack_length or longest) < longest:
        raise ConfigError(f"trainer.pack_length: one episode can have {longest:,} tokens")
    if teacher and teacher.context_length < longest:
        raise ConfigError(
            f"teacher.model: one episode can have {longest:,} tokens, but the context "
            f"of {teacher.name} is {teacher.context_length:,}; lower rollout.max_tokens"
        )


def _pinned(source: DataSource, commits: dict[str, str]) -> DataSource:
    """Return the source at the commit that `commits` has for it, adding one if it has none."""
    name = f"dataset {source.path}" + (f" at {source.revision}" if source.revision else "")
    if name not in commits and is_commit(commit := pin_revision(source).revision):
        commits[name] = str(commit)
    return source.model_copy(update={"revision": commits.get(name, source.revision)})


def _load(
    reader: TaskReader, config: Config, model: ModelSource, source: DataSource, *, is_eval: bool
) -> SourceRows:
    """Read the tasks of one source. A row that is too long for the model counts as bad."""
    max_tokens = config.eval_max_tokens if is_eval else config.rollout.max_tokens
    limit, reason = prompt_limit(config, model, max_tokens if config.sampler else 0)

    def within_limit(result: Task | BadRow) -> Task | BadRow:
        if isinstance(result, BadRow) or (length := task_length(result)) <= limit:
            return result
        cause = f"the {config.task_noun} has {length:,} tokens, but {reason}"
        return BadRow(result.origin, cause, too_long=True)

    rows = SourceRows(source.path, is_eval)
    results = reader.read(source, "test" if is_eval else "train")
    rows.add(map(within_limit, with_progress(results, source.path, expected_rows(source))))
    return rows


def _check_resources(config: Config, model: ModelSource) -> None:
    """Check the `resources` section, as far as that is possible without the hardware."""
    wanted, heads = config.resources, model.config.num_attention_heads
    if wanted.gpus_per_node is not None:
        place(config.resources, config.sampler, wanted.gpus_per_node)
    width, kv_heads = wanted.tensor_parallel, model.config.num_key_value_heads
    if heads % width or max(width, kv_heads) % min(width, kv_heads):
        raise ConfigError(
            f"resources.tensor_parallel: {heads} heads and {kv_heads} KV heads do not split "
            f"{width} ways"
        )
    if config.sampler and config.sampler.urls and not os.environ.get(SECRET_VARIABLE):
        raise ConfigError(f"actor.urls: set {SECRET_VARIABLE} to the secret of your servers")


async def _tool_schemas(config: Config, model: ModelSource) -> list[dict[str, Any]]:
    async with _episode_runner(config, model) as runner:
        return runner.tools
