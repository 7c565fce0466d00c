"""What every sampler does: token ids in; token ids, logprobs and policy versions out."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from open_rl.types import Turn

OUT_OF_MEMORY = (
    "ran out of GPU memory. Lower actor.kv_cache_gib or actor.max_requests, or stop other programs "
    "on its GPU"
)


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy; a `top_k` of 0 keeps every token."""

    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass
class ActorAffinity:
    """Shared by the requests of one group, to keep them where their prompt is cached."""

    actor: Any = None
    # What that actor had when the group reached it. It names the group's prefix cache.
    version: int = 0


class Health(NamedTuple):
    starting: bool = False
    wants_weights: bool = False
    # How each actor that had to be replaced was lost.
    losses: tuple[str, ...] = ()
    # Where one reply can take an hour, this grows with each token.
    progress: int = 0
    serving: bool = True


class Sampler(Protocol):
    """An update is `pause`, `load_weights` for each part, then `resume`. It takes effect between
    two tokens, and replies in flight go on with the new weights.
    """

    # The number of training steps behind the weights that a new request would get.
    version: int

    async def connect(self) -> None: ...

    async def close(self) -> None: ...

    def health(self) -> Health: ...

    async def generate(
        self, prompt_ids: np.ndarray, sampling: Sampling, seed: int, affinity: ActorAffinity
    ) -> Turn:
        """One reply, with its stop token if it has one."""

    async def pause(self) -> dict[str, int]:
        """Returns the actors that take part, each with its number of devices."""

    async def load_weights(self, info: dict[str, Any]) -> bool:
        """Returns whether they all still do."""

    async def resume(self, version: int) -> float:
        """Returns the seconds for which sampling stood still."""
