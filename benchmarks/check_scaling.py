"""How the time and memory of `open-rl check` grow from 100,000 rows to a million.

python -m benchmarks.check_scaling GSM8K_TRAIN.jsonl
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(rows: list[dict], count: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "rows.jsonl").open("w") as file:
            for number, row in zip(range(count), cycle(rows)):
                print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=file)
        settings = {"model": MODEL, "data": {"train": "rows.jsonl"}, "reward": "math"}
        Path(folder, "check.yaml").write_text(json.dumps(settings))
        command = [sys.executable, "-m", "open_rl", "check", "check.yaml"]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - start
    # The peak of all children so far, so sizes must come in rising order.
    gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    return {"rows": count, "seconds": round(seconds, 1), "gib": round(gib, 2)}


if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    base, small, large = results = [measure(rows, count) for count in (10, 10**5, 10**6)]
    growth = {k: round((large[k] - base[k]) / (small[k] - base[k]), 1) for k in ("seconds", "gib")}
    print(json.dumps({"runs": results, "ratio_beyond_start_up": growth}))
