"""The interface of every sampler: token ids in; token ids, logprobs and policy versions out."""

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
    """How to sample one reply. A temperature of 0 is greedy, and a `top_k` of 0 keeps all ids."""

    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass
class ActorAffinity:
    """The requests of a group share one of these, to stay on the actor that cached their prompt."""

    actor: Any = None
    # The actor's version of the weights when the group reached it. It keys the prefix cache.
    version: int = 0


class Health(NamedTuple):
    """A sampler's state, which the run polls to tell a slow sampler from a failed one."""

    # Some actor is not up yet.
    starting: bool = False
    # Some actor is up, but has not received this run's weights.
    wants_weights: bool = False
    # The cause of each failure for which an actor was replaced.
    losses: tuple[str, ...] = ()
    # The embedded sampler's count of decoding steps, which shows that a slow reply is advancing.
    progress: int = 0
    # At least one actor can take requests.
    serving: bool = True


class Sampler(Protocol):
    """Samples replies, and takes new weights between two tokens of the replies in flight.

    A weight update is `pause`, then `load_weights` one or more times, then `resume`.
    """

    # The version of the weights that a new request would get, which is the step that made them.
    version: int

    async def connect(self) -> None: ...

    async def close(self) -> None: ...

    def health(self) -> Health:
        """Return the sampler's state, or raise the error that has stopped it."""

    async def generate(
        self, prompt_ids: np.ndarray, sampling: Sampling, seed: int, affinity: ActorAffinity
    ) -> Turn:
        """Sample one reply to `prompt_ids`, of shape [tokens]. A reply keeps its stop token."""

    async def pause(self) -> dict[str, int]:
        """Pause for an update. Return the device count of each actor that will get it, by id."""

    async def load_weights(self, info: dict[str, Any]) -> bool:
        """Load the weights that `info` describes. Return False if an actor was lost meanwhile."""

    async def resume(self, version: int) -> float:
        """Go on with the new weights as `version`. Return the seconds that sampling paused."""
