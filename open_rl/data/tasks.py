"""Builds tokenised tasks from a data source, and reports every row that cannot be one."""

from itertools import islice
from typing import Any

import numpy as np
from jinja2 import TemplateError

from open_rl.config import DataConfig, DataSource
from open_rl.data.files import read_rows
from open_rl.data.rows import parse_row
from open_rl.episode import Prompt, Task
from open_rl.errors import DataError

_ROWS_PER_TOKENISER_CALL = 1024


def load_tasks(
    source: DataSource, default_split: str, config: DataConfig, tokenizer: Any
) -> tuple[list[Task], list[str]]:
    """The tasks of the good rows, and a problem for each bad one."""
    tasks, problems = [], []
    rows = read_rows(source, default_split)
    while chunk := list(islice(rows, _ROWS_PER_TOKENISER_CALL)):
        parsed, texts = [], []
        for origin, row in chunk:
            try:
                prompt, columns = parse_row(row, config)
                texts.append(_render(prompt, tokenizer))
                parsed.append((origin, prompt, columns))
            except DataError as error:
                problems.append(f"{origin}: {error}")
        encoded = (
            tokenizer(texts, add_special_tokens=False, verbose=False).input_ids if texts else []
        )
        for fields, text, ids in zip(parsed, texts, encoded, strict=True):
            tasks.append(Task(*fields, np.array(ids, np.int32), text.rstrip().endswith("<think>")))
    if not (tasks or problems):
        problems.append(f"{source.path}: has no rows")
    _add_bos_to_plain_prompts(tasks, tokenizer)
    return tasks, problems


def _render(prompt: Prompt, tokenizer: Any) -> str:
    try:
        text = prompt if isinstance(prompt, str) else _apply_template(prompt, tokenizer)
        text.encode()
    except (TemplateError, ValueError) as error:
        raise DataError(f"the prompt cannot be rendered for this model: {error}") from None
    return text


def _apply_template(messages: list[dict[str, Any]], tokenizer: Any) -> str:
    if tokenizer.chat_template is None:
        raise DataError("the model has no chat template, so give it a plain-text `prompt` column")
    prefilled = messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=not prefilled,
        continue_final_message=prefilled,
    )


def _add_bos_to_plain_prompts(tasks: list[Task], tokenizer: Any) -> None:
    """A chat template writes its own BOS. Plain text gets one if the model's text has one."""
    bos = tokenizer.bos_token_id
    if tokenizer("a")["input_ids"][0] == bos:
        for task in tasks:
            if isinstance(task.prompt, str) and task.prompt_ids[0] != bos:
                task.prompt_ids = np.insert(task.prompt_ids, 0, bos)
