"""Finds the prompt, the reference answer and the demonstration in a row of any common layout."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from open_rl.config import DataConfig
from open_rl.data.cells import ListCell, decoded, is_blank, is_shortened_list, require_shallow_cell
from open_rl.data.messages import parse_messages, parse_transcript
from open_rl.data.options import insert_options, may_have_options, options_to_show
from open_rl.errors import DataError
from open_rl.types import Message, Prompt

# Each tuple lists its columns in order of preference.
PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "conversations")
ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
_REPLY_COLUMNS = ("completion", "response", "solution", "answer")
_PASSAGE_COLUMNS = ("context", "passage", "article")
_KNOWN = {*PROMPT_COLUMNS, *ANSWER_COLUMNS, *_REPLY_COLUMNS, *_PASSAGE_COLUMNS}
_KNOWN |= {"dataset", "tools", "system"}
_CONVERSATION_COLUMNS = ("messages", "conversations")
DEMONSTRATION_COLUMNS = (*_CONVERSATION_COLUMNS, "prompt", "question", "problem")
# Text in these columns is not decoded as JSON, however many brackets it has.
_PROSE_COLUMNS = ("prompt", "question", "problem", "completion", "response", "system")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


def parse_columns(row: Any) -> dict[str, Any]:
    """Validate a raw row, and return a copy that also has the known columns in lower case.

    If `row` is the DataError that a reader gave in place of a bad row, raise it.
    """
    if isinstance(row, DataError):
        raise row
    if not isinstance(row, dict):
        raise DataError(f"expected an object with named columns, not {type(row).__name__}")
    columns = dict(row)
    for name, value in row.items():
        if (known := name.strip().lower()) in _KNOWN:
            columns.setdefault(known, value)
        if not (isinstance(value, str) and known in _PROSE_COLUMNS):
            require_shallow_cell(value, name)
        if known in ANSWER_COLUMNS and is_shortened_list(value):
            raise DataError(
                f"{name} is a list that NumPy has shortened; save the data as JSONL or Parquet"
            )
    return columns


def has_prompt(columns: Mapping[str, Any]) -> bool:
    return _first_filled(columns, PROMPT_COLUMNS) is not None


def parse_prompt(columns: Mapping[str, Any], config: DataConfig, has_env: bool = False) -> Prompt:
    """Return the prompt of a row for training with rewards, as plain text or as messages."""
    # The passage is left out, since finding it may be the task that the environment sets.
    if has_env:
        columns = {name: value for name, value in columns.items() if name not in _PASSAGE_COLUMNS}
    column, prompt = _parse_prompt_column(columns, config, PROMPT_COLUMNS)
    if not isinstance(prompt, str):
        # A dataset that also serves for SFT ends in the reference reply, which the model must not
        # see.
        while column in _CONVERSATION_COLUMNS and prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
        if not any(message["role"] == "user" for message in prompt):
            raise DataError(f"{column} has no user message")
    return prompt


def parse_demonstration(
    columns: Mapping[str, Any], config: DataConfig
) -> list[Message] | tuple[str, str]:
    """Return what to imitate in a row: a conversation, or a plain prompt and its continuation."""
    if isinstance(system := columns.get("system"), str) and system.strip():
        config = config.model_copy(update={"system_prompt": system})
    column, prompt = _parse_prompt_column(columns, config, DEMONSTRATION_COLUMNS)
    if column in _CONVERSATION_COLUMNS and not isinstance(prompt, str):
        return prompt
    if (name := _first_filled(columns, _REPLY_COLUMNS)) is None:
        raise DataError(f"no reply to train on: none of {', '.join(_REPLY_COLUMNS)} has a value")
    reply = parse_reply(columns[name], name)
    if isinstance(prompt, str):
        if not isinstance(reply, str):
            raise DataError(f"the prompt is plain text, so {name} must be too")
        return prompt, reply
    reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    return [message | {"train": False} for message in prompt] + reply


def parse_reply(value: Any, column: str) -> Prompt:
    """Return a reply as text, or as messages if the value is or spells a list of messages."""
    if isinstance(value, str | int | float) and not _MESSAGES_AS_TEXT.match(str(value)):
        return _as_text(value)
    return parse_messages(value, column)


def reference_answers(columns: Mapping[str, Any]) -> list[str]:
    """Return the accepted answers of a row. A worked solution gives only what follows `####`."""
    value = columns.get(_first_filled(columns, ANSWER_COLUMNS) or "")
    if value is None and isinstance(nested := decoded(columns.get("reward_model")), dict):
        value = nested.get("ground_truth")
    scalars = (one for one in _as_list(value) if isinstance(one, str | int | float | Decimal))
    return [answer for one in scalars if (answer := _final_line(_as_text(one)).strip())]


def dataset_names(columns: Mapping[str, Any]) -> list[str]:
    """Return the names in the row's `dataset` column.

    In open-instruct's data, that column holds one name, or a name for each `ground_truth`.
    """
    return [str(name).strip() for name in _as_list(columns.get("dataset")) if not is_blank(name)]


def _as_list(value: Any) -> list[Any]:
    value = decoded(value) if isinstance(value, ListCell) else value
    return value if isinstance(value, list) else [value]


def _final_line(solution: str) -> str:
    """Return the text after a solution's last `####`, which marks the answer in GSM8K.

    If more lines follow and the solution has a boxed answer, the `####` is a Markdown heading, so
    the solution is returned in full.
    """
    rest = solution.rpartition("####")[2]
    return solution if "\\boxed" in solution and "\n" in rest.strip() else rest


def _as_text(value: str | float | Decimal) -> str:
    # If one answer in a column is a fraction, a table stores all as floats. Write 3.0 as "3".
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _first_filled(columns: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in columns and not is_blank(columns[name])), None)


def _parse_prompt_column(
    columns: Mapping[str, Any], config: DataConfig, names: tuple[str, ...]
) -> tuple[str, Prompt]:
    """Return the first of the columns `names` that has a value, and the prompt built from it."""
    if (column := _first_filled(columns, names)) is None:
        raise DataError(
            f"no prompt: none of {', '.join(PROMPT_COLUMNS)} has a value "
            f"(the columns are {', '.join(columns)})"
        )
    value, system = columns[column], config.system_prompt
    if column == "conversations" and isinstance(columns.get("system"), str):  # ShareGPT's layout
        system = columns["system"] or system
    is_text = isinstance(value, str) and not _MESSAGES_AS_TEXT.match(value)
    if column in _CONVERSATION_COLUMNS or not is_text:
        messages = parse_messages(value, column)
    elif column == "prompt" and (transcript := parse_transcript(value)):
        messages = parse_messages(transcript, column)
    elif column == "prompt" and not (config.wrap_prompts or system):
        # As in TRL, the model continues a plain-text `prompt`, with no chat template.
        options = options_to_show(columns, value)
        return column, insert_options(value, options, is_continued=True) if options else value
    else:
        text = _after_passage(value, columns) if column == "question" else value
        messages = [{"role": "user", "content": text}]
    if may_have_options(columns):
        _show_options(messages, columns)
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return column, messages


def _after_passage(question: str, columns: Mapping[str, Any]) -> str:
    """Return the question with the row's passage before it, unless it quotes the passage."""
    passage = columns.get(_first_filled(columns, _PASSAGE_COLUMNS) or "")
    if all(isinstance(part, str) for part in _as_list(passage)):
        passage = "\n\n".join(_as_list(passage))
    if not isinstance(passage, str) or passage.strip() in question:
        return question
    return f"{passage.strip()}\n\n{question}"


def _show_options(messages: list[Message], columns: Mapping[str, Any]) -> None:
    """Add a multiple-choice row's options to the last user message, unless a message has them."""
    asked = [message for message in messages if message["role"] in ("system", "user")]
    options = options_to_show(columns, "\n".join(message["content"] for message in asked))
    if options and (users := [message for message in asked if message["role"] == "user"]):
        users[-1]["content"] = insert_options(users[-1]["content"], options, is_continued=False)
