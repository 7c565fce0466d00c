"""Compiles a function once for packs of every length."""

from collections.abc import Callable
from typing import Any

import torch


def any_length(tensor: torch.Tensor, *dims: int) -> torch.Tensor:
    """Mark the dimensions that change from pack to pack. All others are compiled as constants."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    return tensor


def compiled_for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    # Inductor chooses this fusion by the number of rows, and would compile anew for short packs.
    return torch.compile(function, dynamic=False, options={"triton.mix_order_reduction": False})
