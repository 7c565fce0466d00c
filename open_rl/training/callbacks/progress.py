"""Shows the run in the terminal: a progress bar, or one line for each step if output is a file."""

import re
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from statistics import fmean
from typing import ClassVar

from olmo_core.train.callbacks import Callback
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from open_rl.system.terminal import console, say

_SHOWN_OF_EVAL = re.compile(r"eval/[^/]+/(reward|loss|pass@(?!1$)\d+)")
_ABSTAINED = re.compile(r"eval/([^/]+)/abstained")


@dataclass
class ProgressCallback(Callback):
    """Shows each step's reward and speed, and each evaluation. It takes no parameters."""

    priority: ClassVar[int] = 2  # The bar appears before the wait for the sampler.

    _step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    _unshown: dict[int, dict[str, float]] = field(default_factory=dict)

    def post_attach(self) -> None:
        columns = (BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task("starting", total=self.trainer.max_steps)

    def pre_train(self) -> None:
        self._bar.update(self._task, completed=self.step)
        self._bar.start()

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        # A step's metrics can come in parts, as when another callback saves a checkpoint.
        self._unshown.setdefault(step, {}).update(metrics)
        if "time/step" in metrics:
            self._show_step(step, self._unshown[step])
            self._unshown.clear()
        results = [
            f"{name.removeprefix('eval/')} {value:.3f}"
            for name, value in metrics.items()
            if _SHOWN_OF_EVAL.fullmatch(name)
        ]
        for name, abstained in metrics.items():
            if abstained and (match := _ABSTAINED.fullmatch(name)):
                replies = metrics[f"eval/{match[1]}/samples"]
                results.append(
                    f"{abstained:,.0f} of {replies:,.0f} replies of {match[1]} abstained"
                )
        if results:
            say(f"eval at step {step}: {', '.join(results)}")

    def _show_step(self, step: int, metrics: dict[str, float]) -> None:
        steps = self.trainer.max_steps or step
        self._step_seconds.append(metrics["time/step"] + metrics.get("time/eval", 0))
        left = timedelta(seconds=round(fmean(self._step_seconds) * (steps - step)))
        if step == 1:  # This step waited for the sampler's start, so it predicts nothing.
            self._step_seconds.clear()
        headlines = {"reward/mean": "reward", "loss/teacher_kl": "teacher KL"}
        headlines = {"loss/total": "loss"} if "data/epochs" in metrics else headlines
        shown = [
            f"{word} {metrics[name]:.3f}" for name, word in headlines.items() if name in metrics
        ]
        headline = "  ".join(shown) or "reward none"
        status = f"{headline}  {metrics['tokens/trained_per_second']:,.0f} tokens/s  {left} left"
        if metrics.get("optim/skipped"):
            say(f"step {step} skipped an update: {_why_skipped(metrics)}")
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            say(f"step {step}/{steps}  {status}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def _why_skipped(metrics: dict[str, float]) -> str:
    if metrics["tokens/trained"]:
        return "the gradient is not finite"
    if metrics.get("samples/dropped_truncated"):
        return "objective.mask_truncated left no reply to train"
    return "no rewards differ" if "reward/mean" in metrics else "every reply abstained"
