"""What every sampler does: token ids in; token ids, logprobs and policy versions out."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from open_rl.episode import Episode


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy; a `top_k` of 0 keeps every token."""

    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


class Sampler(Protocol):
    # The number of training steps behind the weights that a new request would get.
    version: int

    async def generate(self, prompt_ids: np.ndarray, sampling: Sampling, seed: int) -> Episode:
        """One reply, with its stop token if it has one."""

    async def update_weights(self, transfer: dict[str, Any], version: int) -> None:
        """Swaps in new weights between two tokens. Replies in flight go on with them."""
