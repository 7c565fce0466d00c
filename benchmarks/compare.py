"""Times `open-rl train` beside TRL, in trained reply tokens per second after warm-up."""

import argparse
import json
import math
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.peer_run import peer_settings, run_peer, vllm_settings
from benchmarks.result import print_result
from benchmarks.slow_tool import ids_between_turns
from benchmarks.stand_in import SHAPES, build_stand_in
from benchmarks.watch import watch
from benchmarks.window import Window, sampled_during
from benchmarks.workloads import LEARNING_RATE, WORKLOADS, Workload, random_texts
from open_rl import load_config, make_plan
from open_rl.config.file import parse_option

_CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HERE = Path(__file__).parent


def _write_config(load: Workload, model: str, args: argparse.Namespace, folder: Path) -> Path:
    config: dict[str, Any] = {
        "model": model,
        "run_dir": str(folder / "ours"),
        "data": {"train": str(folder / "prompts.jsonl")},
        "reward": f"{_HERE / 'rewards.py'}:noise",
        "rollout": {
            "prompts_per_step": load.prompts_per_step,
            "samples_per_prompt": load.samples_per_prompt,
            "max_tokens": load.max_tokens,
        },
        "optim": {"lr": LEARNING_RATE},
    }
    if load.turns > 1:
        markup = len(ids_between_turns(AutoTokenizer.from_pretrained(model), ""))
        (result,) = random_texts(model, max(1, load.tool_tokens - markup), 1)
        options = {"turns": load.turns, "max_latency": load.max_latency, "result": result}
        config["env"] = {"name": f"{_HERE / 'slow_tool.py'}:SlowTool", "options": options}
        config["rollout"]["max_turns"] = load.turns
        config["data"]["wrap_prompts"] = True
    file = folder / "config.yaml"
    file.write_text(json.dumps(config))
    rollout = load_config(file, args.set).rollout
    # The run is cut off long before its end, so that the sampler never runs out of work.
    steps = Window(args.steps, rollout.max_staleness).last_step + rollout.max_staleness + 1
    file.write_text(json.dumps(config | {"steps": steps}))
    prompts = random_texts(model, load.prompt_tokens, steps * rollout.prompts_per_step)
    rows = (json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    (folder / "prompts.jsonl").write_text("".join(rows))
    return file


def _time_ours(file: Path, args: argparse.Namespace, gpu: bool) -> dict[str, Any]:
    window = Window(args.steps, load_config(file, args.set).rollout.max_staleness)
    run_dir = file.with_name("ours")
    steps = watch("ours", ["open_rl", "train", file, *args.set], run_dir, gpu, window.last_step)
    summary = window.summarise(steps, sampled_during(steps, run_dir / "rollouts"))
    return summary | {"overrides": args.set}


def _time_peer(file: Path, args: argparse.Namespace, gpu: bool, load: Workload) -> dict[str, Any]:
    plan, window, tried = make_plan(load_config(file, args.set)), Window(args.steps), []
    length = min(load.turns * (load.mean_reply + load.tool_tokens), load.max_tokens)
    chosen = (vllm_settings(plan, length, gpu) if gpu or args.peer_vllm else {}) | args.peer_set
    for recompute in (False, True):
        results = []
        speeds: list[float] = []
        for size in args.peer_micro_batch or _doubling(2 if gpu else 4, load.samples, speeds):
            speeds.append(0.0)
            tried.append({"micro_batch": size, "recompute": recompute, "tokens_per_second": None})
            settings = peer_settings(plan.config, size, gpu)
            settings |= {"gradient_checkpointing": recompute, **chosen}
            folder = file.with_name(f"peer-{len(tried)}")
            try:
                summary = window.summarise(run_peer(plan, settings, folder, window.last_step))
            except subprocess.CalledProcessError as error:
                if error.returncode != -signal.SIGKILL:
                    raise
                print(f"peer: out of memory at a micro-batch of {size}", file=sys.stderr)
                continue
            tried[-1]["tokens_per_second"] = speeds[-1] = summary["tokens_per_second"]
            results.append(summary | {"settings": settings, "tried": tried})
        if results:
            return max(results, key=lambda result: result["tokens_per_second"])
    raise SystemExit("TRL ran out of memory at every micro-batch, even with recomputation")


def _doubling(size: int, samples: int, speeds: list[float]) -> Iterator[int]:
    """For as long as the last of `speeds` is the best."""
    size = math.gcd(size, samples)
    while samples % size == 0 and (not speeds or speeds[-1] > max(speeds[:-1], default=0)):
        yield size
        size *= 2


def _pair(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    return key, parse_option(value)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, pairs = parser.add_argument, {"action": "append", "default": [], "metavar": "key=value"}
    add("workload", choices=WORKLOADS)
    add("--model", help=f"by default a stand-in, and for `cpu` {_CPU_MODEL}")
    add("--shape", choices=SHAPES, default="0.6B", help="of the stand-in")
    add("--miniature", action="store_true", help="scaled down, on the CPU; the default with no GPU")
    add("--load", **pairs, type=_pair, help="changes a number of the workload, before any scaling")
    add("--steps", type=int, default=5, help="to time; ours rounds up to whole waves")
    add("--only", choices=["ours", "peer"])
    add("--set", **pairs, help="for open_rl; TRL follows its batch, loss, optimizer and precision")
    add("--peer-set", **pairs, type=_pair, help="for TRL's GRPOConfig")
    add("--peer-micro-batch", type=int, nargs="+", help="by default, doubled while that helps")
    add("--peer-vllm", action="store_true", help="gives TRL colocated vLLM on a CPU too")
    args = parser.parse_args()
    args.load, args.peer_set = dict(args.load), dict(args.peer_set)
    if args.load.keys() - (known := asdict(WORKLOADS[args.workload])).keys():
        parser.error(f"--load takes {', '.join(known)}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def main() -> None:
    args = _parse_arguments()
    on_cpu = args.workload == "cpu"
    miniature = args.miniature or not (on_cpu or torch.cuda.is_available())
    gpu, load = not (on_cpu or miniature), replace(WORKLOADS[args.workload], **args.load)
    load = load.miniature() if miniature else load
    named, sides = args.model or (_CPU_MODEL if on_cpu and not miniature else None), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = named or build_stand_in(folder / "model", args.shape, load.mean_reply, miniature)
        file = _write_config(load, str(model), args, folder)
        for size in args.peer_micro_batch or ():
            peer_settings(load_config(file, args.set), size, gpu)  # Refuses before either runs.
        if args.only != "peer":
            sides["ours"] = _time_ours(file, args, gpu)
            print(f"ours: {json.dumps(sides['ours'])}", file=sys.stderr)  # In case TRL fails.
        if args.only != "ours":
            sides["peer"] = _time_peer(file, args, gpu, load)
    result = {side: sides[side].pop("tokens_per_second") for side in sides}
    if not args.only:
        result["ratio"] = result["ours"] / result["peer"]
    model = named or f"{args.shape} stand-in"
    result |= {"workload": args.workload, "miniature": miniature, "model": model}
    print_result(result | {"load": asdict(load), "sides": sides}, gpu)


if __name__ == "__main__":
    main()
