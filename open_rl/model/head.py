"""Logprobs of chosen tokens, in chunks, so that no [tokens, vocabulary] tensor is kept."""

from typing import Any

import torch
from olmo_core.nn.lm_head import LMHead

from open_rl.model import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS


def _widen(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return wide if temperature == 1 else wide / temperature


def _read_logits(
    logits: torch.Tensor, labels: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    logprobs = _widen(logits, temperature).log_softmax(-1)
    return logprobs.gather(1, labels[:, None])[:, 0], -logprobs.exp().mul_(logprobs).sum(-1)


def _logit_gradients(
    logits: torch.Tensor, labels: torch.Tensor, upstream: torch.Tensor, temperature: float
) -> torch.Tensor:
    chosen = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    probs = _widen(logits, temperature).softmax(-1)
    return (
        torch.where(chosen, 1 - probs, -probs)
        .mul_(upstream[:, None] / temperature)
        .to(logits.dtype)
    )


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        temperature: float,
        head: "TargetHead",
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.temperature, ctx.head = temperature, head
        wide = torch.promote_types(hidden.dtype, torch.float32)
        logprobs, entropy = (hidden.new_empty(len(labels), dtype=wide) for _ in range(2))
        weight = weight.to(hidden.dtype)
        for rows in _chunks(labels, weight):
            logits = hidden[rows] @ weight.T
            logprobs[rows], entropy[rows] = head.read_logits(logits, labels[rows], temperature)
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        upstream = gradients[0]
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight, dtype=upstream.dtype)
        weight = weight.to(hidden.dtype)
        for rows in _chunks(labels, weight):
            logits = hidden[rows] @ weight.T
            gradient = ctx.head.logit_gradients(
                logits, labels[rows], upstream[rows], ctx.temperature
            )
            hidden_gradient[rows] = gradient @ weight
            if gradient.dtype == weight_gradient.dtype:
                weight_gradient.addmm_(gradient.T, hidden[rows])
            else:
                weight_gradient += gradient.T @ hidden[rows]
        return hidden_gradient, weight_gradient, None, None, None


def _chunks(labels: torch.Tensor, weight: torch.Tensor) -> list[slice]:
    size = max(128, (GPU_CHUNK_LOGITS if weight.is_cuda else CPU_CHUNK_LOGITS) // len(weight))
    return [slice(start, start + size) for start in range(0, len(labels), size)]


class TargetHead(LMHead):
    """Returns the logprob of each label, and the entropy there, in place of logits."""

    read_logits = staticmethod(_read_logits)
    logit_gradients = staticmethod(_logit_gradients)

    def fuse_kernels(self) -> None:
        self.read_logits = torch.compile(_read_logits, dynamic=True)
        self.logit_gradients = torch.compile(_logit_gradients, dynamic=True)

    def forward(  # type: ignore[override]
        self,
        hidden: torch.Tensor,
        labels: torch.Tensor,
        temperature: float,
        tied_weight: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.norm is not None
        weight = self.w_out.weight if tied_weight is None else tied_weight
        return _ChunkedLogprobs.apply(self.norm(hidden), weight, labels, temperature, self)
