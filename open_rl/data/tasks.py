"""Builds tokenised tasks from a data source, and reports every row that cannot become a task."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from open_rl.chat.codec import require_unicode
from open_rl.chat.masks import encode_demonstration, split_into_segments
from open_rl.chat.reasoning import is_open, unclosed_reasoning
from open_rl.chat.template import Chat
from open_rl.config import DataConfig, DataSource
from open_rl.data import rows
from open_rl.data.messages import conversation_of, tool_name
from open_rl.data.screening import BadRow
from open_rl.data.sources import read_rows
from open_rl.errors import DataError, nearest
from open_rl.types import Task

# The tokenizer takes up to 250 bytes of memory for each byte of text, so this limit applies both to
# one row and to one call of the tokenizer. It is about a million tokens of English.
MAX_TEXT_BYTES = 4 * 1024 * 1024
_ROWS_PER_TOKENISER_CALL = 1024


class _TooLongError(DataError):
    """A row has more text than is safe to tokenise."""


@dataclass
class TaskReader:
    """Turns each row into a Task or a BadRow, so that one pass reports every bad row.

    :param tools: The tool schemas for rows that have none of their own.
    :param supervised: Whether each row holds a demonstration to imitate, rather than only a prompt.
    :param prompt_is_optional: Whether the run has an environment, which may write the prompt.
    """

    chat: Chat
    config: DataConfig
    tools: list[dict[str, Any]] = field(default_factory=list)
    supervised: bool = False
    prompt_is_optional: bool = False

    def __post_init__(self) -> None:
        # A chat template writes its own BOS token. Plain text gets one if the tokenizer adds one.
        tokenizer = self.chat.tokenizer
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos = tokenizer.bos_token_id if adds_bos else None

    def read(self, source: DataSource, default_split: str) -> Iterator[Task | BadRow]:
        """Yield a Task or a BadRow for each row. Tasks are tokenised and yielded in batches."""
        tasks: list[Task] = []
        texts: list[str] = []
        size, label = 0, source.label
        for origin, row in read_rows(source, default_split):
            try:
                columns = rows.parse_columns(row)
                dataset = source.name or "+".join(rows.dataset_names(columns)) or label
                task = Task(origin, "", columns, dataset=dataset)
                text = self._add_demonstration(task) if self.supervised else self._add_prompt(task)
                self.chat.codec.require_embedded(text)
            except DataError as error:
                yield BadRow(origin, str(error), too_long=isinstance(error, _TooLongError))
                continue
            size += (length := len(text.encode(errors="replace")))
            if len(tasks) == _ROWS_PER_TOKENISER_CALL or size > MAX_TEXT_BYTES:
                yield from self._tokenise(tasks, texts)
                tasks, texts, size = [], [], length
            tasks.append(task)
            texts.append(text)
        yield from self._tokenise(tasks, texts)

    def _tokenise(self, tasks: list[Task], texts: list[str]) -> Iterator[Task | BadRow]:
        """Set each task's `prompt_ids` from its text, or from its demonstration if it has one."""
        for task, encoded in zip(tasks, self.chat.codec.encode(texts), strict=True):
            ids = task.demonstration.prompt_ids if task.demonstration else encoded
            if isinstance(task.prompt, str) and not len(ids):
                yield BadRow(task.origin, "the tokenizer makes no tokens of the prompt")
                continue
            if isinstance(task.prompt, str) and self._bos is not None and ids[0] != self._bos:
                ids = np.insert(ids, 0, self._bos)
            task.prompt_ids = ids
            if task.demonstration:
                task.demonstration.sequences[0].prompt_ids = ids
            yield task

    def _add_prompt(self, task: Task) -> str:
        """Set the task's prompt, and return the rendered text to tokenise."""
        if self.prompt_is_optional and not rows.has_prompt(task.columns):
            system = self.config.system_prompt
            task.prompt = [{"role": "system", "content": system}] if system else []
            return ""
        task.prompt = rows.parse_prompt(task.columns, self.config, self.prompt_is_optional)
        _require_short(task.prompt, task.columns)
        if isinstance(task.prompt, str):
            task.opens_reasoning = bool(unclosed_reasoning(task.prompt))
            return require_unicode(task.prompt)
        conversation = conversation_of(task.prompt, task.columns, self.tools)
        if self.tools and conversation.tools is not self.tools and not self.prompt_is_optional:
            known = list(map(tool_name, self.tools))
            for name in sorted(set(map(tool_name, conversation.tools or ())) - set(known)):
                raise DataError(f"its tool {name} is not among `tools`; {nearest(name, known)}")
        text, prefill = self.chat.prompt(conversation)
        task.opens_reasoning = is_open(prefill)
        return text

    def _add_demonstration(self, task: Task) -> str:
        """Set the task's prompt and tokenised demonstration. Return "", as no text is left."""
        given = rows.parse_demonstration(task.columns, self.config)
        _require_short(given, task.columns)
        if isinstance(given, tuple):
            (prompt, reply), eos = map(require_unicode, given), self.chat.tokenizer.eos_token or ""
            task.prompt, segments = prompt, [[prompt, reply.removesuffix(eos) + eos]]
        else:
            conversation = conversation_of(given, task.columns, self.tools)
            task.prompt, segments = given, split_into_segments(self.chat, conversation)
        task.demonstration = encode_demonstration(self.chat, segments)
        return ""


def _require_short(prompt: Any, columns: dict[str, Any]) -> None:
    """Raise if a row has too much text for a template to print, without rendering the row."""
    # Pickle stores text as UTF-8, and walks nested values far faster than Python code would.
    size = len(pickle.dumps((prompt, columns.get("tools"), columns.get("chat_template_kwargs"))))
    if size > MAX_TEXT_BYTES:
        limit = f"the limit is {MAX_TEXT_BYTES >> 20} MiB"
        raise _TooLongError(f"it has about {size:,} bytes of text for the model; {limit}")
