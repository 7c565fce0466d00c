"""Finds the prompt and the reference answer in the row forms that people have."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from open_rl.config import DataConfig
from open_rl.episode import Prompt
from open_rl.errors import DataError

# In order of preference.
PROMPT_COLUMNS = ("messages", "prompt", "question", "problem")
ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def parse_row(row: Any, config: DataConfig) -> tuple[Prompt, dict[str, Any]]:
    """The prompt of a row, and the columns that reward functions receive."""
    if isinstance(row, DataError):
        raise row
    if not isinstance(row, dict):
        raise DataError(f"expected an object with named columns, not {type(row).__name__}")
    columns = dict(row)
    for name, value in row.items():
        if (known := name.strip().lower()) in PROMPT_COLUMNS + ANSWER_COLUMNS:
            columns.setdefault(known, value)
    column = next((name for name in PROMPT_COLUMNS if not _is_blank(columns.get(name))), None)
    if column is None:
        raise DataError(
            f"no prompt: none of {', '.join(PROMPT_COLUMNS)} has a value "
            f"(the columns are {', '.join(row)})"
        )
    prompt = _parse_prompt(columns[column], column, config)
    columns.pop("prompt", None)
    return prompt, columns


def reference_answers(columns: Mapping[str, Any]) -> list[str]:
    """The accepted answers of a row. Of a worked solution, only its `####` line counts."""
    values = (columns.get(name) for name in ANSWER_COLUMNS)
    value = next((value for value in values if not _is_blank(value)), None)
    if value is None and isinstance(columns.get("reward_model"), dict):
        value = columns["reward_model"].get("ground_truth")
    choices = value if isinstance(value, list) else [value]
    texts = (_as_text(choice) for choice in choices if isinstance(choice, str | int | float))
    return [answer for text in texts if (answer := text.rpartition("####")[2].strip())]


def _as_text(value: str | float) -> str:
    # A table with one fraction in a column stores every answer as a float.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value  # Tables store a gap as NaN.


def _parse_prompt(value: Any, column: str, config: DataConfig) -> Prompt:
    if isinstance(value, str):
        if column == "messages" or _MESSAGES_AS_TEXT.match(value):
            value = _decode_messages(value, column)
        elif column == "prompt" and not (config.wrap_prompts or config.system_prompt):
            return value  # As in TRL, a plain `prompt` is continued, not answered.
        else:
            value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise DataError(f"{column} must be text or a list of messages, not {type(value).__name__}")
    messages = [_parse_message(message, f"{column}[{i}]") for i, message in enumerate(value)]
    # Datasets that also serve for SFT end in the reference reply, which would give it away.
    while column == "messages" and messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise DataError(f"{column} has no user message")
    if config.system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    return messages


def _decode_messages(text: str, column: str) -> Any:
    """A table holds a list as JSON or, when pandas wrote it, as a Python literal."""
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return decode(text.strip())
    raise DataError(f"{column} is text that does not parse as a list of messages")


def _parse_message(message: Any, where: str) -> dict[str, Any]:
    if not (isinstance(message, dict) and isinstance(message.get("content"), str)):
        raise DataError(f"{where} needs a `role` and text as its `content`")
    role = str(message.get("role")).strip().lower()
    if role not in _ROLES:
        raise DataError(f"{where} has the role {role!r}; use one of {', '.join(_ROLES)}")
    # Arrow gives every message the fields of every other, as nulls.
    return {key: value for key, value in message.items() if value is not None} | {"role": role}
