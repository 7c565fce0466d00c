"""Takes weights from the first rank to the sampler, a bucket at a time.

Each sender returns the seconds for which sampling stood still.
"""

import base64
import pickle
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import reduce_tensor

from open_rl.errors import writing

Bucket = dict[str, torch.Tensor]
T = TypeVar("T")


class Remote(Protocol):
    """The sampler's methods, called from the trainer's process."""

    def submit(self, method: str, *args: Any) -> Future[Any]: ...

    def result(self, call: Future[Any]) -> Any: ...


def call(sampler: Remote, method: str, *args: Any) -> Any:
    return sampler.result(sampler.submit(method, *args))


def with_first_ready(parts: Iterable[T]) -> Iterator[T]:
    """Makes the first now, while the sampler still runs."""
    rest = iter(parts)
    return chain(list(islice(rest, 1)), rest)


def describe(bucket: Bucket) -> dict[str, Any]:
    """The fields that vLLM's IPC and NCCL updates have in common."""
    return {
        "names": list(bucket),
        "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in bucket.values()],
        "shapes": [list(weight.shape) for weight in bucket.values()],
    }


def by_file(sampler: Remote, buckets: Iterable[Bucket], version: int, *, folder: Path) -> float:
    paths: list[Path] = []
    try:
        for bucket in buckets:
            # Under a name used before, NFS could show another node the old file.
            paths.append(folder / f"{secrets.token_hex(8)}.safetensors")
            with writing(paths[-1]):
                save_file(bucket, paths[-1])
        call(sampler, "pause")
        call(sampler, "load_weights", {"paths": list(map(str, paths))})
        return call(sampler, "resume", version)
    finally:
        for path in paths:
            path.unlink(missing_ok=True)


def by_cuda_ipc(sampler: Remote, buckets: Iterable[Bucket], version: int) -> float:
    parts = with_first_ready(_in_shared_buffer(buckets))
    call(sampler, "pause")
    for part in parts:
        call(sampler, "load_weights", part)
    paused = call(sampler, "resume", version)
    torch.cuda.ipc_collect()  # vLLM holds the buffer until the update ends.
    return paused


def _in_shared_buffer(buckets: Iterable[Bucket]) -> Iterator[dict[str, Any]]:
    """Each overwrites the last, so that vLLM opens one handle and not one for each weight."""
    gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    buffer = torch.empty(0)
    for bucket in buckets:
        sizes = [weight.nbytes for weight in bucket.values()]
        if len(buffer) < (size := sum(sizes)):
            buffer = next(iter(bucket.values())).new_empty(size, dtype=torch.uint8)
            handle = base64.b64encode(pickle.dumps({gpu: reduce_tensor(buffer)[1]})).decode()
        torch.cat([w.flatten().view(torch.uint8) for w in bucket.values()], out=buffer[:size])
        torch.cuda.synchronize()
        yield describe(bucket) | {"ipc_handles_pickled": handle, "tensor_sizes": sizes}
