"""Reads a run's metrics, and sorts them into charts."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from open_rl.report.questions import QUESTIONS, pattern_of
from open_rl.storage.metrics_log import read_metrics

# A curve is a list of steps and the value at each. None stands for a value that was not finite.
Curve = tuple[list[int], list[float | None]]


def read_curves(file: Path) -> tuple[dict[str, Curve], list[str]]:
    """Return the curve of each metric, and a note if any damaged lines were left out."""
    steps, damaged = read_metrics(file)
    curves: dict[str, Curve] = defaultdict(lambda: ([], []))
    for step, record in steps.items():
        for name, value in record.items():
            curves[name][0].append(step)
            curves[name][1].append(value and float(f"{value:.6g}"))
    if damaged:
        where = f"{len(damaged):,} in all, from line {damaged[0]}"
        return curves, [f"damaged lines of {file.name} are left out ({where})"]
    return curves, []


def lay_out(logged: set[str]) -> list[dict[str, Any]]:
    """Return an open section for each question that has data, and a closed one for the rest."""
    names, unasked, sections = sorted(logged), set(logged), []
    for question, charts in QUESTIONS.items():
        found = {
            title: [n for metric in metrics for n in names if re.fullmatch(pattern_of(metric), n)]
            for title, metrics in charts.items()
        }
        unasked.difference_update(*found.values())
        shown = [(title, metrics) for title, metrics in found.items() if metrics]
        sections.append({"title": question, "open": True, "charts": shown})
    others = [(name, [name]) for name in sorted(unasked)]
    sections.append({"title": "Everything else", "open": False, "charts": others})
    return [section for section in sections if section["charts"]]
