"""The loss of each trained token. A user's own function has the same form.

Each returns a tensor like its inputs, alone or with more such tensors to log under `loss/`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Logged = tuple[Tensor, dict[str, Tensor]]


def clip(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> Logged:
    """PPO's: a token that has moved far enough the way its advantage points gets no gradient."""
    # A negative advantage has no bound of its own on a rising ratio, but for the dual clip.
    bounded = torch.where(
        advantages > 0, ratio.clamp(max=1 + clip_high), ratio.clamp(1 - clip_low, dual_clip)
    )
    return -advantages * bounded, {"clip_fraction": (bounded != ratio) & (advantages != 0)}


def gspo(sequence_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Logged:
    """Clips whole samples."""
    return clip(sequence_ratio, advantages, clip_low, clip_high, None)


def cispo(
    ratio: Tensor, logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Logged:
    """Clips the weight of a token, which keeps its gradient."""
    weight = ratio.detach().clamp(1 - clip_low, 1 + clip_high)
    return -advantages * weight * logprobs, {"clip_fraction": (weight != ratio) & (advantages != 0)}


def sapo(ratio: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """A soft gate, with a slope of 1 at a ratio of 1."""
    tau = torch.where(advantages > 0, ratio.new_full((), tau_positive), tau_negative)
    return -advantages * torch.sigmoid(tau * (ratio - 1)) * 4 / tau


def reinforce(ratio: Tensor, advantages: Tensor) -> Tensor:
    return -advantages * ratio


def likelihood(logprobs: Tensor) -> Tensor:
    return -logprobs


SURROGATES: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (clip, gspo, cispo, sapo, reinforce, likelihood)
}
