"""The loss: a value for each token, and a weight for each episode that makes their sum a mean."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from open_rl.config.objective import ObjectiveConfig
from open_rl.errors import ConfigError
from open_rl.objective.function import ObjectiveFunction
from open_rl.objective.surrogates import SURROGATES

# Keeps exp() of a log-ratio, and the square of its gradient, finite in float32.
_MAX_LOG_RATIO = 20.0
_TOKEN_INPUTS = ("logprobs", "old_logprobs", "sampler_logprobs", "entropy", "lengths")
_RESERVED_METRICS = {"total", "policy", "kl", "teacher_kl", "entropy", "capped_fraction"}

# Of the starting model's logprob less the policy's, and the token's importance weight. The weight
# carries the gradient of the sampling itself, without which that of k1 would average to 0.
_KL_ESTIMATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "k1": lambda log_q, weight: -log_q * weight,
    "k2": lambda log_q, _: log_q.square() / 2,
    "k3": lambda log_q, _: log_q.expm1() - log_q,
    "weighted_k3": lambda log_q, weight: (log_q.expm1() - log_q) * weight,
}


@dataclass
class Tokens:
    """One entry for each trained token of a pack. Only the first two have a gradient."""

    logprobs: Tensor
    entropy: Tensor
    sampler_logprobs: Tensor
    # What the ratio is taken to: the sampler's, or the trainer's before the step's first update.
    old_logprobs: Tensor
    advantages: Tensor
    # How many trained tokens the whole episode has.
    lengths: Tensor
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    # `log_ratios` summed over the whole episode, if the loss is `by_sequence`.
    episode_log_ratios: Tensor | None = None

    @cached_property
    def log_ratios(self) -> Tensor:
        """Two columns: of the policy to the old one, and of the old one to the sampler."""
        old = self.old_logprobs
        return torch.stack([self.logprobs.detach() - old, old - self.sampler_logprobs], dim=1)


class Loss:
    def __init__(
        self, objective: ObjectiveConfig, max_tokens: int, teacher_coef: float = 0.0
    ) -> None:
        self._objective, self._max_tokens, self._teacher_coef = objective, max_tokens, teacher_coef
        inputs = ("ratio", "sequence_ratio", "advantages", *_TOKEN_INPUTS)
        self.surrogate = ObjectiveFunction(objective, "surrogate", SURROGATES, inputs, ConfigError)
        self.by_sequence = (
            "sequence_ratio" in self.surrogate.takes or objective.correction_level == "sequence"
        )

    def episode_weights(self, token_counts: np.ndarray) -> np.ndarray:
        """The weight of each token of each episode, in an update that trains these counts."""
        trained = token_counts > 0
        divisors = {
            "token": token_counts.sum(),
            "sample": token_counts * trained.sum(),
            "constant": self._max_tokens * trained.sum(),
        }
        return trained / np.maximum(divisors[self._objective.normaliser], 1)

    def __call__(self, tokens: Tokens) -> dict[str, Tensor]:
        """The loss of each token under `total`, and the rest under their metric names."""
        objective, logprobs = self._objective, tokens.logprobs
        terms, advantages = {"entropy": tokens.entropy}, tokens.advantages
        if tokens.teacher_logprobs is not None:
            terms["teacher_kl"] = logprobs.detach() - tokens.teacher_logprobs
            advantages = advantages - self._teacher_coef * terms["teacher_kl"]

        # Equal to 1, with the gradient of a ratio. So a ratio's size can be limited apart from it.
        one = (logprobs - logprobs.detach()).exp()
        ratio = _exp(tokens.log_ratios[:, 0], objective.max_ratio) * one
        inputs = {"ratio": ratio, "advantages": advantages}
        if (sums := tokens.episode_log_ratios) is not None:
            inputs["sequence_ratio"] = _exp(sums[:, 0] / tokens.lengths, objective.max_ratio) * one
        loss, logged = self._call_surrogate(inputs | {n: getattr(tokens, n) for n in _TOKEN_INPUTS})
        terms |= logged

        if objective.name == "sft":
            ratio = one
        else:
            factor, limited = self._correction(tokens)
            loss, ratio = loss * factor, ratio * factor
            clipped = logged.get("clip_fraction", torch.zeros_like(limited))
            terms["capped_fraction"] = limited & (clipped == 0)
        if "teacher_kl" in terms:  # Of the policy, though another drew the samples.
            terms["teacher_kl"] = terms["teacher_kl"] * ratio.detach()
        terms["policy"] = loss
        if tokens.reference_logprobs is not None:
            log_q = (tokens.reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
            terms["kl"] = _KL_ESTIMATORS[objective.kl_estimator](log_q, ratio)
            loss = loss + objective.kl_coef * terms["kl"]
        if objective.entropy_coef:
            loss = loss - objective.entropy_coef * tokens.entropy
        return terms | {"total": loss}

    def _correction(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The factor for samples of another policy, and where its bounds apply."""
        objective, log_ratios = self._objective, tokens.log_ratios
        if objective.correction_level == "sequence":
            assert tokens.episode_log_ratios is not None
            log_ratios = tokens.episode_log_ratios
        # A ratio to the sampler is the importance weight, and has been truncated already.
        in_ratio, cap = objective.ratio_to == "sampler", objective.max_importance_weight
        weight = _exp(log_ratios[:, 0 if in_ratio else 1])
        outside = (weight > (cap or torch.inf)) | (weight < objective.min_importance_weight)
        factor = torch.ones_like(weight) if in_ratio else weight.clamp(max=cap or torch.inf)
        return factor * ~outside if objective.correction == "mask" else factor, outside

    def _call_surrogate(self, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        result = self.surrogate(**inputs)
        loss, logged = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        values = [loss, *logged.values()] if isinstance(logged, dict) else [None]
        if any(not isinstance(v, Tensor) or v.shape != inputs["ratio"].shape for v in values):
            raise self.surrogate.fault(
                "must return a tensor with a loss for each token, alone or with a dict of such "
                "tensors to log. The normaliser takes their mean"
            )
        if taken := logged.keys() & _RESERVED_METRICS:
            raise self.surrogate.fault(f"logs {min(taken)}, but that name is taken")
        return loss, logged


def _exp(log_ratio: Tensor, cap: float | None = None) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp().clamp(max=cap or torch.inf)
