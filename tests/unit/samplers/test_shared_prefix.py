"""Attention that reads a shared prefix once, against attention over each whole request."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("triton")
BLOCK = 16
CACHE = {"cache_blocks": 4000, "block_size": BLOCK}


def random_batch(seed, groups=5, system_blocks=0):
    """Return a block table and each request's length. A group's requests share its prompt."""
    rng, rows, lengths = np.random.default_rng(seed), [], []
    free = iter(rng.permutation(np.arange(1, 4000)).tolist())
    system = [next(free) for _ in range(system_blocks)]
    for _ in range(groups):
        prompt = system + [next(free) for _ in range(rng.integers(0, 12))]
        for _ in range(rng.choice([1, 2, 16, 40])):
            own = int(rng.integers(1, 50))
            rows.append(prompt + [next(free) for _ in range(-(-own // BLOCK))])
            lengths.append(BLOCK * len(prompt) + own)
    # What lies past a request's last block is left over from others, and means nothing.
    table = rng.choice(rows[0], (len(rows), max(map(len, rows))))
    for place, row in enumerate(rows):
        table[place, : len(row)] = row
    order = rng.permutation(len(rows))
    return torch.tensor(table[order], dtype=torch.int32), torch.tensor(lengths)[order]


@pytest.mark.parametrize("system_blocks", [0, 2])
@pytest.mark.parametrize("seed", range(10))
def test_each_request_with_a_prefix_is_in_one_program_of_requests_that_have_it(seed, system_blocks):
    from open_rl.samplers.vllm.shared_prefix import find_sharing

    table, lengths = random_batch(seed, 16, system_blocks)
    usable = (lengths - 1) // BLOCK * (torch.arange(len(table)) % 7 > 0)
    blocks, order, counts = find_sharing(table, usable, 4000, 16)
    programs = [order[place : place + count] for place, count in enumerate(counts) if count]
    assert sorted(torch.cat(programs).tolist()) == blocks.nonzero().flatten().tolist()
    assert (blocks <= usable).all() and counts.max() <= 16
    for requests in programs:
        assert len({tuple(table[r, : blocks[r]].tolist()) for r in requests}) == 1
    # The prefixes are then read a few times, in place of once for each request.
    assert sum(blocks[requests[0]] for requests in programs) < blocks.sum() / 4


def test_one_pair_with_a_long_prompt_is_left_to_the_whole_gpu():
    from open_rl.samplers.vllm.shared_prefix import find_sharing

    table = torch.arange(1, 101).repeat(2, 1)
    blocks, _, counts = find_sharing(table, torch.tensor([99, 99]), 4000, 16)
    assert not blocks.any() and not counts.any()


def test_only_decoding_requests_share_and_each_keeps_its_new_token():
    from open_rl.samplers.vllm.shared_prefix import split_requests

    # The last two are a request still in its prompt, and a row that pads a CUDA graph.
    table, lengths = torch.arange(1, 5).repeat(22, 1), torch.tensor([4 * BLOCK] * 21 + [0])
    starts = torch.tensor([*range(21), 25, 25])
    sharing, tails, tail_lengths = split_requests(table, lengths, starts, **CACHE, heads_per_kv=2)
    assert sharing.blocks.tolist() == [3] * 20 + [0, 0]
    assert tails[:21, 0].tolist() == [4] * 20 + [1]
    assert tail_lengths.tolist() == [BLOCK] * 20 + [4 * BLOCK, 0]


def attend(query, cache, table, length):
    """Return float64 attention over a request's blocks, and the logsumexp of each head."""
    tokens = cache[table.long()].transpose(1, 2).flatten(0, 1)[:length].double()
    keys, values = tokens.repeat_interleave(len(query) // cache.shape[1], 1).chunk(2, -1)
    scores = torch.einsum("hd,thd->ht", query.double(), keys) * 0.2
    return torch.einsum("ht,thd->hd", scores.softmax(1), values), scores.logsumexp(1)


def worst_error(device, dtype, heads, kv_heads, size):
    from open_rl.samplers.vllm import shared_prefix

    torch.manual_seed(0)
    table, lengths = random_batch(3, system_blocks=1)
    cache = torch.randn(4000, kv_heads, BLOCK, 2 * size).to(dtype)
    cache[0] = torch.nan
    query = torch.randn(len(table), heads, size).to(dtype)
    keys, values = cache.to(device).transpose(1, 2).chunk(2, -1)
    starts = torch.arange(len(table) + 1, dtype=torch.int32, device=device)
    sharing, *tails = shared_prefix.split_requests(
        table.to(device), lengths.to(device), starts, **CACHE, heads_per_kv=heads // kv_heads
    )
    assert sharing.blocks.max() > 4
    over_tails = [attend(q, cache, t.cpu(), int(n)) for q, t, n in zip(query, *tails, strict=True)]
    output, logsumexp = map(torch.stack, zip(*over_tails, strict=True))
    output, logsumexp = output.to(device, dtype), logsumexp.T.contiguous().to(device, torch.float32)
    shared_prefix.attend_to_prefixes(
        query.to(device), keys, values, output, logsumexp, starts, table.to(device), sharing, 0.2
    )
    whole = [attend(q, cache, t, n)[0] for q, t, n in zip(query, table, lengths, strict=True)]
    return (output.cpu() - torch.stack(whole)).abs().max().item()


SHAPES = [(4, 2, 128), (7, 1, 64), (2, 2, 64)]


@pytest.mark.slow
def test_the_kernel_completes_the_softmax_in_tritons_interpreter():
    """Triton reads its switch on import, so this file runs again, as a script."""
    env = os.environ | {"TRITON_INTERPRET": "1"}
    errors = subprocess.check_output([sys.executable, __file__], env=env).split()
    assert [float(error) < 1e-4 for error in errors] == [True] * len(SHAPES)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernel_completes_the_softmax_on_a_gpu(shape):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("it is used only beside FlashAttention 3, on Hopper")
    assert worst_error("cuda", torch.bfloat16, *shape) < 0.04


if __name__ == "__main__":
    print(*(worst_error("cpu", torch.float32, *shape) for shape in SHAPES))
