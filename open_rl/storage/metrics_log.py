"""Reads metrics.jsonl, even while a run is writing to the file."""

import json
from contextlib import suppress
from pathlib import Path

from open_rl.errors import reading

# Metric values by step and then by name. None stands for a value that was not finite.
Logged = dict[int, dict[str, float | None]]


def read_metrics(file: Path) -> tuple[Logged, list[int]]:
    """Return the metrics in step order, and the line numbers of any damaged lines, left out."""
    lines = []
    with reading(file), suppress(FileNotFoundError):
        lines = file.read_bytes().split(b"\n")
    steps, damaged = {}, []
    for number, line in enumerate(lines, 1):
        try:
            record = dict(json.loads(line, parse_constant=lambda _: None))
            step = int(record.pop("step"))
            steps[step] = {name: value and float(value) for name, value in record.items()}
        except (ValueError, KeyError, TypeError):
            # Text after the last newline is not damage, since the run may still be writing it.
            if line.strip() and number < len(lines):
                damaged.append(number)
    return dict(sorted(steps.items())), damaged
