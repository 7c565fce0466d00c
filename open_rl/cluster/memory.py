"""Keeps the trainer within its share of a GPU, and says what to change if memory runs out."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from open_rl.cluster.ranks import is_rank_zero
from open_rl.errors import GpuMemoryError, says_out_of_gpu_memory

log = logging.getLogger(__name__)

GIB = 2**30


def free_host_bytes() -> int:
    """Return the free memory of the host, within the limit of a Slurm job or a container."""
    limits = [psutil.virtual_memory().available]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20 or limits[0])
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def limit_gpu_memory(limit: int | None) -> None:
    """Cap rank 0's allocator at `limit` bytes, or it would cache memory that the actor needs."""
    if limit and is_rank_zero():
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Replace CUDA's out-of-memory errors with a GpuMemoryError that names settings to change."""
    try:
        yield
    except RuntimeError as error:
        if not says_out_of_gpu_memory(str(error)):
            raise
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved()
        allowed = min(held + free, torch.cuda.get_per_process_memory_fraction() * total)
        log.info("The GPU's memory ran out:\n%s", torch.cuda.memory_summary(abbreviated=True))
        raise GpuMemoryError(
            f"the trainer ran out of GPU memory. It can use {allowed / GIB:.1f} of the GPU's "
            f"{total / GIB:.1f} GiB. Lower trainer.pack_length, or set "
            "trainer.activation_checkpointing=true or trainer.offload_optimizer=true. If the actor "
            "shares the GPU, lower actor.kv_cache_gib. `open-rl doctor CONFIG` measures a "
            "config's largest step"
        ) from None
