"""Writes metrics.jsonl, which has one JSON object for each step."""

import json
import logging
import math
import threading
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from olmo_core.distributed.utils import get_rank
from olmo_core.train.callbacks import Callback

from open_rl.errors import writing
from open_rl.storage.metrics_log import read_metrics
from open_rl.system.atomic import write_atomically

log = logging.getLogger(__name__)
# The Trainer may log from its bookkeeping thread while a late evaluation logs from the main one.
_WRITING = threading.Lock()


@dataclass
class MetricsFileCallback(Callback):
    """Writes the Trainer's metrics to a JSONL file on rank 0, with one line for each step.

    A value that is not finite is written as null, since JSON has no other form for it.

    :param path: The file to write. A resumed run keeps the lines up to its checkpoint's step, and
        a new run empties the file.
    """

    path: Path
    # The step of each line, and the byte offset of each line followed by that of the file's end.
    _steps: list[int] = field(default_factory=list)
    _offsets: list[int] = field(default_factory=lambda: [0])

    def pre_train(self) -> None:
        """Drop the lines of steps that will run again, and any line that cannot be read."""
        if get_rank() != 0:
            return
        logged, damaged = read_metrics(self.path) if self.step else ({}, [])
        for number in damaged:
            log.warning(f"{self.path}, line {number}: leaving it out, since it is damaged.")
        kept = [step for step in logged if step <= self.step]
        lines = (self._track(step, _line({"step": step} | logged[step])) for step in kept)
        write_atomically(self.path, b"".join(lines))

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Merge the metrics into their step's line, and rewrite the file from that line on.

        A step's metrics can arrive in several calls: before and after a checkpoint, or from an
        evaluation that ends some steps later.
        """
        if get_rank() != 0:
            return
        with _WRITING, writing(self.path), self.path.open("r+b") as file:
            index = bisect_left(self._steps, step)
            file.seek(self._offsets[index])
            lines = dict(zip(self._steps[index:], file, strict=False))
            record = json.loads(lines[step]) if step in lines else {"step": step}
            lines[step] = _line(record | dict(sorted(metrics.items())))
            del self._steps[index:], self._offsets[index + 1 :]
            file.seek(self._offsets[index])
            file.write(b"".join(self._track(*pair) for pair in sorted(lines.items())))
            file.truncate()

    def _track(self, step: int, line: bytes) -> bytes:
        """Record that `line` comes next in the file, and return it."""
        self._steps.append(step)
        self._offsets.append(self._offsets[-1] + len(line))
        return line


def _line(record: Mapping[str, float | None]) -> bytes:
    return json.dumps({name: _as_json(value) for name, value in record.items()}).encode() + b"\n"


def _as_json(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value
