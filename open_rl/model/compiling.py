"""Compiles a function once for packs of every length."""

from collections.abc import Callable
from typing import Any

import torch


def any_length(tensor: torch.Tensor, *dims: int) -> torch.Tensor:
    """Mark the dimensions that vary between packs as dynamic, and return the same tensor."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    return tensor


def compiled_for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function. Every dimension that `any_length` did not mark becomes a constant."""
    # Inductor chooses this fusion by the number of rows, so a short pack would cause a recompile.
    return torch.compile(function, dynamic=False, options={"triton.mix_order_reduction": False})
