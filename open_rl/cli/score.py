"""`open-rl score` runs rewards on rows that already have a `completion`."""

import asyncio
import json
import os
import sys
import time
from argparse import Namespace
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from open_rl.chat.reasoning import CLOSE, OPEN, unclosed_reasoning
from open_rl.cli.data_file import data_source
from open_rl.config import DataConfig, DataSource, RewardConfig
from open_rl.config.file import parse_yaml, validate
from open_rl.data import rows
from open_rl.data.cells import decoded
from open_rl.data.sources import read_rows
from open_rl.errors import DataError, RewardError, refuse_bad_rows
from open_rl.rewards.routing import resolve_rewards, unjudgeable, unused_rewards
from open_rl.rewards.scorer import Scorer
from open_rl.rewards.verifiers.code.imports import MAX_SHOWN, MISSING_IMPORTS
from open_rl.system.terminal import printable
from open_rl.types import Episode, Prompt, Score, Task, Turn

# About this many rows are being scored at any time.
_IN_FLIGHT = 256


def run(args: Namespace) -> None:
    given = [parse_yaml(r, "--reward") if r.startswith("{") else r for r in args.reward or ["auto"]]
    rewards = [validate(RewardConfig, reward, "--reward") for reward in given]
    score_file(data_source(args), rewards, as_json=args.json)


def score_file(source: DataSource, configs: Sequence[RewardConfig], *, as_json: bool) -> None:
    """Check every row, and then print the reward of each row in the file's order."""
    pairs, problems = [], []
    for origin, row in read_rows(source, "train"):
        try:
            pairs.append(_parse(origin, rows.parse_columns(row)))
        except DataError as error:
            problems.append(f"{origin}: {error}")
    tasks = [task for task, _ in pairs]
    # Built-in rewards may use every core, since nothing is training. A user's function keeps its
    # default number of workers, because it may hold state or load a model.
    everywhere = {"workers": min(16, os.cpu_count() or 1)}
    configs = [
        c if c.workers or ":" in c.name else c.model_copy(update=everywhere) for c in configs
    ]
    rewards = resolve_rewards(configs, tasks)
    if not (pairs or problems):
        raise DataError(f"{source.path}: has no rows")
    unjudged = unjudgeable(configs, rewards, tasks, env=False)
    refuse_bad_rows(problems + [f"{task.origin}: {cause}" for task, cause in unjudged])
    refuse_bad_rows(unused_rewards(rewards, tasks))
    columns = dict.fromkeys(name for task in tasks for name in task.columns)
    asyncio.run(_report(Scorer(rewards, list(columns), steps=0), pairs, as_json))


async def _scores(
    scorer: Scorer, pairs: list[tuple[Task, Episode]]
) -> AsyncIterator[tuple[Task, Score]]:
    """Score many rows concurrently, and yield their scores in the order of the rows."""
    waiting: deque[tuple[Task, asyncio.Task[list[Score]]]] = deque()
    for count, (task, episode) in enumerate(pairs, 1):
        waiting.append((task, asyncio.create_task(scorer.score(task, [episode]))))
        while len(waiting) > (_IN_FLIGHT if count < len(pairs) else 0):
            task, job = waiting.popleft()
            yield task, (await job)[0]


async def _report(scorer: Scorer, pairs: list[tuple[Task, Episode]], as_json: bool) -> None:
    """Print each row's reward and a summary. With `as_json`, all other text goes to stderr."""
    start, rewards, counts = time.perf_counter(), [], Counter[str]()
    notes = sys.stderr if as_json else sys.stdout
    modules = Counter[str]()
    async with scorer:
        async for task, score in _scores(scorer, pairs):
            rewards += [] if score.reward is None else [score.reward]
            outcomes = {
                "wrong": score.wrong,
                "timed out": score.timed_out,
                "failed": score.error is not None,
                "abstained": score.reward is None,
            }
            counts.update({name: int(happened) for name, happened in outcomes.items()})
            missing = str(score.extra.get(MISSING_IMPORTS) or "").split()
            modules.update(missing)
            if as_json:
                print(json.dumps({"reward": score.reward}))
            if score.error or not as_json:
                said = ", ".join(filter(outcomes.get, outcomes))
                value = "" if score.reward is None else f"{score.reward:g}"
                line = " ".join(filter(None, [value, said and f"({said})", score.error]))
                line += f" cannot import {', '.join(missing)}" if missing else ""
                print(printable(f"{task.origin}: {line}"), file=notes)
    mean = f"{fmean(rewards):.4g}" if rewards else "none"
    tally = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    speed = len(pairs) / (time.perf_counter() - start)
    print(f"{len(pairs):,} rows, mean reward {mean}: {tally} ({speed:,.0f} rows/s)", file=notes)
    if modules:
        names = ", ".join(f"{name} ({count:,})" for name, count in modules.most_common(MAX_SHOWN))
        fix = "To add a package, list it in the code reward's option `packages`"
        note = f"Replies tried to import what the sandbox lacks: {names}. {fix}"
        print(printable(note), file=notes)
    if counts["failed"] == len(pairs):
        raise RewardError("the rewards failed on every row")


def _parse(origin: str, columns: dict[str, Any]) -> tuple[Task, Episode]:
    """Turn a row into the task and the finished episode that a reward expects."""
    if columns.get("completion") is None:
        raise DataError(f"it has no `completion` (the columns are {', '.join(columns)})")
    completion = rows.parse_reply(columns["completion"], "completion")
    prompt: Prompt = rows.parse_prompt(columns, DataConfig()) if rows.has_prompt(columns) else ""
    ids = decoded(columns.get("completion_ids")) or []
    if not (isinstance(ids, list) and all(isinstance(i, int) and 0 <= i < 2**31 for i in ids)):
        raise DataError("completion_ids must be a list of token ids")
    episode, turn = Episode([0]), Turn.of(ids, np.zeros(len(ids)))
    episode.add_turn(episode.prompt_ids, turn)
    truncated = str(columns.get("truncated") or False).strip().lower()
    if truncated not in ("true", "false", "1", "0"):
        raise DataError(f"`truncated` must be true or false, not {truncated[:40]!r}")
    # A saved rollout that reached its limit on turns or time still finished its last turn.
    turn.truncated = truncated in ("true", "1") and columns.get("limit") not in ("turns", "time")
    if isinstance(completion, str):
        episode.text.completion = completion
    elif turns := [message for message in completion if message["role"] == "assistant"]:
        reasoning, answer = turns[-1].get("reasoning_content"), turns[-1]["content"]
        episode.text.completion = OPEN + reasoning + CLOSE + answer if reasoning else answer
        episode.text.messages = completion
        prompt = prompt or []
    opened = isinstance(prompt, str) and bool(unclosed_reasoning(prompt))
    return Task(origin, prompt, columns, opens_reasoning=opened), episode
