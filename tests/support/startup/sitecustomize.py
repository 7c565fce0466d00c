"""Run by each Python that a test starts, to shorten its start and its exit."""

import atexit
import gc
import os
import sys

# Collecting garbage is a quarter of the time of importing torch, and most of the time of an exit.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)

# vLLM's CPU build spawns its engine, which then spends ten seconds importing what the server has
# already imported. It avoids forking because of OpenMP's threads, so one thread makes a fork safe.
if (
    "vllm.entrypoints.launchers.api_server.entry" in sys.orig_argv
    and os.environ.get("OMP_NUM_THREADS") == "1"
    and os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    and "TESTS_ORDINARY_VLLM" not in os.environ
):
    import multiprocessing

    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: get_context(
        "fork" if method == "spawn" else method
    )

    # Even an eager engine compiles its count of each token's rank, which no test reads.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
