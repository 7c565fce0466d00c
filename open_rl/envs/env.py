"""The classes with which users write environments and tools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# An observation is a list of chat messages, or text that becomes one user message.
Observation = str | list[dict[str, Any]] | None


@dataclass(frozen=True)
class Feedback:
    """An environment's response to one turn, or a tool's response to one call.

    :param observation: What the model sees next. From `Env.step`, this is text or a list of chat
        messages, and None ends the episode. From a tool, it is the tool's result.
    :param reward: A finite number. An episode's rewards are summed over all its turns.
    :param done: Whether the episode ends here.
    """

    observation: Observation = None
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True)
class Tool:
    """A tool with an explicit schema, for when a function's signature cannot describe it.

    :param schema: The schema that the model sees, in OpenAI's form: `{"type": "function",
        "function": {"name": ..., "description": ..., "parameters": ...}}`.
    :param function: A sync or async function. It gets the model's arguments as keyword arguments,
        which are not checked against the schema.
    """

    schema: dict[str, Any]
    function: Callable[..., Any]


class LimitReached(Exception):
    """Raised by an agent loop's `sample` when the episode has no room for another turn.

    The loop may catch this exception to return its result. The exception has one argument,
    `args[0]`, which names the limit: "tokens" or "turns".
    """


class Env:
    """The base class of environments. Every method is optional, and may be async.

    Each episode gets its own instance, built with the config's `env.options` as keyword arguments.
    `reset` is called first, then `step` or the tools after each turn, then `final_reward` and
    `close`. If a method raises, the episode gets no reward and is not trained.
    """

    # The environment's own tools, each a typed function or a Tool. They are read after `reset`, so
    # they may be bound methods. A tool may return a Feedback to give a reward or end the episode.
    tools: Sequence[Callable[..., Any] | Tool] = ()

    def reset(self, row: dict[str, Any]) -> Any:
        """Begin an episode.

        :param row: The columns of the task's row. Draw the problem from these alone, so that all
            the episodes of a group get the same problem.
        :return: An observation, which is appended to the row's prompt or is the prompt if the row
            has none. Return None to add nothing.
        """

    def step(self, reply: str) -> Any:
        """Respond to a turn that calls no tool.

        :param reply: The text of the turn, without its reasoning block.
        :return: A `Feedback`. The episode ends if it is `done` or has no observation.
        """
        return Feedback()

    def final_reward(self) -> Any:
        """Return a reward to add once the episode is over, even if a limit ended it.

        Return None to discard all the rewards that the environment gave in this episode.
        """
        return 0.0

    def close(self) -> Any:
        """Release the episode's resources. This is called last, even after an error."""
