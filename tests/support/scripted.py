"""Runs episodes with real templates, tools and envs, and replies written by the test."""

import asyncio
import json
import textwrap

import numpy as np

import tiny
from open_rl import make_plan
from open_rl.rollout.cache_budget import CacheBudget
from open_rl.rollout.group_runner import GroupRunner
from open_rl.samplers.base import Sampling
from open_rl.types import TokenSequence, Turn


def describe_model(folder, tokenizer):
    """All of a model but its weights."""
    tokenizer.save_pretrained(folder)
    settings = '{"model_type": "qwen3", "vocab_size": 152000, "max_position_embeddings": 8192}'
    (folder / "config.json").write_text(settings)
    return folder


def plan_for(folder, model, source="", rows=({"question": "q", "answer": 4},), **sections):
    """MINE in a setting stands for the file that holds `source`."""
    (folder / "mine.py").write_text(textwrap.dedent(source))
    sections = json.loads(json.dumps(sections).replace("MINE", str(folder / "mine.py")))
    data = {"train": tiny.write_jsonl(folder / "rows.jsonl", rows), **sections.pop("data", {})}
    return make_plan(tiny.config(model, data=data, **{"reward": "math", **sections}))


class Script:
    """Says each of its replies in turn. A reply is text, or ids; the stop token is added."""

    version = 0

    def __init__(self, plan, replies):
        self._tokenizer, self._replies, self.turns = plan.model.tokenizer, iter(replies), []

    async def generate(self, context, sampling, seed, affinity):
        reply = next(self._replies)
        ids = (
            self._tokenizer.encode(reply, add_special_tokens=False)
            if isinstance(reply, str)
            else reply
        )
        ids = [*ids, self._tokenizer.eos_token_id][: sampling.max_tokens]
        turn = Turn.of(ids, -np.arange(1, len(ids) + 1) - 100 * len(self.turns))
        self.turns.append(TokenSequence(context, turn.reply_ids, turn.signals))
        return turn


def run(plan, *scripts, requests=99):
    """An episode for each script, on the task at its place. Also returns each one's turns."""
    samplers = [Script(plan, replies) for replies in scripts]
    budget, sampling = CacheBudget(10**6, requests), Sampling(1, plan.model.stop_ids)

    async def one(index, sampler, *parts):
        group_runner = GroupRunner(sampler, budget, *parts, sampling, plan.train_limits, 1)
        (episode,) = (
            await (await group_runner.start(plan.train[index % len(plan.train)], [0]))
        ).episodes
        return episode, sampler.turns

    async def together():
        async with plan.episode_runner() as episode_runner, plan.scorer() as scorer:
            return await asyncio.gather(
                *(one(*pair, episode_runner, scorer) for pair in enumerate(samplers))
            )

    return asyncio.run(together())


def episodes(plan, *scripts, **options):
    """Return only the episodes of `run`."""
    return [episode for episode, _ in run(plan, *scripts, **options)]
