"""Draws learning curves: a thin line for each seed, and a thick one for their mean."""

from pathlib import Path
from typing import Any

import numpy as np

Arms = dict[str, list[dict[str, Any]]]

_NAMES = {"staleness-0": "open_rl, staleness 0", "trl": "TRL"}


def plot(arms: Arms, path: Path) -> None:
    from matplotlib.figure import Figure  # Only the benchmark group installs it.

    figure = Figure(figsize=(8, 3.2), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, x in ((left, "seconds"), (right, "steps")):
        for number, (arm, runs) in enumerate(arms.items()):
            colour = f"C{number}"
            for run in runs:
                axes.plot(run[x], run["rewards"], color=colour, linewidth=0.7, alpha=0.45)
            if runs:
                mean = (np.mean([run[key] for run in runs], axis=0) for key in (x, "rewards"))
                axes.plot(*mean, color=colour, linewidth=2.2, label=_NAMES.get(arm, arm), zorder=3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.set_xlim(left=0)
    left.set(xlabel="Seconds since the process started", ylabel="Held-out reward (greedy)")
    right.set(xlabel="Steps")
    right.locator_params(axis="x", integer=True)
    figure.legend(
        *right.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
