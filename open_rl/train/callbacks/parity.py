"""Stops a run whose trainer and sampler disagree about the same weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import on_first_rank
from open_rl.errors import ParityError

# Rounding gives gaps near 1e-5 in float32, so there the worst token decides. In bfloat16 one
# token in many thousands is far off in a healthy run, so the limit applies to the 98th percentile.
_LIMITS = {"float32": (0.02, 1.0), "bfloat16": (0.5, 0.98)}


@dataclass
class ParityCallback(Callback):
    """Judges the first step of each launch: only then is every sample from the current weights."""

    max_gap: float | None = None
    _checked: bool = False

    def pre_optim_step(self) -> None:
        if not self._checked:
            module: Any = self.trainer.train_module
            gaps, _, _, positions = module.token_gaps()
            self._checked = on_first_rank(lambda: self._check(module, gaps, positions))

    def _check(self, module: Any, gaps: np.ndarray, positions: np.ndarray) -> bool:
        """Returns whether there was anything to check."""
        limit, quantile = _LIMITS[module.sizing.precision]
        # Dividing logits by a low temperature magnifies their rounding.
        limit = self.max_gap or limit / min(1.0, module.config.rollout.temperature)
        if len(gaps) and not np.quantile(np.abs(gaps), quantile) <= limit:
            raise ParityError(
                f"the trainer and the sampler disagree about the same weights at step {self.step}: "
                f"{np.mean(~(np.abs(gaps) <= limit)):.1%} of {len(gaps):,} logprobs differ by more "
                f"than {limit:.3g}, the worst by {np.abs(gaps).max():.3g}. "
                f"{diagnose(gaps, positions, limit)} No update was made. "
                "If the gap is expected, raise trainer.max_logprob_gap."
            )
        return bool(len(gaps))


def diagnose(gaps: np.ndarray, positions: np.ndarray, limit: float) -> str:
    """The likeliest cause, from the pattern of trainer-less-sampler logprobs."""
    if not np.isfinite(gaps).all():
        return "Some are not finite: the weights hold NaN, or overflow in this precision."
    size = np.abs(gaps)
    first_bad = positions[size > limit].min()
    early = positions < first_bad
    if early.sum() >= 32 and size[early].mean() < size[~early].mean() / 20:
        return (
            f"They agree before position {first_bad}, which points to a sliding window or RoPE "
            "scaling that only one side applies."
        )
    if gaps.max() <= limit / 10:
        return (
            "The sampler is never less sure than the trainer, which points to top-p or top-k in "
            "the sampler, or to a sampler that holds other weights."
        )
    return (
        "The gap is everywhere, which points to other weights, another temperature, a penalty or "
        "quantisation in the sampler; check actor.vllm_args."
    )
