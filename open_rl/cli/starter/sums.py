"""The task of the starter config, which is to add two small numbers."""

import random
from itertools import combinations

HELD_OUT = 100


def make_splits() -> dict[str, list[dict[str, str]]]:
    """Return the train and test rows. No pair of numbers is in both splits, in either order."""
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in combinations(range(2, 41), 2)]
    rng.shuffle(pairs)
    rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
    return {"train": rows[HELD_OUT:], "test": rows[:HELD_OUT]}
