"""Reads conversations and tool schemas in the forms that datasets have, into one form."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from open_rl.chat.dialect import REASONING_FIELDS
from open_rl.episode import Conversation, Message
from open_rl.errors import DataError

# Each assistant turn is rendered with all before it, so time grows with the square of this.
MAX_MESSAGES = 1000
MAX_NESTING = 64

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
# Ours, then OpenAI's and slime's.
_TRAIN_SWITCHES = ("train", "weight", "step_loss_mask")


def parse_messages(value: Any, column: str) -> list[Message]:
    value = _decoded(value, column, "a list of messages")
    if not isinstance(value, list):
        raise DataError(f"{column} must be text or a list of messages, not {type(value).__name__}")
    if len(value) > MAX_MESSAGES:
        raise DataError(f"{column} has {len(value):,} messages; the limit is {MAX_MESSAGES:,}")
    return [_parse_message(message, f"{column}[{i}]") for i, message in enumerate(value)]


def conversation_of(
    messages: list[Message], columns: Mapping[str, Any], tools: list[dict[str, Any]]
) -> Conversation:
    """With the row's own `tools`, if it has any, in place of the given ones."""
    if columns.get("tools") not in (None, ""):
        tools = _parse_tools(columns["tools"])
    options = _decoded(columns.get("chat_template_kwargs") or {}, "chat_template_kwargs", "JSON")
    if not isinstance(options, dict):
        raise DataError("chat_template_kwargs must be an object")
    return Conversation(messages, tools, options)


def _decoded(value: Any, where: str, expected: str) -> Any:
    """A table holds a list as JSON or, when pandas wrote it, as a Python literal."""
    if not isinstance(value, str):
        return value
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return decode(value.strip())
    raise DataError(f"{where} is text that does not parse as {expected}")


def _shallow(value: Any, where: str) -> Any:
    level = [value]
    for _ in range(MAX_NESTING):
        nests = (v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list))
        if not (level := [item for nest in nests for item in nest]):
            return value
    raise DataError(f"{where} is nested deeper than {MAX_NESTING} levels")


def _parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = _decoded(value, "tools", "a list of tool schemas")
    if not isinstance(tools, list):
        raise DataError(f"tools must be a list of schemas, not {type(tools).__name__}")
    tools = [_decoded(tool, f"tools[{i}]", "a tool schema") for i, tool in enumerate(tools)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError("tools must be a list of schemas, each an object")
    return _shallow(tools, "tools")


def _parse_message(given: Any, where: str) -> Message:
    if not isinstance(given, dict):
        raise DataError(f"{where} needs a `role` and text as its `content`")
    # A table gives every message the fields of every other, as nulls.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:  # ShareGPT
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    name = str(message.get("role")).strip().lower()
    message["role"] = _OTHER_ROLE_NAMES.get(name, name)
    if message["role"] not in _ROLES:
        raise DataError(f"{where} has the role {name!r}; use one of {', '.join(_ROLES)}")
    if name == "function_call":
        message["tool_calls"] = message.pop("content", None)
    if len(message) > 2 or "content" not in message:
        _shallow(message, where)
        if message["role"] == "assistant":
            _parse_assistant_fields(message, where)
    if not isinstance(message.get("content"), str):
        message["content"] = _parse_content(message, where)
    return message


def _parse_content(message: Message, where: str) -> str:
    content = message.get("content")
    if content is None and message.keys() & {"tool_calls", "function_calls", "reasoning_content"}:
        return ""
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        if all(isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
        if message["role"] != "tool":
            raise DataError(f"{where} has a part that is not text")
    if content is None or message["role"] != "tool":
        raise DataError(f"{where} needs a `role` and text as its `content`")
    return json.dumps(content, ensure_ascii=False, default=str)


def _parse_assistant_fields(message: Message, where: str) -> None:
    if reasoning := next(filter(None, [message.pop(key, "") for key in REASONING_FIELDS]), None):
        if not isinstance(reasoning, str):
            raise DataError(f"{where} needs text as its reasoning")
        message["reasoning_content"] = reasoning
    switches = [message.pop(key) for key in _TRAIN_SWITCHES if key in message]
    if any(switch not in (0, 1) for switch in switches):
        raise DataError(f"{where}: `train` and `weight` must be true or false, or 1 or 0")
    if not all(switches):
        message["train"] = False
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = _decoded(calls, f"{where}.tool_calls", "JSON")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_parse_call(call, f"{where}.tool_calls") for call in calls]


def _parse_call(call: Any, where: str) -> dict[str, Any]:
    call = call if isinstance(call, dict) and "function" in call else {"function": call}
    function = call["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise DataError(f"{where}: a call needs a `name` and `arguments`")
    arguments = function.get("arguments") or function.get("parameters") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(_shallow(parsed, where), dict):
        raise DataError(f"{where}: the arguments of {function['name']} are not a JSON object")
    return call | {"function": {"name": function["name"], "arguments": arguments}}
