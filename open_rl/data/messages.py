"""Converts conversations and tool schemas from the many forms of datasets into one form."""

import json
import re
from collections.abc import Mapping
from typing import Any

from open_rl.chat.codec import require_shallow
from open_rl.chat.template_format import REASONING_FIELDS
from open_rl.data.cells import decoded, is_blank
from open_rl.errors import DataError
from open_rl.types import Conversation, Message

# Each assistant turn is rendered with all the messages before it, so the time to tokenise a
# conversation grows with the square of its length.
MAX_MESSAGES = 1000

_ROLES = ("system", "developer", "user", "assistant", "tool", "environment")
_OTHER_ROLE_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
# These fields switch training on a message on or off: ours, OpenAI's and slime's.
_TRAIN_SWITCHES = ("train", "weight", "step_loss_mask")
_IN_PLACE_OF_CONTENT = {"tool_calls", "function_call", "function_calls", *REASONING_FIELDS}
# OpenAI, Llama, LangChain and Anthropic keep a call's arguments under these keys, in this order.
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_TRANSCRIPT_ROLE = re.compile(r"^(system|user|assistant): ", re.MULTILINE)
_NEXT_ROLE = {"system": "user", "user": "assistant", "assistant": "user"}


def parse_messages(value: Any, column: str) -> list[Message]:
    """Return the messages in `value`, each with a standard role and a string as its content.

    `value` is a list, or text that spells a list. The messages keep their other fields, and
    `column` names the value in errors.
    """
    if isinstance(value := decoded(value), str):
        raise DataError(f"{column} is text that does not parse as a list of messages")
    if not isinstance(value, list):
        raise DataError(f"{column} must be text or a list of messages, not {type(value).__name__}")
    if len(value) > MAX_MESSAGES:
        raise DataError(f"{column} has {len(value):,} messages; the limit is {MAX_MESSAGES:,}")
    return [_parse_message(message, f"{column}[{i}]") for i, message in enumerate(value)]


def parse_transcript(text: str) -> list[Message] | None:
    """Return the messages of a conversation that open-instruct has flattened to text, or None.

    Its Dolci datasets write each message as "role: content", and join the messages with newlines. A
    role that appears out of turn is part of a message's content. A text that ends in "assistant:"
    was written to be continued as it is, so it gives None.
    """
    text = text.lstrip()
    if not text.startswith(("system: ", "user: ")) or text.rstrip().endswith("\nassistant:"):
        return None
    starts: list[re.Match[str]] = []
    for start in _TRANSCRIPT_ROLE.finditer(text):
        if len(starts) <= MAX_MESSAGES and (not starts or start[1] == _NEXT_ROLE[starts[-1][1]]):
            starts.append(start)
    ends = [*(start.start() - 1 for start in starts[1:]), len(text)]
    messages = [
        {"role": start[1], "content": text[start.end() : end]}
        for start, end in zip(starts, ends, strict=True)
    ]
    return messages if any(message["role"] == "user" for message in messages) else None


def conversation_of(
    messages: list[Message], columns: Mapping[str, Any], tools: list[dict[str, Any]]
) -> Conversation:
    """Return the conversation of `messages`, with the row's template options and tools.

    `tools` is the default, which the row's own `tools` column replaces, even with an empty list.
    """
    own, options = columns.get("tools"), columns.get("chat_template_kwargs")
    if own == [] or not is_blank(own):
        tools = _parse_tools(own)
    if not isinstance(options := {} if is_blank(options) else decoded(options), dict):
        raise DataError("chat_template_kwargs must be an object")
    return Conversation(with_standard_fields(messages), tools, options)


def with_standard_fields(messages: list[Message]) -> list[Message]:
    """Return the messages with their optional fields under standard names.

    Reasoning goes in `reasoning_content`, and calls go in `tool_calls` in OpenAI's form. An
    assistant message that must not be trained gets `train: False`.
    """
    return [
        message if len(message) == 2 else _standardise(dict(message), f"message {number}")
        for number, message in enumerate(messages, 1)
    ]


def tool_name(schema: dict[str, Any]) -> str:
    """Return the name in a tool's schema, or the schema's type if it has no name."""
    return str((schema.get("function") or schema).get("name") or schema.get("type"))


def _parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = list(map(decoded, value)) if isinstance(value := decoded(value), list) else [None]
    if not all(isinstance(t, dict) and isinstance(t.get("function") or t, dict) for t in tools):
        raise DataError("tools must be a list of schemas, each an object")
    return require_shallow(tools, "tools")


def _parse_message(given: Any, where: str) -> Message:
    if not isinstance(given, dict):
        raise DataError(f"{where} needs a `role` and text as its `content`")
    # A table gives every message the fields of every other, as nulls.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:  # This is ShareGPT's form.
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    name = str(message.get("role")).strip().lower()
    message["role"] = _OTHER_ROLE_NAMES.get(name, name)
    if message["role"] not in _ROLES:
        raise DataError(f"{where} has the role {name!r}; use one of {', '.join(_ROLES)}")
    if name == "function_call":
        message["tool_calls"] = message.pop("content", None)
    if len(message) > 2 or not isinstance(message.get("content"), str):
        message["content"] = _parse_content(require_shallow(message, where), where)
    return message


def _parse_content(message: Message, where: str) -> str:
    """Return a message's content as a string. A tool's structured result becomes JSON."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.keys() & _IN_PLACE_OF_CONTENT):
        return content or ""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(p, dict) and p.get("type") == "text" for p in parts):
        return "".join(str(part.get("text") or "") for part in parts)
    if content is None or message["role"] != "tool":
        raise DataError(f"{where} needs a `role` and text as its `content`")
    return json.dumps(content, ensure_ascii=False, default=str)


def _standardise(message: Message, where: str) -> Message:
    calls = decoded(message.pop("tool_calls", None) or message.pop("function_call", None))
    if message["role"] != "assistant":
        if calls:
            raise DataError(f"{where} has tool calls, but is not the assistant's")
        return message
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_parse_call(call, where) for call in calls]
    if reasoning := next(filter(None, [message.pop(key, "") for key in REASONING_FIELDS]), None):
        if not isinstance(reasoning, str):
            raise DataError(f"{where} needs text as its reasoning")
        message["reasoning_content"] = reasoning
    switches = [message.pop(key) for key in _TRAIN_SWITCHES if key in message]
    if any(switch not in (0, 1) for switch in switches):
        raise DataError(f"{where}: `train` and `weight` must be true or false, or 1 or 0")
    return message if all(switches) else message | {"train": False}


def _parse_call(call: Any, where: str) -> dict[str, Any]:
    call = call if isinstance(call, dict) and "function" in call else {"function": call}
    function = call["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise DataError(f"{where}: a tool call needs a `name` and `arguments`")
    arguments: Any = next(filter(None, map(function.get, _ARGUMENT_FIELDS)), {})
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(require_shallow(parsed, where), dict):
        raise DataError(f"{where}: the arguments of {function['name']} are not a JSON object")
    return call | {"function": {"name": function["name"], "arguments": arguments}}
