"""The environment that users subclass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# Text becomes a user message.
Observation = str | list[dict[str, Any]] | None


@dataclass(frozen=True)
class Feedback:
    """The answer to one turn or tool call. The rewards of an episode are summed."""

    observation: Observation = None
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True)
class Tool:
    """A function with a schema of its own, in OpenAI's form, in place of its signature's."""

    schema: dict[str, Any]
    function: Callable[..., Any]


class LimitReached(Exception):
    """What an agent loop's `sample` raises. Its argument is the limit: tokens or turns."""


class Env:
    """Each episode has its own instance, built from `env.options`. Any method may be async."""

    # Read after `reset`, so they may be bound methods. A tool may return a Feedback.
    tools: Sequence[Callable[..., Any] | Tool] = ()

    def reset(self, row: dict[str, Any]) -> Any:
        """May return an Observation, which follows the row's prompt or stands in for it."""

    def step(self, reply: str) -> Any:
        """The Feedback on a turn that calls no tool, given its text after any reasoning.

        The episode ends on `done`, or if there is no observation.
        """
        return Feedback()

    def final_reward(self) -> Any:
        """Added once the episode is over, also if a limit ended it. None voids the sum."""
        return 0.0

    def close(self) -> Any:
        pass
