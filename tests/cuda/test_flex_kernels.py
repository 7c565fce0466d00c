"""The Triton kernels that Inductor writes for FlexAttention over our token trees."""

import gc

import numpy as np
import pytest
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import null_gpu
from null_gpu import CARDS
from open_rl import Episode, pack_sequences
from open_rl.model.attention import FlexKernel, SdpaKernel
from open_rl.model.compiling import any_length, compiled_for_any_length

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
# Two query heads share one key and value head.
HEADS = (2, 1, 1)
WINDOW = 300


def forest():
    """Return a pack with a shared prompt, a second tree and padding, none aligned to a tile."""
    rng = np.random.default_rng(0)
    shared, other = rng.integers(99, size=290), rng.integers(99, 200, size=7)
    replies = [(shared, 300), (shared, 41), (shared, 130), (other, 60)]
    episodes = [Episode(prompt, rng.integers(99, size=n), np.zeros(n)) for prompt, n in replies]
    (pack,) = pack_sequences(episodes, 896, pad=True)
    return pack


def random_inputs(pack, head_size, dtype):
    """Return queries, keys, values and the output's gradient, each [1, tokens, heads, size]."""
    torch.manual_seed(0)
    tokens = len(pack.input_ids)
    return [torch.randn(1, tokens, heads, head_size).to(dtype) for heads in (*HEADS, HEADS[0])]


def attend(kernel, q, k, v):
    return kernel(q, k, v)


def both_passes(function, kernel, q, k, v, upstream):
    """Return the output, and the gradients of the queries, keys and values."""
    inputs = [any_length(tensor.requires_grad_(), 1) for tensor in (q, k, v)]
    output = function(kernel, *inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]


def flex_passes(pack, window, inputs):
    kernel, on_gpu = FlexKernel(pack, window, CUDA), [tensor.cuda() for tensor in inputs]
    return both_passes(compiled_for_any_length(attend), kernel, *on_gpu)


def errors_against_sdpa(window):
    """Return the largest errors against SDPA with this window, and then with a wrong one."""
    torch._inductor.config.triton.autotune_pointwise = False  # The interpreter cannot be timed.
    pack = forest()
    inputs = random_inputs(pack, 64, torch.float16)  # The interpreter cannot multiply bfloat16.
    ours = [tensor.cpu().float() for tensor in flex_passes(pack, window, inputs)]

    def errors(window):
        exact = both_passes(attend, SdpaKernel(pack, window, CPU), *(t.float() for t in inputs))
        return [(a - b).abs().max().item() for a, b in zip(ours, exact, strict=True)]

    return errors(window), errors(WINDOW + 1)


@pytest.mark.parametrize("window", [None, WINDOW])
def test_both_passes_equal_sdpa_in_tritons_interpreter(window):
    env = null_gpu.environment("h100", keep_values=True, TRITON_INTERPRET="1")
    env["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"  # Interpreted kernels stay out of the caches.
    errors, with_wrong_window = null_gpu.call(env, errors_against_sdpa, window)
    assert all(error < 0.005 for error in errors), errors
    # The tolerance is tight enough to notice a single key too many.
    assert all(error > 0.02 for error in with_wrong_window), with_wrong_window


def shared_bytes_of_kernels(head_sizes):
    """Compile and load both passes, and return the shared memory of each Flex kernel."""
    pack = forest()
    for head_size in head_sizes:
        flex_passes(pack, WINDOW, random_inputs(pack, head_size, torch.bfloat16))
    kernels = [found for found in gc.get_objects() if type(found) is CachingAutotuner]
    templates = [kernel for kernel in kernels if kernel.fn.__name__.startswith("triton_tem_")]
    return [launcher.shared for kernel in templates for launcher in kernel.launchers]


@pytest.mark.parametrize("card", ["a100", "3090", "4090", "h100", "5090"])
def test_both_passes_fit_the_cards_shared_memory(card):
    needs = null_gpu.call(null_gpu.environment(card), shared_bytes_of_kernels, [64, 128])
    assert len(needs) == 4 and 0 < min(needs) <= max(needs) <= CARDS[card].shared_bytes


def test_kernels_that_need_more_shared_memory_than_the_card_has_do_not_load():
    env = null_gpu.environment(CARDS["h100"]._replace(name="A small H100", shared_bytes=50 * 1024))
    with pytest.raises(AssertionError, match="out of resource"):
        null_gpu.call(env, shared_bytes_of_kernels, [128])
