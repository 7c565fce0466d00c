"""Checks the trainer's bfloat16 kernels against float32 references that run on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from olmo_core.nn.layer_norm import LayerNormConfig, LayerNormType
from torch import Tensor

from open_rl.doctor.verdict import require_within
from open_rl.model.attention import FlexKernel, SdpaKernel
from open_rl.model.compiling import any_length, compiled_for_any_length
from open_rl.model.head import TargetHead
from open_rl.packing.packs import pack_sequences
from open_rl.types import Episode

# Rounding to bfloat16 gives relative errors of about 0.003, and of 0.01 after the head's softmax.
_LIMIT = 0.03
_CPU, _GPU = torch.device("cpu"), torch.device("cuda")


def check_attention() -> str:
    """Compare FlexAttention with SDPA on packs whose replies share their prompts.

    The check covers two pack lengths, with and without a sliding window.
    """
    torch.manual_seed(0)
    flex = compiled_for_any_length(lambda kernel, q, k, v: kernel(q, k, v))
    rng, errors = np.random.default_rng(0), []
    prompts = rng.integers(99, size=290), rng.integers(99, size=7)
    for window in (None, 300):
        for replies in ((300, 41, 530), (130, 2)):
            episodes = [
                Episode(p, rng.integers(99, size=n), np.zeros(n)) for p in prompts for n in replies
            ]
            (pack,) = pack_sequences(episodes, 4096, pad=True)
            # q, k, v and the output's gradient each have shape [1, tokens, heads, 128].
            *inputs, upstream = (
                torch.randn(1, len(pack.input_ids), heads, 128).bfloat16() for heads in (4, 2, 2, 4)
            )
            wide = [tensor.float().requires_grad_() for tensor in inputs]
            ours = [any_length(tensor.to(_GPU).requires_grad_(), 1) for tensor in inputs]
            expected = _with_gradients(SdpaKernel(pack, window, _CPU)(*wide), wide, upstream)
            found = _with_gradients(flex(FlexKernel(pack, window, _GPU), *ours), ours, upstream)
            errors.append(list(map(_relative_error, found, expected)))
    worst = dict(zip(("output", "dq", "dk", "dv"), np.max(errors, axis=0), strict=True))
    return require_within(worst, _LIMIT, "FlexAttention's relative error against SDPA")


def check_head() -> str:
    """Compare the chunked bfloat16 head with one float32 softmax over the full vocabulary."""
    torch.manual_seed(0)
    device = _GPU if torch.cuda.device_count() else _CPU
    rows, width, vocab_size, temperature = 300, 256, 20_000, 0.7
    inputs = torch.randn(rows, width).bfloat16(), (torch.randn(vocab_size, width) / 8).bfloat16()
    labels, upstream = torch.randint(vocab_size, (rows,)), torch.randn(2, rows)

    hidden, weight = wide = [tensor.float().requires_grad_() for tensor in inputs]
    logits = torch.nn.functional.rms_norm(hidden, [width]) @ weight.T / temperature
    exact = torch.distributions.Categorical(logits=logits)
    reference = torch.stack([exact.log_prob(labels), exact.entropy()])
    expected = _with_gradients(reference, wide, upstream)

    norm = LayerNormConfig(name=LayerNormType.rms, bias=False)
    head = TargetHead(d_model=width, vocab_size=1, layer_norm=norm, bias=False).to(device)
    if device == _GPU:
        head.fuse_kernels()
    hidden, weight = ours = [tensor.to(device).requires_grad_() for tensor in inputs]
    outputs = torch.stack(head(hidden, labels.to(device), temperature, weight))
    found = _with_gradients(outputs, ours, upstream)

    names = ("logprobs", "entropy", "hidden gradient", "weight gradient")
    errors = map(_relative_error, [*found[0], *found[1:]], [*expected[0], *expected[1:]])
    what = "the bfloat16 head's relative error against float32"
    return require_within(dict(zip(names, errors, strict=True)), _LIMIT, what)


def _with_gradients(output: Tensor, inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """Return `output`, then the gradient of each input when `upstream` is that of the output."""
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output))]


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.cpu().float() - expected).norm() / expected.norm())
