"""Times `open-rl train` beside TRL, in trained reply tokens per second after warm-up."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import LEARNING_RATE, WORKLOADS

_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "WANDB_MODE": "offline", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Our sampler runs ahead of the trainer and stops early, which would flatter the last steps.
_UNTIMED_LAST_STEPS = 5


def _run(*args: object) -> None:
    command = [sys.executable, "-m", *map(str, args)]
    subprocess.run(command, env=os.environ | _OFFLINE, stdout=sys.stderr, check=True)


def _tokens_per_second(metrics: Path, first: int, count: int) -> float:
    steps = [json.loads(line) for line in metrics.read_text().splitlines()][first : first + count]
    return sum(s["tokens/trained"] for s in steps) / sum(s["time/step"] for s in steps)


def _time_ours(args: argparse.Namespace, folder: Path) -> float:
    workload, warm_up = WORKLOADS[args.workload], 3
    config = {
        "model": args.model,
        "run_dir": str(folder / "run"),
        "steps": warm_up + args.steps + _UNTIMED_LAST_STEPS,
        "data": {"train": str(folder / "prompts.jsonl")},
        "reward": f"{Path(__file__).with_name('rewards.py')}:noise",
        "rollout": {
            key: getattr(workload, key)
            for key in ("prompts_per_step", "samples_per_prompt", "max_tokens")
        },
        "optim": {"lr": LEARNING_RATE},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    _run("open_rl", "train", folder / "config.yaml", *args.set)
    return _tokens_per_second(folder / "run" / "metrics.jsonl", warm_up, args.steps)


def _time_peer(args: argparse.Namespace, folder: Path) -> float:
    _run(
        "benchmarks.peer", args.workload, args.model, 1 + args.steps, args.peer_micro_batch, folder
    )
    return _tokens_per_second(folder / "peer.jsonl", 1, args.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5, help="how many to time")
    parser.add_argument("--only", choices=["ours", "peer"])
    parser.add_argument("--peer-micro-batch", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], metavar="key=value", help="for ours")
    args = parser.parse_args()
    sides = {"ours": _time_ours, "peer": _time_peer}
    with tempfile.TemporaryDirectory() as scratch:
        prompts = WORKLOADS[args.workload].prompts(args.model, 512)
        rows = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        Path(scratch, "prompts.jsonl").write_text(rows)
        result = {
            side: sides[side](args, Path(scratch)) for side in ([args.only] if args.only else sides)
        }
    if not args.only:
        result["ratio"] = result["ours"] / result["peer"]
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
