"""Reads metrics.jsonl, also while a run writes it."""

import json
from pathlib import Path

from open_rl.errors import RunDirError

# By step and name. None stands for a value that was not finite.
Logged = dict[int, dict[str, float | None]]


def read_metrics(file: Path) -> tuple[Logged, list[int]]:
    """Return the metrics, and the numbers of any damaged lines, which are left out."""
    try:
        lines = file.read_bytes().split(b"\n")
    except FileNotFoundError:
        lines = []
    except OSError as error:
        raise RunDirError(f"{file}: {error.strerror}") from None
    steps, damaged = {}, []
    for number, line in enumerate(lines, 1):
        try:
            record = dict(json.loads(line, parse_constant=lambda _: None))
            step = int(record.pop("step"))
            steps[step] = {name: value and float(value) for name, value in record.items()}
        except (ValueError, KeyError, TypeError):
            # What follows the last newline may still be being written.
            if line.strip() and number < len(lines):
                damaged.append(number)
    return dict(sorted(steps.items())), damaged
