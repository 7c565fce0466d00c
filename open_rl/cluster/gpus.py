"""Refuses a GPU machine that cannot train, before a library fails on it with a traceback."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import warnings

import torch

from open_rl.config import Config
from open_rl.errors import GpuError

# Ampere is the first generation that computes in bfloat16.
_LEAST_CAPABILITY = (8, 0)
_ON_THE_CPU = "To train on the CPU instead, set resources.gpus_per_node=0"


def require_usable_gpus(config: Config) -> None:
    """Check the GPUs that this config would use on this machine, if there are any."""
    wanted, visible = config.resources.gpus_per_node, torch.cuda.device_count()
    if count := visible if wanted is None else min(wanted, visible):
        require_driver()
        require_bfloat16(count)
        uses_vllm = config.sampler and config.sampler.backend != "embedded"
        if uses_vllm or config.trainer.compile is not False:
            require_compiler()


def require_driver() -> None:
    """Raise GpuError unless CUDA starts with the installed driver."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        major = str(torch.version.cuda).partition(".")[0]
        version = " (580 or newer)" if major == "13" else ""
        raise GpuError(
            f"CUDA does not start: {str(error).split('. ')[0]}. This torch needs an NVIDIA driver "
            f"for CUDA {major}{version}, and `nvidia-smi` shows yours. Update it or, on a "
            f"data-centre card, install NVIDIA's cuda-compat package. {_ON_THE_CPU}"
        ) from None


def require_bfloat16(count: int) -> None:
    """Raise GpuError unless each of the first `count` GPUs can compute in bfloat16."""
    for index in range(count):
        if (found := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
            raise GpuError(
                f"GPU {index} is a {torch.cuda.get_device_name(index)}, of compute capability "
                f"{found[0]}.{found[1]}, which has no bfloat16. Training needs 8.0 or newer, such "
                "as an A10, A100, L4, RTX 3060 or H100. Choose such cards with "
                f"CUDA_VISIBLE_DEVICES. {_ON_THE_CPU}"
            )


def require_compiler() -> str:
    """Return the C compiler, or raise GpuError if it cannot compile against Python's headers.

    Triton launches its kernels through small Python modules, which it compiles at run time.
    """
    python = f"python{sysconfig.get_python_version()}"
    remedy = f"`apt install gcc {python}-dev` or `dnf install gcc {python}-devel`, or set CC"
    name = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    command = [name, "-fsyntax-only", "-xc", f"-I{sysconfig.get_config_var('INCLUDEPY')}", "-"]
    try:
        done = subprocess.run(command, input="#include <Python.h>", capture_output=True, text=True)
    except OSError as error:
        raise GpuError(
            f"Triton needs a C compiler to run GPU kernels, and {shlex.quote(name)} does not start "
            f"({error.strerror}). Install one with {remedy}"
        ) from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise GpuError(
            f"Triton needs a C compiler and Python's headers to run GPU kernels, and {name} says: "
            f"{cause}. Install them with {remedy}"
        )
    return name
