"""Writes the quickstart's sums. No pair of numbers is in both files, in either order."""

import json
import random
from itertools import combinations
from pathlib import Path

HELD_OUT = 100


def main() -> None:
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in combinations(range(2, 41), 2)]
    rng.shuffle(pairs)
    rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
    for split, part in {"test": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        path = Path(__file__).with_name(f"{split}.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    main()
