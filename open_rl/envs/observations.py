"""Turns what tools and environments return into chat messages of a bounded size."""

from typing import Any

from pydantic_core import to_jsonable_python

from open_rl.data.messages import parse_messages, with_standard_fields
from open_rl.envs.env import Observation
from open_rl.errors import EnvError
from open_rl.system.excerpt import excerpt
from open_rl.types import Message


def as_json(value: Any) -> Any:
    """Convert a value to plain data, which the rollout process can load without the user's code."""
    return to_jsonable_python(
        value,
        inf_nan_mode="null",
        fallback=lambda v: v.tolist() if hasattr(v, "tolist") else str(v),
    )


def as_messages(observation: Observation) -> list[Message]:
    """Return an observation as validated chat messages. Text becomes one user message."""
    if observation is None:
        return []
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    return with_standard_fields(parse_messages(as_json(observation), "the observation"))


def characters(value: Any) -> int:
    """Count the characters in a message, a schema, or anything else made of lists and dicts."""
    if isinstance(value, dict):
        return characters([*value, *value.values()])
    return sum(map(characters, value)) if isinstance(value, list) else len(str(value))


def cut_text(text: str, limit: int) -> str:
    """Cut the middle out of a long text, and replace lone surrogates, which tokenizers refuse."""
    return excerpt(text, limit).encode(errors="replace").decode()


def cut_messages(messages: list[Message], limit: int) -> list[Message]:
    """Cut the messages' contents to `limit` characters in all, shortening the longest first."""
    fields = [v for m in messages for key, v in m.items() if key not in ("role", "content")]
    # Cutting would corrupt fields such as tool calls and their ids, so too much there is an error.
    if (size := characters(fields)) > limit:
        raise EnvError(
            f"the observation has {size:,} characters in fields other than `content`, and the "
            f"limit is {limit:,} (rollout.max_tool_characters)"
        )
    # Each message gets an equal share, and a short one leaves the rest of its share to the others.
    lengths, share = sorted(len(message["content"]) for message in messages), limit
    for place, length in enumerate(lengths):
        share = limit // (len(lengths) - place)
        if length > share:
            break
        limit -= length
    return [message | {"content": cut_text(message["content"], share)} for message in messages]
