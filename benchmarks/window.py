"""Turns a run's steps into a speed that owes nothing to work done outside the timed ones."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.watch import Steps


@dataclass(frozen=True)
class Window:
    """It opens as step `warm_up` ends, and lasts at least `steps` steps."""

    steps: int
    staleness: int = 0

    @property
    def warm_up(self) -> int:
        """By then, all that was begun while the trainer compiled has been trained."""
        return self.staleness + 1

    @property
    def timed(self) -> range:
        """Whole waves, since a sampler can finish all that it may run ahead by in one go."""
        wave = self.staleness + 1
        return range(self.warm_up + 1, self.warm_up + 1 + wave * math.ceil(self.steps / wave))

    @property
    def last_step(self) -> int:
        """By then, all that was sampled in the window has been trained, and so saved."""
        return self.timed[-1] + self.staleness

    def summarise(self, steps: Steps, sampled: dict[int, float] | None = None) -> dict[str, Any]:
        """`sampled` has the tokens that were sampled during each step, if those differ.

        If less was sampled in the window than was trained, the trainer lived off a stock that it
        did not pay for, and only what was sampled counts.
        """
        timed = [steps[number] for number in self.timed]
        seconds = timed[-1]["ended"] - steps[self.warm_up]["ended"]
        trained = sum(step["tokens/trained"] for step in timed)
        made = trained if sampled is None else sum(sampled.get(n, 0) for n in self.timed)
        parts = sorted({key for step in timed for key in step if key.startswith("time/")})
        return {
            "tokens_per_second": min(trained, made) / seconds,
            "trained_per_second": trained / seconds,
            "sampled_per_second": made / seconds,
            "timed_steps": [self.timed[0], self.timed[-1]],
            "seconds_per_step": {key: fmean(step.get(key, 0) for step in timed) for key in parts},
            "first_step_ended": steps[1]["ended"],
            "peak_memory_gib": timed[-1]["peak_gib"],
            "mean_reply": trained / sum(step["samples/trained"] for step in timed),
            "mean_staleness": fmean(step.get("staleness/mean", 0) for step in timed),
        }


def sampled_during(steps: Steps, rollouts: Path) -> dict[int, float]:
    """Tokens by step. A reply that spans several is shared among them by their seconds."""
    tokens: dict[int, float] = defaultdict(float)
    for trained_at in steps:
        lines = (rollouts / f"step_{trained_at:06d}.jsonl").read_text().splitlines()
        for record in map(json.loads, lines):
            sequences = [record, *record.get("forks", ())]
            count = sum(sum(s.get("tool_mask", [len(s["reply_ids"])])) for s in sequences)
            oldest, newest = record["policy_versions"]
            # During step n the sampler has the weights of step n - 1.
            spanned = {n: steps[n]["time/step"] for n in range(oldest + 1, newest + 2)}
            for number, seconds in spanned.items():
                tokens[number] += count * seconds / sum(spanned.values())
    return tokens
