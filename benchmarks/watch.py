"""Runs either trainer, and takes its times and its memory from outside, so both are taken alike."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from open_rl.cluster.nodes import LOOPBACK, LOOPBACK_ONLY

Steps = dict[int, dict[str, float]]

_PRIVATE = LOOPBACK_ONLY | {
    "MASTER_ADDR": LOOPBACK,
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
}
_POLL_SECONDS = 0.02
# Reading PSS walks a process's page tables, which takes time from the trainer.
_MEMORY_SECONDS = 1.0


def read_steps(metrics: Path) -> Steps:
    steps: Steps = {}
    for line in metrics.read_text().splitlines() if metrics.exists() else ():
        with suppress(json.JSONDecodeError):  # It may be half written.
            record = json.loads(line)
            steps.setdefault(record["step"], {}).update(record)
    return steps


def watch(name: str, module: list[object], run_dir: Path, gpu: bool, until: int = 0) -> Steps:
    """Each step's metrics, with the seconds at which it `ended` and the `peak_gib` by then.

    It kills the run after step `until`, if given, which spares the last checkpoint and export.
    """
    # One GPU at most, since TRL would not use a second as open_rl does.
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if gpu else ""
    env = os.environ | _PRIVATE | {"CUDA_VISIBLE_DEVICES": device}
    command, metrics = [sys.executable, "-m", *map(str, module)], run_dir / "metrics.jsonl"
    steps: Steps = {}
    start, peak, measured, size, running = time.monotonic(), 0.0, 0.0, 0, True
    process = psutil.Popen(command, env=env, stdout=sys.stderr)
    try:
        while running and until not in steps:
            time.sleep(_POLL_SECONDS)
            running, now = process.poll() is None, time.monotonic() - start
            if metrics.exists() and size != (size := metrics.stat().st_size):
                for number, step in read_steps(metrics).items():
                    if "time/step" in step and number not in steps:
                        # An evaluation that the trainer waits for holds back the step's line.
                        ended = now - step.get("time/eval", 0)
                        steps[number] = step | {"ended": ended, "peak_gib": peak}
                        _report(name, steps[number])
            if now - measured > _MEMORY_SECONDS:
                peak, measured = max(peak, _used_bytes(process, gpu) / 2**30), now
    finally:
        _end(process)
    if process.returncode and until not in steps:
        raise subprocess.CalledProcessError(process.returncode, command)
    return steps


def _report(name: str, step: dict[str, float]) -> None:
    times = ", ".join(f"{key[5:]} {step[key]:.2f}" for key in step if key.startswith("time/"))
    head = f"{name}: step {step['step']} at {step['ended']:.1f} s"
    print(f"{head}, {step['tokens/trained']:,} tokens ({times})", file=sys.stderr, flush=True)


def _tree(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _used_bytes(process: psutil.Process, gpu: bool) -> int:
    if gpu:
        return torch.cuda.device_memory_used(0)  # From NVML, so this process takes none of it.
    total = 0
    for member in _tree(process):
        with suppress(psutil.Error):
            memory = member.memory_full_info()
            total += getattr(memory, "pss", memory.uss)  # Only Linux has PSS.
    return total


def _end(process: psutil.Popen) -> None:
    """Its children end by themselves, and must have freed their memory before the next run."""
    if process.poll() is None:
        children = _tree(process)[1:]
        process.kill()
        process.wait()
        deadline = time.monotonic() + 30
        for child in children:
            with suppress(psutil.Error):
                while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
