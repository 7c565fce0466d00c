"""Chooses the steps whose rollouts the page holds, so that they fit a budget of bytes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from open_rl.errors import RunDirError
from open_rl.report.html.step import step_block, step_columns
from open_rl.report.html.token_text import TokenTexts
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import load_gaps, load_groups, saved_evaluations, saved_steps

# The blocks of tokens in one page may take this many bytes, over all of its runs.
BUDGET = 100_000_000


@dataclass
class PackedStep:
    """One step's rollouts, encoded for the page. `problem` says why a file was left out."""

    set: str
    step: int
    columns: dict[str, list[Any]] = field(default_factory=dict)
    block: bytes = b""
    problem: str | None = None


class RunRollouts:
    """The saved rollouts of one run, by set, where a set is `train` or `eval/<name>`.

    `wanted` lists the steps that the user asked for, and `kept` holds those that go into the page.
    A step's file is read only when it is needed.
    """

    def __init__(self, run: RunDir, steps: range) -> None:
        evaluations = {f"eval/{name}": s for name, s in saved_evaluations(run.rollouts).items()}
        self._files = {"train": saved_steps(run.rollouts), **evaluations}
        self._steps, self._tokenizer = steps, run.description / "tokenizer.json"
        self._pack = cache(self._read)
        self.wanted = {name: [s for s in f if s in steps] for name, f in self._files.items()}
        self.kept: list[PackedStep] = []

    def keep(self, share: float) -> int:
        """Keep `share` of each set's steps, always including its last, and return their bytes."""
        self.kept = [
            self._pack(name, step)
            for name, steps in self.wanted.items()
            for step in _spaced(steps, math.ceil(share * len(steps)))
        ]
        return sum(len(step.block) for step in self.kept)

    def estimated_bytes(self) -> float:
        """Estimate the size of all wanted steps from a few steps of each set."""
        return sum(
            len(steps) * float(np.mean([len(self._pack(name, s).block) for s in _spaced(steps, 7)]))
            for name, steps in self.wanted.items()
            if steps
        )

    def index(self) -> dict[str, Any]:
        """Return this run's part of the page's index."""
        steps = [{"set": s.set, "step": s.step, "columns": s.columns} for s in self.kept]
        return {"steps": steps, "tokenTexts": self._token_texts.texts if steps else []}

    def notes(self) -> Iterator[str]:
        """Yield a note on each thing that the page leaves out of this run."""
        if any(len(self.wanted[name]) < len(files) for name, files in self._files.items()):
            chosen = f"steps {self._steps[0]}-{self._steps[-1]}"
            yield f"--steps keeps {chosen}" + ("" if self.kept else ", which have no rollouts")
        for name, steps in self.wanted.items():
            if (count := sum(step.set == name for step in self.kept)) < len(steps):
                yield (
                    f"to keep the page small, it has the {name} rollouts of {count:,} evenly "
                    f"spaced steps out of {len(steps):,}; choose others with --steps A-B"
                )
        if problems := [step.problem for step in self.kept if step.problem]:
            yield problems[0] + (f", and {len(problems) - 1:,} more files" if problems[1:] else "")
        if self.kept and not self._token_texts.tokenizer:
            yield "model/tokenizer.json is missing, so tokens are shown as their ids"

    @cached_property
    def _token_texts(self) -> TokenTexts:
        return TokenTexts(self._tokenizer)

    def _read(self, name: str, step: int) -> PackedStep:
        """Encode one step. A bad file is only noted, as a report is most needed after a failure."""
        file, packed = self._files[name][step], PackedStep(name, step)
        groups, gaps = {}, {}
        try:
            groups = load_groups(file)
            gaps = load_gaps(file, groups)
        except RunDirError as error:
            packed.problem = f"left out {error}"
        if groups:
            packed.columns = step_columns(groups, gaps)
            packed.block = step_block(groups, gaps, self._token_texts)
        return packed


def fit_budget(runs: Sequence[RunRollouts], budget: int) -> None:
    """Thin out the steps of all runs alike, until they fit `budget` or each set has only one."""
    most = max(len(steps) for run in runs for steps in run.wanted.values())
    share, size = 1.0, sum(run.estimated_bytes() for run in runs)
    while True:
        if size > budget:
            # Leave a margin, because the next try reads other steps, whose sizes differ.
            share *= 0.9 * budget / size
        size = sum(run.keep(share) for run in runs)
        if size <= budget or share * most <= 1:
            return


def _spaced(steps: list[int], count: int) -> list[int]:
    """Return up to `count` evenly spaced steps, in order, including the last."""
    places = np.linspace(len(steps) - 1, 0, min(count, len(steps))).round().astype(int)
    return [steps[place] for place in places[::-1]]
