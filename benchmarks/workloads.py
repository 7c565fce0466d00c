"""The loads that both trainers are timed on."""

import random
from dataclasses import dataclass

from transformers import AutoTokenizer

# Small enough that reply lengths do not drift, and the optimizer still does all its work.
LEARNING_RATE = 1e-12


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    samples_per_prompt: int
    prompt_tokens: int
    max_tokens: int

    def prompts(self, model: str, count: int) -> list[str]:
        """Random words of one token each, so that no two prompts share a prefix."""
        tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
        candidates = (tokenizer.decode([token]).strip() for token in range(1000, 5000))
        words = [w for w in candidates if w.isalnum() and len(tokenizer.tokenize(f" {w}")) == 1]
        return [
            "".join(f" {w}" for w in rng.choices(words, k=self.prompt_tokens)) for _ in range(count)
        ]


WORKLOADS = {
    "cpu": Workload(4, 8, 93, 32),
    "reasoning": Workload(8, 16, 200, 4096),
    "long-prompt": Workload(8, 16, 4096, 1024),
}
