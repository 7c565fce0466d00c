"""Sends weights to an actor on the trainer's own GPU, through GPU memory that both can read."""

import base64
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from open_rl.samplers.transfer.base import SamplerProxy, WeightBucket, describe, send_update

# These two arguments of `rebuild_cuda_tensor` locate torch's count of a shared tensor's readers.
_READER_COUNT = slice(11, 13)


def by_cuda_ipc(sampler: SamplerProxy, buckets: Iterable[WeightBucket], version: int) -> float:
    """Send weights through a shared buffer, and return the seconds for which sampling paused."""
    return send_update(sampler, in_shared_buffer(buckets), version)


def in_shared_buffer(buckets: Iterable[WeightBucket]) -> Iterator[dict[str, Any]]:
    """Copy each bucket into one shared buffer, and yield the update that tells vLLM to read it.

    With one buffer, vLLM opens a single IPC handle and not one for each weight. Each bucket
    overwrites the previous one, so vLLM must have read a bucket, or have died, before the next is
    requested.
    """
    buffer = torch.empty(0)
    for bucket in buckets:
        sizes = [weight.nbytes for weight in bucket.values()]
        if len(buffer) < (size := sum(sizes)):
            with _plain_segments():
                buffer = next(iter(bucket.values())).new_empty(size, dtype=torch.uint8)
            handle = _uncounted_handle(buffer)
        torch.cat([w.flatten().view(torch.uint8) for w in bucket.values()], out=buffer[:size])
        torch.cuda.synchronize()
        yield describe(bucket) | {"ipc_handles_pickled": handle, "tensor_sizes": sizes}


def _uncounted_handle(buffer: torch.Tensor) -> str:
    """Return a pickled IPC handle that does not keep the buffer alive.

    torch frees shared memory only after its reader has closed it, and an actor that is down or dies
    during the update never does that. So this function releases torch's count of readers at once,
    and gives the actor a dummy counter.
    """
    arguments = list(reduce_tensor(buffer)[1])
    torch.UntypedStorage._release_ipc_counter_cuda(*arguments[_READER_COUNT])
    arguments[_READER_COUNT] = b"/open-rl-uncounted", 0
    gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    return base64.b64encode(pickle.dumps({gpu: tuple(arguments)})).decode()


@contextmanager
def _plain_segments() -> Iterator[None]:
    """Suspend the allocator's expandable segments, if the user has turned them on.

    To open an expandable segment, the actor would need ptrace permission on the trainer, which
    containers usually withhold.
    """
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if not settings["expandable_segments"]:
        yield
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings["PYTORCH_CUDA_ALLOC_CONF"])
