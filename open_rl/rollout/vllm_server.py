"""Starts a stock vLLM server on a socket that only this user can reach."""

import json
import re
import sys
from pathlib import Path

from open_rl.plan import Plan
from open_rl.processes import Child
from open_rl.sizing import Sizing

# Killed outright, vLLM leaves its shared memory behind.
_GRACE_SECONDS = 8
_LOG_TAIL_BYTES = 64 * 1024


def socket_path(private: Path) -> Path:
    return private / "vllm.sock"


def start_server(plan: Plan, sizing: Sizing, private: Path, log: Path) -> Child:
    """The control routes run code, and no key guards them, so there is no TCP port."""
    on_gpu = sizing.trainer.device == "cuda"
    env = {
        "VLLM_SERVER_DEV_MODE": "1",  # Turns on the weight-update routes.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_RPC_BASE_PATH": str(private),
    }
    options = {
        "model": plan.model.name,
        "uds": socket_path(private),
        "dtype": sizing.trainer.precision,
        "seed": plan.config.seed,
        "max-model-len": sizing.max_sequence_length,
        "max-num-seqs": sizing.max_requests,
        # A fixed size skips vLLM's memory profiling, which the trainer's start would upset.
        "kv-cache-memory-bytes": sizing.kv_cache_bytes,
        "logprobs-mode": "processed_logprobs",  # Else logprobs ignore the temperature.
        "generation-config": "vllm",  # Else the model's own top-p and penalties apply.
        "weight-transfer-config": json.dumps({"backend": "ipc" if on_gpu else "file"}),
    }
    flags = ["--enable-scale-out", "--skip-tokenizer-init", "--disable-uvicorn-access-log"]
    if plan.train:
        # It starts from noise, so the first parity check also proves that every weight arrives.
        options["load-format"] = "dummy"
    if on_gpu:
        env["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # CUDA IPC handles travel pickled.
        options["gpu-memory-utilization"] = f"{max(sizing.actor_gpu_share, 0.01):.3f}"
    else:
        env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # The trainer uses the same cores.
        options["worker-extension-cls"] = "open_rl.rollout.vllm_file_engine.WorkerExtension"
        options["block-size"] = 32
        flags.append("--enforce-eager")
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += [f"--{name}={value}" for name, value in options.items()]
    return Child(
        [*command, *flags, *plan.config.actor.vllm_args], env=env, log=log, grace=_GRACE_SECONDS
    )


def last_words(log: Path) -> str:
    """The last errors in the server's log, to quote when it fails."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        text = file.read().decode(errors="replace")
    errors = dict.fromkeys(re.findall(r"\b(?:\w+Error|\w*Exception|error): .*", text))
    return "".join(f"\n  {error:.400}" for error in list(errors)[-3:]) + f"\n  See {log}"
