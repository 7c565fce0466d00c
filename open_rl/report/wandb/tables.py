"""Turns saved rollouts into wandb tables, on a thread of the wandb worker.

wandb contacts its server whenever a table is logged. The tables have their own thread, so that
metrics do not queue behind them during an outage.
"""

import json
import logging
import math
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import wandb

from open_rl.storage.saved_rollouts import load_groups, saved_evaluations, step_file
from open_rl.system.excerpt import excerpt
from open_rl.types import Group, Message, Prompt

logger = logging.getLogger(__name__)
# One table holds all eval sets, since a workspace's panel has to know its table's name.
TRAIN_TABLE, EVAL_TABLE = "rollouts/train", "rollouts/eval"
_ROWS = 64  # A table has more rows than this only if one group from each set already needs more.
# This limits the length of a cell. The limit shrinks in a table that has more than _ROWS rows.
_CHARACTERS = 8000
_REWARD_COLUMNS = 32  # The number is limited, as an environment can invent new reward names.
# Without these types, wandb would change a column's type whenever all of its cells are None.
_TYPES = {
    "step": int,
    "set": str,
    "group": int,
    "sample": int,
    "dataset": str,
    "prompt": str,
    "reply": str,
    "reward": float,
    "advantage": float,
    "status": str,
    "length": int,
    "truncated": bool,
    "error": str,
}
_FORMULA_STARTS = ("=", "+", "-", "@")


class RolloutTables:
    """Logs a sample of the training rollouts every few steps, and of every evaluation."""

    def __init__(self, run: Any, folder: Path, every: int, last_step: int) -> None:
        self._run, self._folder, self._every, self._last_step = run, folder, every, last_step
        self._thread = ThreadPoolExecutor(1)
        # If a table is due at a step whose rollouts are not saved, it shows the next saved step.
        self._due = False
        # Once a reward has appeared, it keeps its column in every later table.
        self._rewards: list[str] = []

    def follow(self, step: int, metrics: Collection[str]) -> None:
        """Queue the tables that are due, given the names of the metrics that were just logged.

        A step's metrics arrive in several calls. The metrics about rollouts arrive only after the
        rollouts have been saved.
        """
        if "groups/trained" in metrics:
            self._due |= step in (1, self._last_step) or step % self._every == 0
            if self._due and step_file(self._folder, step).exists():
                self._due = False
                self._thread.submit(self._log, TRAIN_TABLE, step)
        if any(name.startswith("eval/") for name in metrics):
            self._thread.submit(self._log, EVAL_TABLE, step)

    def finish(self, seconds: float) -> None:
        """Wait at most `seconds` for the queued tables, and drop any that remain."""
        wait([self._thread.submit(lambda: None)], seconds)
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _log(self, key: str, step: int) -> None:
        try:
            files = self._files(key, step)
            rows = [
                {"step": step, "set": name} | row
                for name, file in files.items()
                for number, group in _choose(load_groups(file), _ROWS // len(files))
                for row in _rows(number, group)
            ]
            if rows:
                self._run.log({key: self._table(rows), "step": step})
        except Exception:
            logger.exception("Left out the table %s of step %d", key, step)

    def _files(self, key: str, step: int) -> dict[str, Path]:
        if key == TRAIN_TABLE:
            return {"train": step_file(self._folder, step)}
        sets = saved_evaluations(self._folder)
        return {name: files[step] for name, files in sets.items() if step in files}

    def _table(self, rows: list[dict[str, Any]]) -> Any:
        new = {name for row in rows for name in row}.difference(_TYPES, self._rewards)
        self._rewards = [*self._rewards, *sorted(new)][:_REWARD_COLUMNS]
        types = _TYPES | dict.fromkeys(self._rewards, float)
        width = _CHARACTERS * _ROWS // max(len(rows), _ROWS)
        cells = [[_cell(row.get(name), width) for name in types] for row in rows]
        return wandb.Table(columns=list(types), data=cells, dtype=list(types.values()))


def _choose(groups: dict[int, Group], rows: int) -> list[tuple[int, Group]]:
    """Choose complete groups with about `rows` episodes in all.

    The groups are spread over the file, because an eval set is often sorted by dataset.
    """
    size = max((len(group.episodes) for group in groups.values()), default=1)
    count, numbered = min(len(groups), max(1, rows // size)), list(groups.items())
    return [numbered[i * len(groups) // count] for i in range(count)]


def _rows(number: int, group: Group) -> Iterator[dict[str, Any]]:
    for sample, episode in enumerate(group.episodes):
        yield {
            "group": number,
            "sample": sample,
            "dataset": group.task.dataset,
            "prompt": _as_text(episode.text.prompt or group.task.prompt),
            "reply": _as_text(episode.text.messages or episode.completion),
            "reward": episode.score.reward,
            "advantage": episode.advantage,
            "status": episode.status,
            "length": episode.length,
            "truncated": episode.truncated,
            "error": episode.score.error,
            **{f"reward/{name}": part for name, part in episode.score.parts.items()},
        }


def _as_text(said: Prompt) -> str:
    return said if isinstance(said, str) else "\n\n".join(map(_message_text, said))


def _message_text(message: Message) -> str:
    calls = (call["function"] for call in message.get("tool_calls") or ())
    made = (f"{c['name']}({json.dumps(c['arguments'], ensure_ascii=False)})" for c in calls)
    return "\n".join(filter(None, [f"[{message['role']}]", message.get("content"), *made]))


def _cell(value: Any, width: int) -> Any:
    """Return a value that is safe to put in a table, with text cut to `width` characters."""
    if not isinstance(value, str):  # JSON cannot hold NaN or infinity.
        return None if isinstance(value, float) and not math.isfinite(value) else value
    # Escape lone surrogates, which UTF-8 cannot encode.
    text = value.encode(errors="backslashreplace").decode()
    text = excerpt(text, width)
    # The website exports tables as CSV, and a spreadsheet would run such a cell as a formula.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
