"""Turns the rewards of one group into advantages."""

import math
from collections.abc import Sequence

import numpy as np

_STD_EPSILON = 1e-6


def rewards_differ(rewards: Sequence[float | None]) -> bool:
    """Whether the judged rewards differ by more than rounding."""
    judged = [reward for reward in rewards if reward is not None]
    return bool(judged) and not math.isclose(min(judged), max(judged), rel_tol=1e-12, abs_tol=1e-12)


def group_advantages(rewards: Sequence[float | None], kind: str) -> list[float | None]:
    """`centred` or `standardised` advantages. An abstention stays None and sways no other."""
    if not rewards_differ(rewards):
        return [None if reward is None else 0.0 for reward in rewards]
    judged = np.array([reward for reward in rewards if reward is not None], dtype=np.float64)
    mean = judged.mean()
    scale = judged.std(ddof=1) + _STD_EPSILON if kind == "standardised" else 1.0
    return [None if reward is None else float((reward - mean) / scale) for reward in rewards]
