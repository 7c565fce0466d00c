"""Checks a config against its model, data and rewards, without loading any weights."""

import asyncio
import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from open_rl.config import Config, DataSource
from open_rl.data.rows import ANSWER_COLUMNS, reference_answers
from open_rl.data.tasks import load_tasks
from open_rl.episode import Episode, Task
from open_rl.errors import ConfigError, DataError, RewardError, listing
from open_rl.model.source import ModelSource
from open_rl.rewards.builtin import BUILTIN_REWARDS
from open_rl.rewards.scorer import Scorer

# open-instruct's verifiers whose `ground_truth` is tests or constraints, and not an answer.
_OTHER_VERIFIERS = re.compile(r"(^|')(ifeval(_old)?|code(_stdio)?|general-\w+)($|')", re.IGNORECASE)


@dataclass(frozen=True)
class Plan:
    """A config that is fit to run, with its model's description and its tokenised tasks."""

    config: Config
    model: ModelSource
    train: list[Task]
    eval: dict[str, list[Task]]
    skipped_prompts: int

    @property
    def tasks(self) -> list[Task]:
        return [*self.train, *chain(*self.eval.values())]

    @property
    def longest_trained(self) -> int:
        """The most tokens that a prompt and its reply can have in training."""
        reply = self.config.rollout.max_tokens
        return max((len(task.prompt_ids) + reply for task in self.train), default=0)

    @property
    def longest_evaluated(self) -> int:
        reply = self.config.eval_max_tokens
        return max((len(t.prompt_ids) + reply for t in chain(*self.eval.values())), default=0)

    @cached_property
    def prompts_digest(self) -> str:
        """Identifies the training prompts and their order. Answers may be corrected under it."""
        digest = hashlib.sha256()
        for task in self.train:
            digest.update(json.dumps(task.prompt, sort_keys=True, default=str).encode())
        return digest.hexdigest()

    def scorer(self) -> Scorer:
        columns = dict.fromkeys(name for task in self.tasks for name in task.columns)
        return Scorer(self.config.reward, list(columns), self.config.steps)


def make_plan(config: Config, *, training: bool = True) -> Plan:
    """Raises an OpenRLError that names what is wrong. Without `training`, reads only eval data."""
    data, needed = config.data, "train" if training else "eval"
    if not getattr(data, needed):
        raise ConfigError(f"data.{needed}: this key is required")
    model = ModelSource.open(config.model)
    problems: list[str] = []
    skipped = 0

    def load(source: DataSource, split: str, max_tokens: int) -> list[Task]:
        nonlocal skipped
        limit, reason = _prompt_limit(config, model, max_tokens)
        tasks, bad_rows = load_tasks(source, split, data, model.tokenizer)
        problems.extend(bad_rows + _unjudgeable(config, tasks))
        long = [task for task in tasks if len(task.prompt_ids) > limit]
        # An evaluation that left prompts out would not be the evaluation it is named for.
        if split == "train" and data.skip_long_prompts and len(long) < len(tasks):
            skipped += len(long)
        else:
            fix = "; data.skip_long_prompts=true leaves such rows out" if split == "train" else ""
            problems.extend(
                f"{task.origin}: the prompt has {len(task.prompt_ids):,} tokens, but {reason}{fix}"
                for task in long
            )
        return [task for task in tasks if len(task.prompt_ids) <= limit]

    sources = data.train if training else []
    train = [task for s in sources for task in load(s, "train", config.rollout.max_tokens)]
    evals = {source.label: load(source, "test", config.eval_max_tokens) for source in data.eval}
    if problems:
        raise DataError(f"bad rows in the data:{listing(problems)}")
    plan = Plan(config, model, train, evals, skipped)
    if config.trainer.pack_length and config.trainer.pack_length < plan.longest_trained:
        raise ConfigError(
            f"trainer.pack_length: one episode can have {plan.longest_trained:,} tokens"
        )
    asyncio.run(_try_rewards(plan))
    return plan


def _prompt_limit(config: Config, model: ModelSource, max_tokens: int) -> tuple[int, str]:
    room, chosen = model.context_length - max_tokens, config.data.max_prompt_tokens
    context = f"the model's context of {model.context_length:,}"
    if room < 1:
        raise ConfigError(f"max_tokens: replies of {max_tokens:,} leave no room in {context}")
    if chosen and chosen < room:
        return chosen, f"data.max_prompt_tokens is {chosen:,}"
    return room, f"replies of {max_tokens:,} leave {room:,} of {context}"


def _unjudgeable(config: Config, tasks: list[Task]) -> list[str]:
    """Rows that a built-in reward would get wrong, or that no reward could judge."""
    builtin = [reward.name in BUILTIN_REWARDS for reward in config.reward]
    if not any(builtin):
        return []
    problems = [
        f"{task.origin}: its dataset, {name}, needs a verifier that is not built in; "
        "remove such rows, or score all rows with a function of your own"
        for task in tasks
        if _OTHER_VERIFIERS.search(name := str(task.columns.get("dataset")))
    ]
    # A built-in abstains on a row with no answer, which is fine if a function judges that row.
    missing = [task for task in tasks if not reference_answers(task.columns)]
    if all(builtin) or len(missing) == len(tasks):
        cause = f"none of {', '.join(ANSWER_COLUMNS)} has text or a number"
        problems += [f"{task.origin}: no answer to check against: {cause}" for task in missing]
    return problems


async def _try_rewards(plan: Plan) -> None:
    """Loads each reward and calls it once, so that a broken one fails now and not in a run."""
    task = plan.tasks[0]
    (text, *_) = [*reference_answers(task.columns), "42"]
    ids = plan.model.tokenizer(text, add_special_tokens=False)["input_ids"]
    episode = Episode(task.prompt_ids, ids, np.zeros(len(ids)), completion=text)
    async with plan.scorer() as scorer:
        (score, _) = await scorer.score(task, [episode, episode])
    if score.error or score.timed_out:
        cause = score.error or "it passed its `timeout`"
        raise RewardError(
            f"reward: scoring the reply {text!r:.60} to {task.origin} failed: {cause}"
        )
