"""What all senders of weights have in common, and the sender that goes through files."""

import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file

from open_rl.errors import writing

# A bucket holds the weights of a few layers, by their Hugging Face names.
WeightBucket = dict[str, torch.Tensor]


class SamplerProxy(Protocol):
    """Calls the methods of a sampler that lives in another process."""

    def submit(self, method: str, *args: Any) -> Future[Any]:
        """Start a call to one of the sampler's methods, and return at once."""

    def result(self, call: Future[Any]) -> Any:
        """Wait for a future, and return its value."""


def call(sampler: SamplerProxy, method: str, *args: Any) -> Any:
    """Call one of the sampler's methods, and wait for its result."""
    return sampler.result(sampler.submit(method, *args))


def with_first_ready[T](parts: Iterable[T]) -> Iterator[T]:
    """Compute the first item now, and return an iterator over all the items.

    A sender calls this before it pauses the sampler, which makes the pause shorter.
    """
    rest = iter(parts)
    return chain(list(islice(rest, 1)), rest)


def describe(bucket: WeightBucket) -> dict[str, Any]:
    """Return a bucket's names, dtypes and shapes, as vLLM's IPC and NCCL updates expect them."""
    return {
        "names": list(bucket),
        "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in bucket.values()],
        "shapes": [list(weight.shape) for weight in bucket.values()],
    }


def send_update(sampler: SamplerProxy, parts: Iterable[dict[str, Any]], version: int) -> float:
    """Pause the sampler, have it load each part in turn, and return the seconds that it paused."""
    parts = with_first_ready(parts)
    call(sampler, "pause")
    for part in parts:
        call(sampler, "load_weights", part)
    return call(sampler, "resume", version)


def by_file(
    sampler: SamplerProxy, buckets: Iterable[WeightBucket], version: int, *, folder: Path
) -> float:
    """Send weights as safetensors files in `folder`, and return the seconds that sampling paused.

    The files are all written before the sampler pauses, and are deleted afterwards.
    """
    paths: list[Path] = []
    try:
        for bucket in buckets:
            # Each file gets a new name. With a reused name, NFS could serve a node the old file.
            paths.append(folder / f"{secrets.token_hex(8)}.safetensors")
            with writing(paths[-1]):
                save_file(bucket, paths[-1])
        return send_update(sampler, [{"paths": list(map(str, paths))}], version)
    finally:
        for path in paths:
            path.unlink(missing_ok=True)
