"""Runs Adam with its two moments in the host's memory, for a GPU that cannot hold them."""

import weakref
from itertools import cycle
from typing import Any

import torch
from olmo_core.distributed.utils import get_local_tensor
from torch import Tensor
from torch.optim.adamw import adamw

from open_rl.errors import GpuError

# Weights are updated in slices of this many numbers, so that little of the GPU holds moments.
SLICE = 2**23
# While one stream updates its slice, a second copies moments in and a third copies them out.
STREAMS = 3
_MOMENTS = ("exp_avg", "exp_avg_sq")


def pin(tensor: Tensor) -> None:
    """Lock a tensor's pages, so that the GPU can copy them without the CPU's help.

    `Tensor.pin_memory` would round each size up to a power of two, and so waste gigabytes.
    """
    if not tensor.numel():
        return
    runtime, address = torch.cuda.cudart(), tensor.data_ptr()
    if status := int(runtime.cudaHostRegister(address, tensor.nbytes, 0)):
        raise GpuError(
            f"the host's memory for Adam's moments could not be pinned (CUDA error {status}). "
            "Free some of it, or set trainer.offload_optimizer=false"
        )
    weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, address).atexit = False


class OffloadedAdamW:
    """Takes the steps of an AdamW optimizer whose state is on the host."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._backend = torch.get_device_module(device)
        self._streams = [self._backend.Stream() for _ in range(STREAMS)]
        for state in optimizer.state.values() if device.type == "cuda" else ():
            for name in _MOMENTS:
                pin(get_local_tensor(state[name]))

    @torch.no_grad()
    def step(self) -> None:
        """Return once the host has the new moments, since a checkpoint may read them next."""
        slices: list[tuple[Any, ...]] = [
            (group, *parts)
            for group in self._optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
            for parts in self._slices(parameter)
        ]
        buffers = torch.empty(STREAMS, len(_MOMENTS), SLICE, device=self._device)
        self._backend.synchronize()  # The streams do not wait for the gradients by themselves.
        for (stream, buffer), work in zip(cycle(zip(self._streams, buffers, strict=True)), slices):
            with self._backend.stream(stream):
                _update(buffer, *work)
        self._backend.synchronize()
        for parameter, state in self._optimizer.state.items():
            state["step"] += parameter.grad is not None

    def _slices(self, parameter: Any) -> list[tuple[Any, ...]]:
        state = self._optimizer.state[parameter]
        tensors = (parameter, parameter.grad, *(state[name] for name in _MOMENTS))
        split = (get_local_tensor(tensor).view(-1).split(SLICE) for tensor in tensors)
        return [(float(state["step"]), *parts) for parts in zip(*split, strict=True)]


def _update(
    buffer: Tensor,
    group: dict[str, Any],
    steps_taken: float,
    weight: Tensor,
    gradient: Tensor,
    *moments: Tensor,
) -> None:
    """Update one slice. `buffer` is [2, SLICE] on the device, and holds its moments meanwhile."""
    mean, square = copies = buffer[:, : len(weight)].unbind()
    for copy, moment in zip(copies, moments, strict=True):
        copy.copy_(moment, non_blocking=True)
    step = torch.full((), steps_taken, device=weight.device)
    settings = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
    settings["beta1"], settings["beta2"] = group["betas"]
    adamw([weight], [gradient], [mean], [square], [], [step], fused=True, **settings)
    for copy, moment in zip(copies, moments, strict=True):
        moment.copy_(copy, non_blocking=True)
