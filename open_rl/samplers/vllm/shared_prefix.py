"""Attention that reads a prompt's KV cache once for all the replies that are decoding from it.

The speed of decoding is limited by reading the KV cache, and the replies of a group all hold the
same cache blocks for their prompt. `split_requests` splits each request's blocks into a shared
prefix and a tail of its own. After ordinary attention over the tails, `attend_to_prefixes` adds the
prefixes into the same softmax.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# One Triton program handles this many queries, which is its number of requests times the number of
# query heads for each KV head.
QUERY_ROWS = 64
_KEYS_PER_STEP, _STAGES = 64, 3
# One program reads an entire prefix, whereas vLLM would spread that work over the GPU. So prefixes
# are shared only if that saves more than this many reads of the longest prefix.
_BREAK_EVEN = 8


class Sharing(NamedTuple):
    """Which requests share which prefix. Each tensor has shape [requests]."""

    # How many of each request's first blocks are a shared prefix.
    blocks: Tensor
    # The indices of the requests, sorted so that requests with the same prefix are adjacent.
    order: Tensor
    # Where a program's requests begin in `order`, this is their number. Elsewhere it is 0.
    counts: Tensor


def split_requests(
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    *,
    cache_blocks: int,
    block_size: int,
    heads_per_kv: int,
) -> tuple[Sharing, Tensor, Tensor]:
    """Return the shared prefixes, and then the block table and the lengths of the remaining tails.

    `block_table` has shape [requests, blocks], and `lengths` gives each request's tokens.
    `query_starts` has shape [requests + 1], and holds the offset of each request's new tokens in
    the batch.
    """
    # Only a decoding request can share, and only the blocks that come before its new token's block.
    usable = (lengths - 1) // block_size * (query_starts.diff() == 1)
    sharing = find_sharing(block_table, usable, cache_blocks, QUERY_ROWS // heads_per_kv)
    width = block_table.shape[1]
    columns = torch.arange(width, device=block_table.device) + sharing.blocks[:, None]
    tails = block_table.gather(1, columns.clamp_(max=width - 1))
    return sharing, tails, (lengths - block_size * sharing.blocks).int()


def find_sharing(
    block_table: Tensor, usable: Tensor, cache_blocks: int, requests_per_program: int
) -> Sharing:
    """Choose each request's shared prefix, without reading any value back from the GPU.

    `block_table` has shape [requests, blocks], and the block id 0 belongs to no request. The prefix
    of request `i` may take up to `usable[i]` blocks. Two requests that hold the same block have the
    same tokens up to the end of that block, so counting each block's holders finds all sharing.
    """
    places = torch.arange(len(block_table), device=block_table.device)
    depths = torch.arange(1, block_table.shape[1] + 1, device=block_table.device)
    inside = (depths <= usable[:, None]) & (block_table > 0)
    # Entries outside a request add 0 to the counts. They still get different ids, because the GPU
    # would serialise all the atomic additions to a single id.
    ids = torch.where(inside, block_table, depths % cache_blocks)
    holders = torch.zeros(cache_blocks, device=ids.device)
    holders = holders.index_add_(0, ids.flatten(), inside.flatten().float())[ids]
    # Sharing up to a block saves reading all the blocks up to it, for all its holders but one. Each
    # request takes the depth at which its own part of that saving is greatest.
    saved, last = torch.where(inside, depths - depths / holders, 0).max(1)
    blocks = (last + 1) * (saved > 0)
    blocks *= saved.sum() > _BREAK_EVEN * blocks.max()
    # The id of a prefix's last block identifies the prefix. An id of 0 means no prefix.
    prefixes, order = (ids.gather(1, last[:, None])[:, 0] * (blocks > 0)).sort()
    first = torch.searchsorted(prefixes, prefixes)
    left = torch.searchsorted(prefixes, prefixes, right=True) - places
    begins = ((places - first) % requests_per_program == 0) & (prefixes > 0)
    return Sharing(blocks, order, left.clamp_(max=requests_per_program) * begins)


def attend_to_prefixes(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    tail_logsumexp: Tensor,
    query_starts: Tensor,
    block_table: Tensor,
    sharing: Sharing,
    scale: float,
) -> None:
    """Update `output` in place, from attention over each tail to attention over the full request.

    `query` and `output` have shape [tokens, heads, head size], and `tail_logsumexp` has shape
    [heads, tokens]. `keys` and `values` have shape [blocks, block size, KV heads, head size], with
    the same strides. A request with a prefix has one new token, at its entry of `query_starts`.
    """
    _, block_size, kv_heads, head_size = keys.shape
    _prefix_kernel[(len(sharing.order), kv_heads)](
        *(query, keys, values, output, tail_logsumexp, query_starts, block_table, *sharing),
        *(*query.stride()[:2], *output.stride()[:2], *keys.stride()[:3]),
        *(tail_logsumexp.stride(0), block_table.stride(0), scale),
        HEADS_PER_KV=query.shape[1] // kv_heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        ROWS=QUERY_ROWS,
        KEYS=_KEYS_PER_STEP,
        num_stages=_STAGES,
    )


# The grid is [requests, KV heads]. A program takes up to `ROWS` queries whose requests share a
# prefix, and runs FlashAttention's online softmax over that prefix, `KEYS` keys at a time.
@triton.jit(do_not_specialize=["logsumexp_head_stride"])
def _prefix_kernel(  # type: ignore[no-untyped-def]
    query, keys, values, output, tail_logsumexp, query_starts, block_table, blocks, order, counts,
    query_token_stride, query_head_stride, output_token_stride, output_head_stride,
    cache_block_stride, cache_slot_stride, cache_head_stride,
    logsumexp_head_stride, table_stride, scale,
    HEADS_PER_KV: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    place, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    count = tl.load(counts + place)
    if count == 0:
        return
    rows, channels = tl.arange(0, ROWS), tl.arange(0, HEAD_SIZE)
    real = rows // HEADS_PER_KV < count
    requests = tl.load(order + place + rows // HEADS_PER_KV, real, 0)
    tokens = tl.load(query_starts + requests)
    heads = kv_head * HEADS_PER_KV + rows % HEADS_PER_KV
    query += (tokens * query_token_stride + heads * query_head_stride)[:, None] + channels
    output += (tokens * output_token_stride + heads * output_head_stride)[:, None] + channels
    q = tl.load(query, real[:, None], 0.0)

    # The online softmax starts from the tail's result. With the tail's logsumexp as the running
    # maximum, the tail's sum of exponentials is exactly 1.
    top = tl.load(tail_logsumexp + heads * logsumexp_head_stride + tokens, real, 0.0)
    mass = tl.full([ROWS], 1.0, tl.float32)
    total = tl.load(output, real[:, None], 0.0).to(tl.float32)

    # All of the program's requests have the same prefix, so the first one's block table is used.
    leader = tl.load(order + place)
    length = tl.load(blocks + leader).to(tl.int32) * BLOCK_SIZE
    for start in range(0, length, KEYS):
        positions = start + tl.arange(0, KEYS)
        seen = positions < length
        block = tl.load(block_table + leader * table_stride + positions // BLOCK_SIZE, seen, 0)
        slots = block.to(tl.int64) * cache_block_stride + positions % BLOCK_SIZE * cache_slot_stride
        offsets = (slots + kv_head * cache_head_stride)[:, None] + channels
        k = tl.load(keys + offsets, seen[:, None], 0.0)
        v = tl.load(values + offsets, seen[:, None], 0.0)
        scores = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        mass = mass * shrink + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None])
        top = new_top
    tl.store(output, (total / mass[:, None]).to(q.dtype), real[:, None])
