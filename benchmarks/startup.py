"""Times each command on a small input, beside Python importing torch and transformers' models."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from timeit import repeat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(*arguments: object) -> float:
    """The best of three, so with files in the page cache."""
    command = [sys.executable, *map(str, arguments)]
    return min(
        repeat(lambda: subprocess.run(command, capture_output=True, check=True), repeat=3, number=1)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        chat, scored = Path(scratch, "chat.jsonl"), Path(scratch, "scored.jsonl")
        turns = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
        chat.write_text(json.dumps({"messages": turns}))
        scored.write_text(json.dumps({"question": "2 + 2?", "answer": "4", "completion": "4"}))
        commands = {
            "--help": [],
            "score": [scored, "--reward", "math"],
            "mask": [chat, "--model", MODEL],
            "check": ["configs/quickstart.yaml", f"run_dir={scratch}/run"],
        }
        imports = seconds("-c", "import torch; from transformers import AutoModelForCausalLM")
        for name, arguments in commands.items():
            taken = seconds("-m", "open_rl", name, *arguments)
            row = {"seconds": round(taken, 2), "of_the_imports": round(taken / imports, 2)}
            print(json.dumps({"command": name} | row))
