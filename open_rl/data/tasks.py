"""Builds tokenised tasks from a data source, and reports every row that cannot be one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from open_rl.chat.codec import require_unicode
from open_rl.chat.masks import Layout, demonstration, lay_out
from open_rl.chat.template import Chat
from open_rl.config import DataConfig, DataSource
from open_rl.data import rows
from open_rl.data.files import read_rows
from open_rl.data.messages import conversation_of
from open_rl.episode import Prompt, Task
from open_rl.errors import DataError
from open_rl.reasoning import unclosed_reasoning

_ROWS_PER_TOKENISER_CALL = 1024
_NO_IDS = np.empty(0, np.int32)


@dataclass
class TaskReader:
    """Gathers a problem for each bad row, so that one pass reports them all."""

    chat: Chat
    config: DataConfig
    tools: list[dict[str, Any]] = field(default_factory=list)
    supervised: bool = False
    # An environment may write the prompt.
    prompt_is_optional: bool = False
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A chat template writes its own BOS. Plain text gets one if the model's text has one.
        tokenizer = self.chat.tokenizer
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos = tokenizer.bos_token_id if adds_bos else None

    def read(self, source: DataSource, default_split: str) -> Iterator[Task]:
        remaining, empty, label = read_rows(source, default_split), True, source.label
        while chunk := list(islice(remaining, _ROWS_PER_TOKENISER_CALL)):
            empty, tasks, layouts = False, [], []
            for origin, row in chunk:
                try:
                    columns = rows.parse_columns(row)
                    parse = self._demonstration if self.supervised else self._prompt
                    prompt, layout = parse(columns)
                except DataError as error:
                    self.problems.append(f"{origin}: {error}")
                    continue
                dataset = source.name or "+".join(rows.dataset_names(columns)) or label
                tasks.append(Task(origin, prompt, columns, _NO_IDS, dataset=dataset))
                layouts.append(layout)
            self._tokenise(tasks, layouts)
            yield from tasks
        if empty:
            self.problems.append(f"{source.path}: has no rows")

    def _prompt(self, columns: dict[str, Any]) -> tuple[Prompt, list[Layout]]:
        if self.prompt_is_optional and not rows.has_prompt(columns):
            system = self.config.system_prompt
            return [{"role": "system", "content": system}] if system else [], [[""]]
        prompt = rows.parse_prompt(columns, self.config)
        if isinstance(prompt, str):
            return prompt, [[require_unicode(prompt)]]
        return prompt, [[self.chat.prompt_text(conversation_of(prompt, columns, self.tools))]]

    def _demonstration(self, columns: dict[str, Any]) -> tuple[Prompt, list[Layout]]:
        given = rows.parse_demonstration(columns, self.config)
        if isinstance(given, tuple):
            (prompt, reply), eos = map(require_unicode, given), self.chat.tokenizer.eos_token or ""
            return prompt, [[prompt, reply.removesuffix(eos) + eos]]
        return given, lay_out(self.chat, conversation_of(given, columns, self.tools))

    def _tokenise(self, tasks: list[Task], layouts: list[list[Layout]]) -> None:
        if self.supervised:
            episodes = [demonstration(self.chat, layout) for layout in layouts]
            prompts = [episode.prompt_ids for episode in episodes]
        else:
            prompts = self.chat.codec.encode([layout[0][0] for layout in layouts])
        for index, (task, ids) in enumerate(zip(tasks, prompts, strict=True)):
            if isinstance(task.prompt, str) and self._bos is not None and ids[0] != self._bos:
                ids = np.insert(ids, 0, self._bos)
            task.prompt_ids = ids
            task.opens_reasoning = bool(unclosed_reasoning(layouts[index][0][0]))
            if self.supervised:
                task.demonstration = episodes[index]
                task.demonstration.prompt_ids = ids
