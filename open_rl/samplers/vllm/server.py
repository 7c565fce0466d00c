"""Starts a stock vLLM server that only its run can use."""

import json
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from open_rl.cluster.guard import MIDDLEWARE, SECRET_VARIABLE
from open_rl.cluster.nodes import LOOPBACK, LOOPBACK_ONLY, Node, ProcessSpec, RemoteChild
from open_rl.cluster.placement import Placement
from open_rl.model.source import ModelSource
from open_rl.system.atomic import write_atomically
from open_rl.system.processes import Child

# vLLM gets this long to end, since if it is killed it leaves its shared memory behind.
_GRACE_SECONDS = 8
# vLLM runs these on transformers' code, whose decorated functions torch cannot save with a compiled
# model. Without ahead-of-time compilation, vLLM saves and reuses the compiled graphs alone.
_RUN_BY_TRANSFORMERS = ("olmo2", "olmo3", "smollm3")
_ON_A_GPU = {
    # In float32, Triton would multiply in TF32, which moves logprobs by about 0.01.
    "TRITON_F32_DEFAULT": "ieee",
    # FlashInfer's sampler needs the CUDA toolkit, to compile itself, or else a download.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # The user's allocator settings are for the trainer. Expandable segments break vLLM's own IPC.
    "PYTORCH_ALLOC_CONF": "",
    "PYTORCH_CUDA_ALLOC_CONF": "",
}


@dataclass(frozen=True)
class ActorSizing:
    """The capacity of each actor. Bytes are counted for each of the actor's GPUs."""

    max_sequence_length: int
    max_requests: int = 0
    kv_cache_bytes: int = 0
    kv_cache_tokens: int = 0
    # The weights and the cache take this share of the GPU. vLLM starts only if that much is free.
    gpu_share: float = 0.0
    # One forward pass on a GPU takes at most this many tokens.
    batch_tokens: int = 0


@dataclass(frozen=True)
class ServerSettings:
    """Everything that the servers of one run have in common."""

    model: ModelSource
    sizing: ActorSizing
    placement: Placement
    precision: str
    # The engine that receives weights: "file", "ipc" or "nccl".
    transfer: str
    # Whether a trainer will send the weights. If not, each server loads the model's own.
    trains: bool
    seed: int
    tensor_parallel: int
    extra_args: list[str]


@dataclass(frozen=True)
class Server:
    """The address of a vLLM server. `process` is None if the user runs that server."""

    url: str = "http://vllm"
    socket: Path | None = None
    secret: str = field(default="", repr=False)
    process: Child | RemoteChild | None = None


def users_server(url: str, attempt: int = 0) -> Server:
    return Server(url, secret=os.environ[SECRET_VARIABLE])


def start_server(
    settings: ServerSettings, nodes: list[Node], logs: Path, number: int, attempt: int = 0
) -> Server:
    """Start actor `number`. `attempt` counts how often it has been restarted.

    vLLM's control routes can run code, so the server uses a private socket or demands a secret.
    """
    model, sizing, placement = settings.model, settings.sizing, settings.placement
    place = placement.actors[number]
    node = nodes[place.node]
    # The length is in the key of vLLM's compile cache, so it is the model's and not the run's.
    # The KV cache has to hold it, and rounding keeps the free memory of the day out of the key.
    held = 2 ** (sizing.kv_cache_tokens.bit_length() - 2)
    length = max(sizing.max_sequence_length, min(model.context_length, held))
    env = {
        "VLLM_SERVER_DEV_MODE": "1",  # This turns on the weight-update routes.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": LOOPBACK,  # An actor's own processes are all on one node.
        "GLOO_SOCKET_IFNAME": LOOPBACK_ONLY["GLOO_SOCKET_IFNAME"],
        "VLLM_RPC_BASE_PATH": node.private,
        # The plan has checked the context. vLLM's own limit would ignore what YaRN adds to it.
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
        **(LOOPBACK_ONLY if len(nodes) == 1 and not any(placement.rank_nodes) else {}),
    }
    options = {
        "model": model.repository,
        "dtype": settings.precision,
        "seed": settings.seed + number + attempt * len(placement.actors),
        "tensor-parallel-size": len(place.gpus) or settings.tensor_parallel,
        "max-model-len": length,
        "max-num-seqs": sizing.max_requests,
        # A fixed size skips vLLM's memory profiling, which the trainer's start would upset.
        "kv-cache-memory-bytes": sizing.kv_cache_bytes,
        "logprobs-mode": "processed_logprobs",  # Or logprobs would ignore the temperature.
        "generation-config": "vllm",  # Or the model's own top-p would apply.
        "weight-transfer-config": json.dumps({"backend": settings.transfer}),
    }
    flags = ["--enable-scale-out", "--skip-tokenizer-init", "--disable-uvicorn-access-log"]
    if model.revision:
        options["revision"] = model.revision
    if model.corrected_config:
        # Every node can read the run's logs. --hf-overrides is left to the user.
        options["hf-config-path"] = folder = logs.absolute() / "vllm-config"
        write_atomically(folder / "config.json", json.dumps(model.corrected_config, indent=2))
    if settings.trains:
        # The actor starts from noise, so the first parity check proves that every weight arrives.
        options["load-format"] = "dummy"
    if settings.transfer == "ipc":
        env["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # CUDA IPC handles travel pickled.
        options["weight-transfer-config"] = json.dumps({"backend": "ipc_in_place"})
    if place.gpus:
        options["gpu-memory-utilization"] = f"{max(sizing.gpu_share, 0.01):.3f}"
        options["worker-extension-cls"] = "open_rl.rollout.vllm_gpu_worker.WorkerExtension"
        options["max-num-batched-tokens"] = sizing.batch_tokens
        env |= _ON_A_GPU
        if model.config.model_type in _RUN_BY_TRANSFORMERS:
            env["VLLM_USE_AOT_COMPILE"] = "0"
    else:
        env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # The trainer uses the same cores.
        # With no threads to bind, the engine needs no worker process, which takes seconds to start.
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        options["worker-extension-cls"] = "open_rl.rollout.vllm_file_engine.WorkerExtension"
        options["block-size"] = 32
        flags.append("--enforce-eager")
    # The secret is new at each start, so whoever takes the port first learns nothing of use.
    url, socket, secret = Server.url, None, secrets.token_hex(32)
    if place.node:
        options |= {"host": node.host, "port": node.free_port(), "middleware": MIDDLEWARE}
        url, env[SECRET_VARIABLE] = f"http://{node.host}:{options['port']}", secret
    else:
        options["uds"] = socket = Path(node.private, f"vllm-{number}-{attempt}.sock")
    arguments = ["vllm.entrypoints.launchers.api_server.entry"]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    arguments += [*flags, *settings.extra_args]
    log = logs / (f"vllm-{number}.log" if number else "vllm.log")
    # NCCL can hang if the members of a group are tuned differently.
    tuning = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    spec = ProcessSpec(arguments, env, log, place.gpus, _GRACE_SECONDS, tuning)
    return Server(url, socket, secret, node.start(spec))
