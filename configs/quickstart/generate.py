"""Writes the quickstart's problems: read three facts, and report the one that is asked for."""

import json
import random
from pathlib import Path

NAMES = ["Mia", "Tom", "Ava", "Leo", "Zoe", "Sam", "Ben", "Ana", "Max", "Eva"]
THINGS = ["shells", "books", "coins", "stamps", "cards", "apples"]
SIZES = {"train": 1000, "test": 128}


def problem(rng: random.Random) -> tuple[str, str]:
    counts = dict(zip(rng.sample(NAMES, 3), rng.sample(range(10, 100), 3), strict=True))
    things, asked = rng.choice(THINGS), rng.choice(list(counts))
    facts = " ".join(f"{name} has {count} {things}." for name, count in counts.items())
    return f"{facts} How many {things} does {asked} have?", str(counts[asked])


def main() -> None:
    rng = random.Random(0)
    for split, size in SIZES.items():
        rows = (dict(zip(("question", "answer"), problem(rng), strict=True)) for _ in range(size))
        path = Path(__file__).with_name(f"{split}.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
