"""The loads that both trainers are timed on."""

import random
from dataclasses import dataclass, replace

import numpy as np
from transformers import AutoTokenizer

from open_rl import Episode

# Small enough that reply lengths do not drift, and the optimizer still does all its work.
LEARNING_RATE = 1e-12
_MINIATURE_SCALE = 16


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    samples_per_prompt: int
    prompt_tokens: int
    # The limit on all that follows the prompt, tool results included.
    max_tokens: int
    # Of one turn of the stand-in, before the limit.
    mean_reply: float
    turns: int = 1
    # Between two turns come a wait of up to `max_latency` seconds, and a result of this length.
    tool_tokens: int = 0
    max_latency: float = 0.0

    @property
    def samples(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt

    def miniature(self) -> "Workload":
        """The same batch, with every length and wait shrunk by one factor."""
        return replace(
            self,
            prompt_tokens=-(-self.prompt_tokens // _MINIATURE_SCALE),
            max_tokens=-(-self.max_tokens // _MINIATURE_SCALE),
            mean_reply=max(2, self.mean_reply / _MINIATURE_SCALE),
            tool_tokens=-(-self.tool_tokens // _MINIATURE_SCALE),
            max_latency=self.max_latency / _MINIATURE_SCALE,
        )

    def tool_mask(self, rng: np.random.Generator) -> np.ndarray:
        """A random episode of the stand-in: for each token after the prompt, was it sampled?"""
        runs = np.full(2 * self.turns - 1, self.tool_tokens)
        runs[::2] = rng.geometric(1 / self.mean_reply, self.turns)
        mask = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
        return np.trim_zeros(mask[: self.max_tokens], "b")

    def episodes(self, rng: np.random.Generator, vocabulary: int) -> list[Episode]:
        """A step of random tokens."""
        prompts = rng.integers(vocabulary, size=(self.prompts_per_step, self.prompt_tokens))
        episodes = []
        for prompt in prompts.repeat(self.samples_per_prompt, axis=0):
            mask = self.tool_mask(rng)
            reply = rng.integers(vocabulary, size=len(mask))
            logprobs = np.full(len(mask), -np.log(vocabulary))
            episodes.append(Episode(prompt, reply, logprobs, mask if self.turns > 1 else None))
        return episodes


def random_texts(model: str, tokens: int, count: int) -> list[str]:
    """Random words of one token each, so that no two texts share a prefix."""
    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    known = range(len(tokenizer))[100:5000]
    candidates = (tokenizer.decode([token]).strip() for token in known)
    words = [w for w in candidates if w.isalnum() and len(tokenizer.tokenize(f" {w}")) == 1]
    return ["".join(f" {w}" for w in rng.choices(words, k=tokens)) for _ in range(count)]


WORKLOADS = {
    "reasoning": Workload(8, 16, 200, 4096, mean_reply=1000),
    "long-prompt": Workload(8, 16, 4096, 1024, mean_reply=256),
    "agent": Workload(8, 16, 200, 4096, mean_reply=100, turns=8, tool_tokens=300, max_latency=2.0),
    "cpu": Workload(4, 8, 93, 32, mean_reply=32),
}
