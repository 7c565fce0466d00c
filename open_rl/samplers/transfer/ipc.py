"""Sends weights to an actor on the trainer's own GPU, through memory that both can read."""

import base64
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from open_rl.samplers.transfer.base import (
    SamplerProxy,
    WeightBucket,
    call,
    describe,
    with_first_ready,
)

# Two of the arguments of `rebuild_cuda_tensor` say where torch counts a tensor's readers.
_READER_COUNT = slice(11, 13)


def by_cuda_ipc(sampler: SamplerProxy, buckets: Iterable[WeightBucket], version: int) -> float:
    parts = with_first_ready(in_shared_buffer(buckets))
    call(sampler, "pause")
    for part in parts:
        call(sampler, "load_weights", part)
    return call(sampler, "resume", version)


def in_shared_buffer(buckets: Iterable[WeightBucket]) -> Iterator[dict[str, Any]]:
    """Copy each bucket over the last, so that vLLM opens one handle and not one for each weight.

    vLLM must have read a bucket, or be dead, by the time that the next is asked for.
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
    """Return a handle that does not keep the buffer alive.

    torch frees shared memory only once its reader has closed it, which an actor that is down, or
    dies meanwhile, never does. So the count is released here, and the actor is given none.
    """
    arguments = list(reduce_tensor(buffer)[1])
    torch.UntypedStorage._release_ipc_counter_cuda(*arguments[_READER_COUNT])
    arguments[_READER_COUNT] = b"/open-rl-uncounted", 0
    gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    return base64.b64encode(pickle.dumps({gpu: tuple(arguments)})).decode()


@contextmanager
def _plain_segments() -> Iterator[None]:
    """Suspend the allocator's expandable segments, if the user has turned them on.

    To open one, the actor would need the right to trace the trainer, which containers withhold.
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
