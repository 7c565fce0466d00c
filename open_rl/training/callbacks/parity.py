"""Stops a run whose trainer and sampler disagree about the same weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import on_rank_zero
from open_rl.errors import ActorError, ParityError
from open_rl.packing.batches import RankBatch

# Rounding gives gaps near 1e-5 in float32, so there the worst token decides. In bfloat16 one
# token in many thousands is far off in a healthy run, so the limit applies to the 98th percentile.
_LIMITS = {"float32": (0.02, 1.0), "bfloat16": (0.5, 0.98)}
# The signed mean gap estimates minus the KL divergence from sampler to trainer. Rounding makes it
# about 0.001. Top-p, top-k or another temperature make it 0.01 or more, with no large gap at all.
_MEAN_LIMIT = 0.005
_STANDARD_ERRORS = 3
# The standard error of fewer tokens is itself too uncertain.
_MIN_TOKENS = 100


@dataclass
class ParityCallback(Callback):
    """Checks the first step of each launch, since only then are all samples of the same weights.

    It also checks a few replies of each restarted actor, which `WeightSyncCallback` brings to it.

    :param max_gap: The largest logprob gap to accept. By default, the precision decides.
    """

    max_gap: float | None = None
    _checked: bool = False

    def pre_optim_step(self) -> None:
        if not self._checked:
            gaps, _, _, positions = self._module.token_gaps()
            self._checked = on_rank_zero(lambda: self._check_first_step(gaps, positions))

    def check_restarted_actor(self, replies: RankBatch) -> None:
        """Raise an ActorError, after which the run saves a checkpoint, if the replies disagree."""
        gaps, _, _, positions = self._module.token_gaps(replies)

        def check() -> None:
            if fault := self._disagreement(gaps, positions):
                raise ActorError(
                    f"a restarted actor disagrees with the trainer about the same weights: {fault} "
                    "None of its samples were used. If the gap is expected, raise "
                    "trainer.max_logprob_gap."
                )

        on_rank_zero(check)

    @property
    def _module(self) -> Any:
        return self.trainer.train_module

    def _check_first_step(self, gaps: np.ndarray, positions: np.ndarray) -> bool:
        """Return whether there was anything to check."""
        if len(gaps) and (fault := self._disagreement(gaps, positions)):
            raise ParityError(
                f"the trainer and the sampler disagree about the same weights at step {self.step}: "
                f"{fault} No update was made. If the gap is expected, raise "
                "trainer.max_logprob_gap."
            )
        return bool(len(gaps))

    def _disagreement(self, gaps: np.ndarray, positions: np.ndarray) -> str | None:
        """Describe how the logprob gaps exceed rounding, if they do."""
        config, precision = self._module.config, self._module.sizing.precision
        default, quantile = _LIMITS[precision]
        # Dividing logits by a low temperature magnifies their rounding.
        magnified = 1 / min(1.0, config.temperature)
        limit = self.max_gap or default * magnified
        if not np.quantile(np.abs(gaps), quantile) <= limit:
            return (
                f"{np.mean(~(np.abs(gaps) <= limit)):.1%} of {len(gaps):,} logprobs differ by more "
                f"than {limit:.3g}, the worst by {np.abs(gaps).max():.3g}. "
                f"{diagnose(gaps, positions, limit)}"
            )
        # The two policies really differ if trained adapters are rounded into the sampler's weights,
        # or if the user has raised the limit, as for an FP8 cache.
        rounds_adapters = config.lora and precision == "bfloat16" and self.step > 1
        if rounds_adapters or limit > default * magnified or len(gaps) < _MIN_TOKENS:
            return None
        return _biased_mean(gaps, _MEAN_LIMIT * magnified)


def _biased_mean(gaps: np.ndarray, limit: float) -> str | None:
    mean, error = gaps.mean(dtype=np.float64), gaps.std(dtype=np.float64) / len(gaps) ** 0.5
    if abs(mean) - _STANDARD_ERRORS * error <= limit:
        return None
    return (
        f"over {len(gaps):,} tokens, the trainer's logprob less the sampler's is {mean:+.3g} on "
        f"average, with a standard error of {error:.2g}, and rounding explains at most "
        f"{limit:.3g}. That points to top-p, top-k, a penalty or another temperature in the "
        "sampler; check actor.vllm_args."
    )


def diagnose(gaps: np.ndarray, positions: np.ndarray, limit: float) -> str:
    """Name the likeliest cause, from the pattern of the gaps (trainer minus sampler)."""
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
