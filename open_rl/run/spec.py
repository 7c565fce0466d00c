"""Describes a run without its tasks. This is all that sizing and the ranks other than 0 need."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from open_rl.config import Config
from open_rl.errors import ConfigError
from open_rl.model.source import ModelSource
from open_rl.rollout.turns import EpisodeLimits
from open_rl.types import Task

# This much room is kept for what an env adds to a prompt, unless data.max_prompt_tokens is set.
_OPENING_TOKENS = 2048


@dataclass(frozen=True)
class RunSpec:
    """A config, its models, and the sizes of its data."""

    config: Config
    model: ModelSource
    teacher: ModelSource | None
    train_tasks: int
    eval_names: list[str]
    train_limits: EpisodeLimits
    eval_limits: EpisodeLimits
    # These are the most tokens in one training sequence, and in one evaluation sequence.
    longest_trained: int
    longest_evaluated: int
    # A step has at most this many tokens, counting each prompt once, from this many tasks.
    step_tokens: int
    step_tasks: int
    # This is the mean length of a prompt that the samples of a group share.
    shared_prompt_tokens: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.train_tasks / self.step_tasks)


def make_spec(
    config: Config,
    model: ModelSource,
    train: Sequence[Task],
    evals: Mapping[str, Sequence[Task]] = {},
    teacher: ModelSource | None = None,
) -> RunSpec:
    rollout, evaluated = config.rollout, list(chain(*evals.values()))
    limits = _limits(config, model, train, rollout.max_tokens)
    eval_limits = _limits(config, model, evaluated, config.eval_max_tokens)
    if config.supervised:
        tasks = config.sft.conversations_per_step
        trained = task_tokens = max(map(task_length, [*train, *evaluated]))
        sampled = prompt = 0
    else:
        tasks = rollout.prompts_per_step
        trained = limits.prompt_tokens + limits.tokens if train else 0
        task_tokens = trained + (rollout.samples_per_prompt - 1) * rollout.max_tokens
        sampled = eval_limits.prompt_tokens + eval_limits.tokens if evals else 0
        prompt = round(fmean([len(task.prompt_ids) for task in train] or [0]))
    sizes = (trained, sampled, tasks * task_tokens, tasks, prompt)
    return RunSpec(config, model, teacher, len(train), list(evals), limits, eval_limits, *sizes)


def task_length(task: Task) -> int:
    """Return the length of the task's prompt, or of its demonstration's longest sequence."""
    if task.demonstration is None:
        return len(task.prompt_ids)
    return max(len(s.prompt_ids) + len(s.reply_ids) for s in task.demonstration.sequences)


def prompt_limit(config: Config, model: ModelSource, max_tokens: int) -> tuple[int, str]:
    """Return the most tokens that a prompt may have before replies of `max_tokens`, and why."""
    room, chosen = model.context_length - max_tokens, config.data.max_prompt_tokens
    context = f"the model's context of {model.context_length:,}"
    if room < 1:
        raise ConfigError(f"max_tokens: replies of {max_tokens:,} leave no room in {context}")
    if chosen and chosen < room:
        return chosen, f"data.max_prompt_tokens is {chosen:,}"
    if not max_tokens:
        return room, f"it must fit {context}"
    return room, f"replies of {max_tokens:,} leave {room:,} of {context}"


def _limits(
    config: Config, model: ModelSource, tasks: Sequence[Task], max_tokens: int
) -> EpisodeLimits:
    rollout, prompt = config.rollout, max(map(task_length, tasks), default=0)
    if config.env.name and tasks:
        room, _ = prompt_limit(config, model, max_tokens)
        prompt = min(room, config.data.max_prompt_tokens or prompt + _OPENING_TOKENS)
    return EpisodeLimits(max_tokens, prompt, rollout.max_turns, rollout.max_turn_tokens)
