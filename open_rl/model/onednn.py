"""Runs float32 matrix products on a CPU through oneDNN.

torch's default library for them, MKL, does not use AVX-512 on AMD processors.
"""

import os
from typing import Any

import torch
from torch import nn
from torch.backends.cpu import get_cpu_capability

_USEFUL = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"
# oneDNN builds a kernel for each new shape, which costs more than it saves on a small product.
_MIN_MULTIPLICATIONS = 2**21
# By default, torch and oneDNN each cache the kernels of 1,024 shapes, which takes 700 MiB. Packs
# seldom repeat a shape, so much smaller caches do as well.
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")


def product(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return `rows @ columns.T`, for shapes [..., k] and [n, k]. It may have no backward pass."""
    suits = _USEFUL and rows.is_cpu and rows.dtype == torch.float32
    if suits and rows.numel() * len(columns) >= _MIN_MULTIPLICATIONS:
        return torch.ops.mkldnn._linear_pointwise(rows, columns, None, "none", [], "")
    return rows @ columns.T


class _Product(torch.autograd.Function):
    """`product` with a backward pass, which uses `product` too."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # Only the weight's gradient needs the inputs, so a frozen layer does not keep them.
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), (grad_out,), grad_weight = ctx.saved_tensors, gradients, None
        if ctx.needs_input_grad[1]:
            grad_weight = product(grad_out.flatten(0, -2).T, inputs.flatten(0, -2).T)
        return product(grad_out, weight.T), grad_weight


class _Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        multiply = _Product.apply if torch.is_grad_enabled() else product
        outputs = multiply(inputs, self.weight)
        return outputs if self.bias is None else outputs + self.bias


def use_onednn(model: nn.Module) -> None:
    """Replace each linear layer of a model with one that uses oneDNN and the same parameters."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, _Linear(module))
