"""The built-in surrogate losses. A user's own surrogate has the same form.

Every tensor here has shape [trained tokens]. A surrogate returns the loss of each token, either
alone or with a dict of tensors whose means are logged under `loss/`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Logged = tuple[Tensor, dict[str, Tensor]]


def clip(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> Logged:
    """Return PPO's clipped loss, which is `-min(ratio * A, clip(ratio) * A)` for advantage `A`."""
    # With a negative advantage, PPO puts no upper bound on the ratio. The dual clip adds one.
    bounded = torch.where(
        advantages > 0, ratio.clamp(max=1 + clip_high), ratio.clamp(1 - clip_low, dual_clip)
    )
    return -advantages * bounded, {"clip_fraction": (bounded != ratio) & (advantages != 0)}


def gspo(sequence_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Logged:
    """Return GSPO's loss, which is PPO's with one ratio for all the tokens of an episode."""
    return clip(sequence_ratio, advantages, clip_low, clip_high, None)


def cispo(
    ratio: Tensor, logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Logged:
    """Return CISPO's loss, which clips a token's weight but never removes its gradient."""
    weight = ratio.detach().clamp(1 - clip_low, 1 + clip_high)
    return -advantages * weight * logprobs, {"clip_fraction": (weight != ratio) & (advantages != 0)}


def sapo(ratio: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """Return SAPO's loss, which replaces the clip with a sigmoid gate of sharpness `tau`."""
    tau = torch.where(advantages > 0, ratio.new_full((), tau_positive), tau_negative)
    # The factor 4 / tau gives the gate a slope of 1 at a ratio of 1, as PPO's loss has there.
    return -advantages * torch.sigmoid(tau * (ratio - 1)) * 4 / tau


def reinforce(ratio: Tensor, advantages: Tensor) -> Tensor:
    """Return the importance-weighted policy gradient loss, with no clipping."""
    return -advantages * ratio


def likelihood(logprobs: Tensor) -> Tensor:
    """Return the negative log-likelihood, for supervised training."""
    return -logprobs


SURROGATES: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (clip, gspo, cispo, sapo, reinforce, likelihood)
}
