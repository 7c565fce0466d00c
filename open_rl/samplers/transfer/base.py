"""Takes weights from the first rank to the sampler, a bucket at a time.

Each sender returns the seconds for which sampling stood still.
"""

import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file

from open_rl.errors import writing

WeightBucket = dict[str, torch.Tensor]


class SamplerProxy(Protocol):
    """The sampler's methods, called from the trainer's process."""

    def submit(self, method: str, *args: Any) -> Future[Any]: ...

    def result(self, call: Future[Any]) -> Any: ...


def call(sampler: SamplerProxy, method: str, *args: Any) -> Any:
    return sampler.result(sampler.submit(method, *args))


def with_first_ready[T](parts: Iterable[T]) -> Iterator[T]:
    """Makes the first now, while the sampler still runs."""
    rest = iter(parts)
    return chain(list(islice(rest, 1)), rest)


def describe(bucket: WeightBucket) -> dict[str, Any]:
    """The fields that vLLM's IPC and NCCL updates have in common."""
    return {
        "names": list(bucket),
        "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in bucket.values()],
        "shapes": [list(weight.shape) for weight in bucket.values()],
    }


def by_file(
    sampler: SamplerProxy, buckets: Iterable[WeightBucket], version: int, *, folder: Path
) -> float:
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
