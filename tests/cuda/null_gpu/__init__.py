"""A null GPU: a library that replaces CUDA, counts memory, and runs no kernel.

Above it run the real CUDA builds of torch, Inductor, Triton and vLLM. It shows crashes, tensors on
the wrong device, graph breaks, recompiles, host syncs, shared-memory limits and the allocator's
peak. It shows nothing of values, speed, stream races or NCCL hangs, so a run on it is not a run on
a GPU. Every device tensor reads as zeros, and so the parity check always passes.

    env = null_gpu.environment("h100", 1)
    null_gpu.run(env, "open-rl", "train", config)    # Runs a command.
    peak = null_gpu.call(env, measure_peak, "4b")    # Calls a function, in a process of its own.
    null_gpu.gpu_peaks(env), null_gpu.process_peaks(env)

By hand: `.venv-cuda/bin/python tests/cuda/null_gpu h100 1 open-rl train config.yaml`.
"""

from null_gpu.build import CACHE
from null_gpu.cards import CARDS, CONTEXT_BYTES, Card
from null_gpu.launch import call, environment, run
from null_gpu.ledger import ProcessPeak, gpu_peaks, process_peaks

__all__ = [
    "CACHE",
    "CARDS",
    "CONTEXT_BYTES",
    "Card",
    "ProcessPeak",
    "call",
    "environment",
    "gpu_peaks",
    "process_peaks",
    "run",
]
