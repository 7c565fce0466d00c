"""Rows per second of `open-rl score`, start-up included, beside a plain loop on the same rows.

python -m benchmarks.verifiers GSM8K_TEST.jsonl HumanEval.jsonl.gz
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from open_rl.config import DataSource
from open_rl.data.sources import read_rows


def with_math_verify(row: dict) -> bool:
    from math_verify import parse, verify

    return verify(parse(row["answer"].rpartition("####")[2]), parse(row["completion"]))


def with_a_process(row: dict) -> bool:
    """With no sandbox, so only for the dataset's own solutions."""
    program = f"{row['prompt']}{row['completion']}\n{row['test']}\ncheck({row['entry_point']})"
    return subprocess.run([sys.executable, "-I", "-S", "-c", program]).returncode == 0


def compare(
    reward: str, path: str, solution: str, copies: int, loop: Callable[[dict], bool]
) -> dict:
    rows = [row | {"completion": row[solution]} for _, row in read_rows(DataSource(path=path), "")]
    rows *= copies
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [sys.executable, "-m", "open_rl", "score", file, "--reward", reward, "--json"]
        start = time.perf_counter()
        lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    middle = time.perf_counter()
    passed = sum(map(loop, rows))
    ours, theirs = len(rows) / (middle - start), len(rows) / (time.perf_counter() - middle)
    return {
        "reward": reward,
        "rows": len(rows),
        "passed": sum(json.loads(line)["reward"] == 1 for line in lines),
        "loop_passed": passed,
        "ours": round(ours),
        "loop": round(theirs),
        "ratio": round(ours / theirs, 2),
    }


if __name__ == "__main__":
    gsm8k, humaneval = sys.argv[1:]
    for copies in (1, 10):
        print(json.dumps(compare("math", gsm8k, "answer", copies, with_math_verify)))
        print(json.dumps(compare("code", humaneval, "canonical_solution", copies, with_a_process)))
