"""Puts weights where a sampler in another process can read them."""

import base64
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import reduce_tensor


@contextmanager
def by_file(weights: Mapping[str, torch.Tensor], folder: Path) -> Iterator[dict[str, Any]]:
    path = folder / "weights.safetensors"
    try:
        save_file(dict(weights), path)
        yield {"path": str(path)}
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def by_cuda_ipc(weights: Mapping[str, torch.Tensor]) -> Iterator[dict[str, Any]]:
    """The fields of vLLM's `IPCWeightTransferUpdateInfo`. The tensors must outlive the update."""
    torch.cuda.synchronize()  # So that generation does not pause while casts finish.
    gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    handles = [{gpu: reduce_tensor(weight)[1]} for weight in weights.values()]
    yield {
        "names": list(weights),
        "dtype_names": [str(weight.dtype).removeprefix("torch.") for weight in weights.values()],
        "shapes": [list(weight.shape) for weight in weights.values()],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
    }
    torch.cuda.ipc_collect()
