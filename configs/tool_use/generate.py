"""Writes products to work out, and conversations for the warm start. No pair is in two files.

The conversations show the form of a call, but most answer without one, and nothing tells the two
kinds apart. That the calculator pays is left for reinforcement learning to find.
"""

import json
import random
from itertools import combinations
from pathlib import Path

SIZES = {"test": 64, "train": 400, "sft_test": 16, "sft": 256}
SHARE_WITH_CALL = 0.25


def conversation(question: str, a: int, b: int, with_call: bool) -> dict:
    call = {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}
    detour = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": str(a * b)},
    ]
    answer = {"role": "assistant", "content": f"It is {a * b}."}
    return {"messages": [{"role": "user", "content": question}, *detour * with_call, answer]}


def main() -> None:
    rng = random.Random(0)
    pairs = iter(rng.sample(list(combinations(range(23, 100), 2)), sum(SIZES.values())))
    for name, size in SIZES.items():
        rows = []
        for _ in range(size):
            a, b = rng.sample(next(pairs), 2)
            question = f"What is {a} * {b}?"
            if name.startswith("sft"):
                rows.append(conversation(question, a, b, rng.random() < SHARE_WITH_CALL))
            else:
                rows.append({"question": question, "answer": str(a * b)})
        path = Path(__file__).with_name(f"{name}.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
