"""Makes the environment of a machine with null GPUs, and runs commands and functions in it."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from null_gpu.build import CACHE, library
from null_gpu.cards import CARDS, CONTEXT_BYTES, Card
from null_gpu.ledger import MAX_GPUS

_PACKAGE = Path(__file__).resolve().parent
# Processes find the patches, the tests and their helpers here.
_IMPORT_PATH = [_PACKAGE / "startup", _PACKAGE.parents[0], _PACKAGE.parents[1] / "support"]
_NO_CALLING_OUT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
_CALL_FUNCTION = """
import pathlib, pickle, sys
path = pathlib.Path(sys.argv[1])
function, args, kwargs = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps(function(*args, **kwargs)))
"""


def environment(
    card: str | Card = "h100",
    count: int = 1,
    *,
    old_driver: bool = False,
    weightless: bool = False,
    keep_values: bool = False,
    **variables: str,
) -> dict[str, str]:
    """Return the whole environment for processes that share a fresh machine with null GPUs.

    :param card: A key of `CARDS`, or a card of the caller's own.
    :param count: The number of GPUs.
    :param old_driver: Play a driver for CUDA 12.8, on which torch's CUDA 13 runtime cannot start.
    :param weightless: Have the trainer read no weights, so that a folder with a config.json and a
        tokenizer is a model.
    :param keep_values: Really copy to and from the device, as Triton's interpreter needs. Device
        memory then takes the host's.
    :param variables: Further environment variables, which override all others.
    """
    if not 1 <= count <= MAX_GPUS:
        raise ValueError(f"a machine has 1 to {MAX_GPUS} null GPUs, not {count}")
    card = CARDS[card] if isinstance(card, str) else card
    settings = {
        "NULL_GPU_NAME": card.name,
        "NULL_GPU_CAPABILITY": card.capability,
        "NULL_GPU_MEMORY_BYTES": card.memory_bytes,
        "NULL_GPU_CONTEXT_BYTES": CONTEXT_BYTES,
        "NULL_GPU_SHARED_BYTES": card.shared_bytes,
        "NULL_GPU_MULTIPROCESSORS": card.multiprocessors,
        "NULL_GPU_COUNT": count,
        "NULL_GPU_CUDA_VERSION": 12080 if old_driver else 13000,
        "NULL_GPU_WEIGHTLESS": int(weightless),
        "NULL_GPU_KEEP_VALUES": int(keep_values),
        "NULL_GPU_LEDGER": _new_ledger(),
        "LD_PRELOAD": library(),
        "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", library().parent),
        "TRITON_LIBCUDA_PATH": library().parent,
        "VLLM_NCCL_SO_PATH": library(),
        "PATH": _prepended("PATH", Path(sys.executable).parent),
        "PYTHONPATH": _prepended("PYTHONPATH", *_IMPORT_PATH),
        "TORCHINDUCTOR_CACHE_DIR": CACHE / "inductor",
        "TRITON_CACHE_DIR": CACHE / "triton",
        # vLLM expects a cache to serve one kind of card.
        "VLLM_CACHE_ROOT": CACHE / "vllm" / card.name.replace(" ", "-"),
        "VLLM_CONFIG_ROOT": CACHE / "vllm-config",
        "FLASHINFER_WORKSPACE_BASE": CACHE,
        # A run has several processes already, and a pool of compilers would import torch again.
        "OMP_NUM_THREADS": 1,
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        # No kernel runs, so optimising its machine code would only take time.
        "DISABLE_PTXAS_OPT": 1,
    }
    env = {"HF_HUB_OFFLINE": "1", **os.environ, **_NO_CALLING_OUT}
    for name in ("CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE"):
        env.pop(name, None)
    return env | {name: str(value) for name, value in settings.items()} | variables


def run(
    env: Mapping[str, str], *command: object, status: int | None = 0
) -> subprocess.CompletedProcess[str]:
    """Run a command with its output captured, and require its exit status unless that is None."""
    result = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert status in (None, result.returncode), (
        f"exit status {result.returncode}\n{result.stdout}{result.stderr}"
    )
    return result


def call(env: Mapping[str, str], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a module-level function in a new process, and return its result.

    The arguments and the result are pickled. If the function raises, this raises an AssertionError
    that quotes the traceback.
    """
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((function, args, kwargs)))
        print(run(env, sys.executable, "-P", "-c", _CALL_FUNCTION, file.name).stdout, end="")
        return pickle.loads(Path(file.name).read_bytes())


def _new_ledger() -> str:
    descriptor, path = tempfile.mkstemp(prefix="null-gpu-ledger-")
    os.close(descriptor)
    atexit.register(Path(path).unlink, missing_ok=True)
    return path


def _prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
