"""Computes logprobs and entropies in chunks, so that no [tokens, vocabulary] tensor is kept.

A chunk is a slice of the vocabulary, not of the tokens, so a pass reads each row of the weight once
and writes each row of its gradient once. The backward pass recomputes each chunk's logits.

Let `z` be one token's logits divided by the temperature. Three numbers describe its softmax:

    top    = max(z)
    mass   = sum(exp(z - top))
    moment = sum((z - top) * exp(z - top))

They give `logprob = z[label] - top - log(mass)` and `entropy = log(mass) - moment / mass`. Each
chunk has its own three numbers, which are rescaled to the overall `top` and added.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from olmo_core.nn.lm_head import LMHead

from open_rl.model.compiling import any_length, compiled_for_any_length
from open_rl.model.constants import CPU_CHUNK_LOGITS, GPU_CHUNK_VOCAB
from open_rl.model.onednn import product
from open_rl.packing.packs import TILE

# A row is one token. On a CPU, more rows mean narrower and so more chunks, and each chunk leaves a
# summary of every row. Rows are taken this many at a time, to keep that memory from being
# quadratic.
_CPU_ROWS = 2048


def _tempered(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """Return the logits divided by the temperature, in at least float32."""
    tempered = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return tempered if temperature == 1 else tempered / temperature


def _summarise(
    logits: torch.Tensor, labels: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, ...]:
    """Return one chunk's top, mass, moment and label logit, each with shape [rows].

    `logits` has shape [rows, chunk], and `labels` counts from the start of the chunk. A label
    outside the chunk gets a logit of 0, so the sum over all chunks is the label's own logit.
    """
    tempered = _tempered(logits, temperature)
    top = tempered.amax(-1)
    shifted = tempered - top[:, None]
    exps = shifted.exp()
    inside = labels.clamp(0, logits.shape[1] - 1)
    chosen = torch.where(inside == labels, tempered.gather(1, inside[:, None])[:, 0], 0)
    return top, exps.sum(-1), shifted.mul_(exps).sum(-1), chosen


def _logit_gradients(
    logits: torch.Tensor,
    labels: torch.Tensor,
    top: torch.Tensor,
    mass: torch.Tensor,
    entropy: torch.Tensor,
    grad_logprob: torch.Tensor,
    grad_entropy: torch.Tensor | None,
    temperature: float,
) -> torch.Tensor:
    """Return the loss's gradient for one chunk's logits [rows, chunk]. Other inputs are [rows]."""
    chosen = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    shifted = _tempered(logits, temperature) - top[:, None]
    # For a logit with probability p, the logprob's derivative is `chosen - p`, and the entropy's is
    # `-p * (log p + entropy)`. `factor` collects everything that multiplies -p.
    factor = grad_logprob[:, None]
    if grad_entropy is not None:
        factor = factor + grad_entropy[:, None] * (shifted + (entropy - mass.log())[:, None])
    gradient = shifted.exp_().mul_(factor / (-temperature * mass[:, None]))
    return gradient.addcmul_(chosen, grad_logprob[:, None] / temperature).to(logits.dtype)


class _Kernels(NamedTuple):
    """The two functions that run on each chunk, either eager or compiled."""

    summarise: Callable[..., tuple[torch.Tensor, ...]] = _summarise
    logit_gradients: Callable[..., torch.Tensor] = _logit_gradients


def _fused(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel whose tensors have shape [rows] or [rows, chunk], for any size of either."""
    compiled = compiled_for_any_length(kernel)

    def marked(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return any_length(value.detach(), *range(value.dim())) if is_tensor else value

    return lambda *arguments: compiled(*map(marked, arguments))


class _ChunkedLogprobs(torch.autograd.Function):
    """Maps hidden [rows, width] and weight [vocabulary, width] to logprobs and entropies [rows]."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        temperature: float,
        kernels: _Kernels,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        summaries = [
            kernels.summarise(
                product(hidden, weight[chunk].to(hidden.dtype)), labels - chunk.start, temperature
            )
            for chunk in _chunks(labels, weight)
        ]
        # Each of these has shape [chunks, rows].
        tops, masses, moments, chosen = map(torch.stack, zip(*summaries, strict=True))
        top = tops.amax(0)
        scales = (tops - top).exp()
        mass = (scales * masses).sum(0)
        entropy = mass.log() - (scales * (moments + (tops - top) * masses)).sum(0) / mass
        ctx.save_for_backward(hidden, weight, labels, top, mass, entropy)
        ctx.temperature, ctx.kernels = temperature, kernels
        # Most losses do not use the entropy. Its gradient then arrives as None, which saves work.
        ctx.set_materialize_grads(False)
        return chosen.sum(0) - top - mass.log(), entropy

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, labels, top, mass, entropy = ctx.saved_tensors
        grad_logprob, grad_entropy = (None if g is None else g.contiguous() for g in gradients)
        grad_logprob = torch.zeros_like(top) if grad_logprob is None else grad_logprob
        per_row = (top, mass, entropy, grad_logprob, grad_entropy, ctx.temperature)
        grad_hidden = torch.zeros_like(hidden, dtype=top.dtype)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for chunk in _chunks(labels, weight):
            part = weight[chunk].to(hidden.dtype)
            gradient = ctx.kernels.logit_gradients(
                product(hidden, part), labels - chunk.start, *per_row
            )
            grad_hidden += product(gradient, part.T)
            if grad_weight is not None:
                grad_weight[chunk] = product(gradient.T, hidden.T)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None


def _chunks(labels: torch.Tensor, weight: torch.Tensor) -> list[slice]:
    """Return the slices into which the vocabulary is split for this many labels."""
    on_cpu = TILE * math.ceil(CPU_CHUNK_LOGITS / max(1, len(labels)) / TILE)
    size = GPU_CHUNK_VOCAB if weight.is_cuda else on_cpu
    return [slice(start, start + size) for start in range(0, len(weight), size)]


class TargetHead(LMHead):
    """A language-model head that returns each label's logprob and entropy, in place of logits."""

    _kernels = _Kernels()

    def fuse_kernels(self) -> None:
        """Compile the work on each chunk's logits, so that it makes fewer passes over memory."""
        self._kernels = _Kernels(*map(_fused, _Kernels()))

    def forward(  # type: ignore[override]
        self,
        hidden: torch.Tensor,
        labels: torch.Tensor,
        temperature: float,
        tied_weight: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logprob of each label and the entropy of its distribution, both [rows].

        `hidden` has shape [rows, hidden size], and row `i` predicts `labels[i]`. `tied_weight` is
        the embedding matrix if the model ties its head to it, and None otherwise.
        """
        assert self.norm is not None
        weight = self.w_out.weight if tied_weight is None else tied_weight
        # torch would compile separate graphs for 0 rows and for 1 row, so those cases run eagerly.
        kernels = self._kernels if len(labels) > 1 else _Kernels()
        hidden = self.norm(hidden)
        if hidden.is_cuda or len(labels) <= _CPU_ROWS:
            return _ChunkedLogprobs.apply(hidden, weight, labels, temperature, kernels)
        parts = [
            _ChunkedLogprobs.apply(rows, weight, own, temperature, kernels)
            for rows, own in zip(hidden.split(_CPU_ROWS), labels.split(_CPU_ROWS), strict=True)
        ]
        logprobs, entropies = map(torch.cat, zip(*parts, strict=True))
        return logprobs, entropies
