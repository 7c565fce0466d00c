"""Computes a loss for each trained token, and the weights that turn their sum into a mean.

    loss = correction * surrogate(ratio, advantage) + kl_coef * KL - entropy_coef * entropy

Three policies appear here. The *sampler* drew the tokens, the *policy* is being trained, and the
*old* policy is the one in the denominator of the ratio. With `ratio_to: trainer`, the old policy is
the trainer before the step's first update, and the correction is the importance weight of the old
policy to the sampler. With `ratio_to: sampler`, the old policy is the sampler, so the ratio is
itself the importance weight.
"""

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

# This cap keeps the exp() of a log-ratio, and the square of its gradient, finite in float32.
_MAX_LOG_RATIO = 20.0
# A surrogate may take these fields of `Tokens` as arguments.
_TOKEN_INPUTS = ("logprobs", "old_logprobs", "sampler_logprobs", "entropy", "lengths")
_RESERVED_METRICS = {"total", "policy", "kl", "teacher_kl", "entropy", "capped_fraction"}

# Each estimator of the KL to the reference model takes `log_q`, the reference's logprob minus the
# policy's, and `weight`, the policy's probability over the sampler's after any cap or mask. The
# weight has the policy's gradient, without which the gradient of k1 would average to 0.
_KL_ESTIMATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "k1": lambda log_q, weight: -log_q * weight,
    "k2": lambda log_q, _: log_q.square() / 2,
    "k3": lambda log_q, _: log_q.expm1() - log_q,
    "weighted_k3": lambda log_q, weight: (log_q.expm1() - log_q) * weight,
}


@dataclass
class Tokens:
    """The inputs of the loss for one pack. Tensors have shape [trained tokens] unless noted."""

    # These two come from the policy, and are the only fields with a gradient.
    logprobs: Tensor
    entropy: Tensor
    sampler_logprobs: Tensor
    # The logprobs of the old policy, which is the denominator of the ratio.
    old_logprobs: Tensor
    advantages: Tensor
    # The number of trained tokens in each token's episode, over all packs.
    lengths: Tensor
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    # If `Loss.by_sequence` is true, this is `log_ratios` summed over each token's entire episode.
    episode_log_ratios: Tensor | None = None

    @cached_property
    def log_ratios(self) -> Tensor:
        """Detached log(policy / old) and log(old / sampler), with shape [trained tokens, 2]."""
        old = self.old_logprobs
        return torch.stack([self.logprobs.detach() - old, old - self.sampler_logprobs], dim=1)


class Loss:
    """The loss of an objective. The "constant" normaliser divides by `max_tokens`."""

    def __init__(
        self, objective: ObjectiveConfig, max_tokens: int, teacher_coef: float = 0.0
    ) -> None:
        self._objective, self._max_tokens, self._teacher_coef = objective, max_tokens, teacher_coef
        inputs = ("ratio", "sequence_ratio", "advantages", *_TOKEN_INPUTS)
        self.surrogate = ObjectiveFunction(objective, "surrogate", SURROGATES, inputs, ConfigError)
        # Whether the loss needs ratios of entire episodes, and so `Tokens.episode_log_ratios`.
        self.by_sequence = (
            "sequence_ratio" in self.surrogate.takes or objective.correction_level == "sequence"
        )

    def episode_weights(self, token_counts: np.ndarray) -> np.ndarray:
        """Return the weight that each token of an episode has in an update's loss.

        `token_counts` and the result have shape [episodes]. The counts cover all packs and ranks,
        so the gradient does not depend on how the episodes were packed.
        """
        trained = token_counts > 0
        divisors = {
            "token": token_counts.sum(),
            "sample": token_counts * trained.sum(),
            "constant": self._max_tokens * trained.sum(),
        }
        return trained / np.maximum(divisors[self._objective.normaliser], 1)

    def __call__(self, tokens: Tokens) -> dict[str, Tensor]:
        """Return each token's loss before the normaliser under "total", and each metric by name."""
        objective, logprobs = self._objective, tokens.logprobs
        terms, advantages = {"entropy": tokens.entropy}, tokens.advantages
        if tokens.teacher_logprobs is not None:
            # Distillation treats each token's reverse KL to the teacher as a negative advantage.
            terms["teacher_kl"] = logprobs.detach() - tokens.teacher_logprobs
            advantages = advantages - self._teacher_coef * terms["teacher_kl"]

        # `one` equals 1 and has the gradient of the logprob. A detached ratio times `one` has the
        # value and the gradient of the real ratio, and keeps a gradient when its value is capped.
        one = (logprobs - logprobs.detach()).exp()
        ratio = _exp(tokens.log_ratios[:, 0], objective.max_ratio) * one
        inputs = {"ratio": ratio, "advantages": advantages}
        if (sums := tokens.episode_log_ratios) is not None:
            # The sequence ratio is the geometric mean of the episode's token ratios, as in GSPO.
            inputs["sequence_ratio"] = _exp(sums[:, 0] / tokens.lengths, objective.max_ratio) * one
        loss, logged = self._call_surrogate(inputs | {n: getattr(tokens, n) for n in _TOKEN_INPUTS})
        terms |= logged

        if objective.name == "sft":
            # Demonstrations were not sampled, so they need no importance weight.
            ratio = one
        else:
            factor, limited = self._correction(tokens)
            loss, ratio = loss * factor, ratio * factor
            clipped = logged.get("clip_fraction", torch.zeros_like(limited))
            terms["capped_fraction"] = limited & (clipped == 0)
        # The importance weight makes this metric the policy's KL, and not the sampler's.
        if "teacher_kl" in terms:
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
        """Return each token's off-policy factor, and whether its weight is outside the bounds."""
        objective, log_ratios = self._objective, tokens.log_ratios
        if objective.correction_level == "sequence":
            assert tokens.episode_log_ratios is not None
            log_ratios = tokens.episode_log_ratios
        # A ratio to the sampler is already the importance weight, and `max_ratio` has capped it.
        # In that case the factor is 1, or 0 where the token is masked.
        in_ratio, cap = objective.ratio_to == "sampler", objective.max_importance_weight
        weight = _exp(log_ratios[:, 0 if in_ratio else 1])
        outside = (weight > (cap or torch.inf)) | (weight < objective.min_importance_weight)
        factor = torch.ones_like(weight) if in_ratio else weight.clamp(max=cap or torch.inf)
        return factor * ~outside if objective.correction == "mask" else factor, outside

    def _call_surrogate(self, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the surrogate's loss and the tensors that it logs, after checking their shapes."""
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
    """Return the ratio for a log-ratio, kept finite and no greater than `cap`."""
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp().clamp(max=cap or torch.inf)
