"""The loss: a value per token, and a weight per episode that makes their sum a mean."""

import numpy as np
import torch

from open_rl.config import ObjectiveConfig

# Keeps exp() of a log-ratio, and the square of its gradient, finite in float32.
_MAX_LOG_RATIO = 20.0


def episode_weights(token_counts: np.ndarray, normaliser: str) -> np.ndarray:
    """The weight of each token of each episode. Over a whole step, the weights sum to 1."""
    trained = token_counts > 0
    if normaliser == "token":
        return trained / max(token_counts.sum(), 1)
    return trained / np.maximum(token_counts * trained.sum(), 1)


def token_losses(
    config: ObjectiveConfig,
    logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    reference_logprobs: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    """The loss of each token under `total`, and its parts under their metric names."""
    if config.name == "sft":
        losses = {"policy": -logprobs}
    else:
        losses = _clipped_surrogate(config, logprobs, sampler_logprobs, advantages)
    losses["total"] = losses["policy"]
    if reference_logprobs is not None:
        drift = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
        losses["kl"] = drift.expm1() - drift
        losses["total"] = losses["policy"] + config.kl_coef * losses["kl"]
    return losses


def _clipped_surrogate(
    config: ObjectiveConfig,
    logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    advantages: torch.Tensor,
) -> dict[str, torch.Tensor]:
    # The ratio is taken against the sampler itself, so one weight corrects for both stale
    # weights and numerical differences. Capping limits its size but keeps its gradient.
    weight = (logprobs.detach() - sampler_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    capped_weight = weight.clamp(max=config.max_importance_weight or torch.inf)
    ratio = capped_weight * (logprobs - logprobs.detach()).exp()
    clipped = torch.where(
        advantages > 0, weight > 1 + config.clip_high, weight < 1 - config.clip_low
    )
    bound = weight.clamp(1 - config.clip_low, 1 + config.clip_high)
    return {
        "policy": -advantages * torch.where(clipped, bound, ratio),
        "clip_fraction": clipped & (advantages != 0),
        "capped_fraction": (capped_weight < weight) & ~clipped,
    }
