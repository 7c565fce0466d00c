"""Held-out greedy reward against the clock: open_rl, open_rl with no staleness, and TRL."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.learning_plot import Arms, plot
from benchmarks.peer_run import peer_settings, run_peer, vllm_settings
from benchmarks.result import print_result
from benchmarks.watch import read_steps, watch
from open_rl import load_config, make_plan
from open_rl.config import Config
from open_rl.rewards.verifiers.registry import VERIFIERS

_PEER = "trl"
_ARMS = {"open_rl": [], "staleness-0": ["rollout.max_staleness=0"], _PEER: []}
# These replace whole sections, so evaluation is greedy. TRL saves no checkpoints either.
_SHARED = ["eval={every: 2}", "checkpoint={every: null}", "wandb=null"]


def _run(arm: str, overrides: list[str], args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    config, gpu = load_config(args.config, overrides), torch.cuda.is_available()
    if arm == _PEER:
        plan = make_plan(config)
        settings = peer_settings(config, args.peer_micro_batch, gpu)
        settings |= vllm_settings(plan, config.rollout.max_tokens, gpu) if gpu else {}
        start = time.monotonic()
        steps = run_peer(plan, settings, folder)
    else:
        start, command = time.monotonic(), ["open_rl", "train", args.config, *overrides]
        steps = watch(arm, [*command, f"run_dir={folder}"], folder, gpu)
    total, key = time.monotonic() - start, f"eval/{config.data.eval[0].label}/reward"
    # Read at the end, since an evaluation may be reported after later steps.
    rewards = {
        n: s[key] for n, s in sorted(read_steps(folder / "metrics.jsonl").items()) if key in s
    }
    began = steps[1]["ended"] - steps[1]["time/step"]
    return {
        "steps": list(rewards),
        "seconds": [steps[number]["ended"] if number else began for number in rewards],
        "rewards": list(rewards.values()),
        "total_seconds": total,
        "mean_staleness": fmean(step.get("staleness/mean", 0) for step in steps.values()),
    }


def seconds_to_reach(run: dict[str, Any], reward: float) -> float | None:
    points = zip(run["seconds"], run["rewards"], strict=True)
    return next((seconds for seconds, reached in points if reached >= reward), None)


def _summarise(runs: list[dict[str, Any]], target: float) -> dict[str, Any]:
    return {
        "seeds": [run["seed"] for run in runs],
        "final_reward": [run["rewards"][-1] for run in runs],
        "seconds_to_target": [seconds_to_reach(run, target) for run in runs],
        "total_seconds": [run["total_seconds"] for run in runs],
        "mean_staleness": fmean(run["mean_staleness"] for run in runs),
    }


def _require_simple(config: Config) -> None:
    names = [reward.name for reward in config.reward]
    built_in = len(names) == 1 and names[0] in VERIFIERS.keys() - {"code", "judge", "overlong"}
    if config.interactive or not built_in or len(config.data.eval) != 1:
        raise SystemExit("the config needs single turns, one eval set and one reward such as math")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, many = parser.add_argument, {"action": "append", "default": []}
    add("config", nargs="?", default="configs/quickstart.yaml")
    add("--out", type=Path, default=Path("runs/learning"), help="results found here are reused")
    add("--plot", type=Path, help="a .png or .svg; by default learning.png in --out")
    add("--only", nargs="*", metavar="ARM", help=f"runs only these, of {', '.join(_ARMS)} or --arm")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--arm", **many, nargs="+", metavar=("NAME", "key=value"), help="a further arm of open_rl")
    add("--set", **many, metavar="key=value", help="for every arm")
    add("--target", type=float, default=0.6, help="the reward to which the time is given")
    add("--peer-micro-batch", type=int, default=8)
    args = parser.parse_args()
    arms = _ARMS | {name: overrides for name, *overrides in args.arm}
    if unknown := set(args.only or ()) - arms.keys():
        parser.error(f"--only: there is no arm {min(unknown)}")
    _require_simple(load_config(args.config, args.set))
    args.out.mkdir(parents=True, exist_ok=True)
    # The arms take turns, so that a change in the machine's speed falls on all of them.
    for seed in args.seeds:
        for arm in arms if args.only is None else args.only:
            overrides = [*_SHARED, *args.set, *arms[arm], f"seed={seed}"]
            label = {"arm": arm, "seed": seed, "job": [args.config, *overrides]}
            if not (file := args.out / f"{arm}-seed{seed}.json").exists():
                with tempfile.TemporaryDirectory() as scratch:
                    run = _run(arm, overrides, args, Path(scratch, "run"))
                file.write_text(json.dumps(label | run) + "\n")
            elif json.loads(file.read_text())["job"] != label["job"]:
                raise SystemExit(f"{file} is of other settings: remove it, or choose another --out")
            print(f"{arm}, seed {seed}: {file}", file=sys.stderr)
    found: Arms = {arm: [] for arm in arms}
    for file in sorted(args.out.glob("*-seed*.json")):
        run = json.loads(file.read_text())
        found.setdefault(run["arm"], []).append(run)
    plot(found, args.plot or args.out / "learning.png")
    summary = {arm: _summarise(runs, args.target) for arm, runs in found.items() if runs}
    print_result({"target": args.target, "arms": summary}, torch.cuda.is_available())


if __name__ == "__main__":
    main()
