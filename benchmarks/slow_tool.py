"""The `agent` workload's tool, for each trainer. Random weights write no calls: any turn is one."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from open_rl import Env, Feedback


@dataclass
class SlowTool(Env):
    turns: int
    max_latency: float
    result: str

    def latency(self) -> float:
        return random.uniform(0, self.max_latency)

    async def step(self, reply: str) -> Feedback:
        self.turns -= 1
        if not self.turns:
            return Feedback(done=True)
        await asyncio.sleep(self.latency())
        return Feedback(self.result)


def ids_between_turns(tokenizer: Any, result: str) -> list[int]:
    """What the chat template puts after a turn's end token, up to the next turn."""
    roles = ("user", "assistant", "user")
    chat = [{"role": role, "content": result} for role in roles]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ends = [place for place, token in enumerate(ids) if token == tokenizer.eos_token_id]
    return ids[ends[-2] + 1 :]


def trl_rollout(
    tool: SlowTool, prompts: list[Any], trainer: Any, sleep: Callable[[float], None] = time.sleep
) -> dict[str, Any]:
    """As in TRL's own tool loop, a turn is one batch, and its async tools run at once."""
    between = ids_between_turns(trainer.processing_class, tool.result)
    prompt_ids, _ = trainer._tokenize_prompts(prompts)
    ids, masks, logprobs = ([[] for _ in prompts] for _ in range(3))
    going, limit = list(range(len(prompts))), trainer.max_completion_length
    for turn in range(tool.turns):
        if turn:
            sleep(max(tool.latency() for _ in going))
            for row in going:
                ids[row] += between
                masks[row] += [0] * len(between)
                logprobs[row] += [0.0] * len(between)
        contexts = [prompt_ids[row] + ids[row] for row in going]
        replies, reply_logprobs, _ = trainer._generate_single_turn(contexts, None, 1)
        for place, row in enumerate(going):
            reply = replies[place][: limit - len(ids[row])]
            ids[row] += reply
            masks[row] += [1] * len(reply)
            logprobs[row] += reply_logprobs[place][: len(reply)] if trainer.use_vllm else []
        if not (going := [row for row in going if len(ids[row]) + len(between) < limit]):
            break
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": ids,
        "env_mask": masks,
        "logprobs": logprobs if trainer.use_vllm else None,
    }
