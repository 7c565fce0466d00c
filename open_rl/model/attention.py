"""Attention over the token trees of a pack, where each token attends only to its ancestors.

Two kernels compute the same result. Compiled blocks use `FlexKernel`, and eager blocks use
`SdpaKernel`. A kernel is built for one pack and one sliding window, and all layers with that window
share it. It takes queries of shape [1, tokens, heads, head dim] and keys and values of shape
[1, tokens, KV heads, head dim], and returns the shape of the queries.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from olmo_core.nn.attention import Attention
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from open_rl.model.compiling import any_length
from open_rl.packing.packs import TILE, PackedBatch

# On a CPU, a layer's tiles keep at most this many keys. A pack of 2,048 tokens needs up to 17,408.
_CPU_KEPT_KEYS = 2**15


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device. It is pinned first, so the copy does not wait for the GPU."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _mask_mod(pack: PackedBatch, window: int | None, device: torch.device) -> Callable[..., Any]:
    """Return the rule for which keys a query sees, in the form of a FlexAttention `mask_mod`.

    A query sees itself and its ancestors. A sliding window is measured in positions, not in indices
    of the pack, because other branches can lie between a token and its ancestors.
    """
    ends = any_length(to_device(pack.subtree_ends.astype(np.int32), device), 0)
    positions = any_length(to_device(pack.position_ids.astype(np.int32), device), 0)

    def visible(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        ancestor = (key <= query) & (query < ends[key])
        return (
            ancestor if window is None else ancestor & (positions[query] - positions[key] < window)
        )

    return visible


class SdpaKernel:
    """Runs SDPA on one tile of queries at a time, with only the keys that the tile can see.

    The cost therefore follows the depth of the trees, not the length of the pack. For the backward
    pass, each tile holds a mask and a copy of its keys and values, which takes quadratic memory in
    a long sequence. So on a CPU only the first tiles keep those, and the rest are recomputed.
    """

    def __init__(self, pack: PackedBatch, window: int | None, device: torch.device) -> None:
        self._pack, self._window, self._device = pack, window, device
        self._visible = _mask_mod(pack, window, device)
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        budget = _CPU_KEPT_KEYS if device.type == "cpu" else math.inf
        for start in range(0, len(pack.input_ids), TILE):
            keys, mask = self._select(start)
            if (budget := budget - len(keys)) < 0:
                break
            self._kept.append((keys, mask))

    def _select(self, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the indices of the keys that a tile sees, and the tile's [queries, keys] mask."""
        pack, window = self._pack, self._window
        stop = min(start + TILE, len(pack.input_ids))
        wanted = pack.subtree_ends[:stop] > start
        if window is not None:
            wanted &= pack.position_ids[:stop] > pack.position_ids[start:stop].min() - window
        keys = to_device(np.flatnonzero(wanted), self._device)
        queries = torch.arange(start, stop, device=self._device)
        return keys, self._visible(None, None, queries[:, None], keys)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        tiles = q.split(TILE, dim=1)
        outputs = [
            _attend(tile, k, v, *kept) for tile, kept in zip(tiles, self._kept, strict=False)
        ]
        if (start := TILE * len(self._kept)) < q.shape[1]:
            # Cast explicitly, because the backward pass recomputes these tiles outside autocast.
            rest = q[:, start:].to(v.dtype)
            outputs.append(_RecomputedTiles.apply(rest, k.to(v.dtype), v, start, self._select))
        return torch.cat(outputs, dim=1)


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    return _sdpa(q, k.index_select(1, keys), v.index_select(1, keys), mask)


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


class _RecomputedTiles(torch.autograd.Function):
    """Attention for the queries from index `start` on, which saves only its inputs for backward.

    The results go into tensors that are allocated once. Each tile's copy of the keys is larger than
    the last, so small results left between those copies would keep the allocator from reusing them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        start: int,
        select: Callable[[int], tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.start, ctx.select = start, select
        output = torch.empty_like(q)
        for first in range(0, q.shape[1], TILE):
            tile = slice(first, first + TILE)
            output[:, tile] = _attend(q[:, tile], k, v, *select(start + first))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (grad_out,), (q, k, v) = gradients, (saved.detach() for saved in ctx.saved_tensors)
        grad_q = torch.empty_like(q)
        # Many tiles add to the gradient of one key, so the sums are kept in float32.
        grad_k, grad_v = (torch.zeros_like(t, dtype=torch.float32) for t in (k, v))
        for first in range(0, q.shape[1], TILE):
            tile, (keys, mask) = slice(first, first + TILE), ctx.select(ctx.start + first)
            inputs = (q[:, tile], k.index_select(1, keys), v.index_select(1, keys))
            with torch.enable_grad():
                queries, seen, values = (t.requires_grad_() for t in inputs)
                output = _sdpa(queries, seen, values, mask)
            grad_q[:, tile], *grad_kv = torch.autograd.grad(output, inputs, grad_out[:, tile])
            for total, part in zip((grad_k, grad_v), grad_kv, strict=True):
                total[0].index_add_(0, keys, part[0].float())
        return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), None, None


class FlexKernel:
    """Runs FlexAttention with a block mask that is derived from the trees. It needs a padded pack.

    A mask block is one tile of queries by one tile of keys. FlexAttention skips an empty block,
    evaluates the mask in a partial one, and needs no mask in a full one. The extremes of
    `subtree_ends` and of the positions in each tile tell the kind, without testing every pair.
    """

    def __init__(self, pack: PackedBatch, window: int | None, device: torch.device) -> None:
        ends, positions = pack.subtree_ends.reshape(-1, TILE), pack.position_ids.reshape(-1, TILE)
        key_start = np.arange(len(ends)) * TILE
        query_start = key_start[:, None]
        # Both arrays have shape [query tiles, key tiles].
        nonempty = (key_start <= query_start) & (ends.max(1) > query_start)
        full = (key_start < query_start) & (ends.min(1) >= query_start + TILE)
        if window is not None:
            nonempty &= positions.min(1)[:, None] - positions.max(1) < window
            full &= positions.max(1)[:, None] - positions.min(1) < window

        # Each kind of tile is listed by query for the forward pass, and by key for the backward.
        partial = nonempty & ~full
        kinds = {"kv": partial, "full_kv": full, "q": partial.T, "full_q": full.T}
        self.tiles: dict[str, Any] = {}
        for kind, tiles in kinds.items():
            counts = tiles.sum(1, dtype=np.int32)[None, None]
            indices = np.argsort(~tiles, axis=1, kind="stable").astype(np.int32, "C")[None, None]
            self.tiles[f"{kind}_num_blocks"] = any_length(to_device(counts, device), 2)
            self.tiles[f"{kind}_indices"] = any_length(to_device(indices, device), 2, 3)
        self.visible = _mask_mod(pack, window, device)

    def mask(self, length: int) -> BlockMask:
        """Return the block mask. Compiled code must build it, or `length` would be a constant."""
        return BlockMask(
            (length, length), **self.tiles, BLOCK_SIZE=(TILE, TILE), mask_mod=self.visible
        )

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        mask = self.mask(q.shape[1])
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        # A padded pack is a multiple of the tile size, so loads need no bounds checks.
        options: Any = {"IS_DIVISIBLE": True}
        output: Any = flex_attention(
            q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options
        )
        return output.transpose(1, 2)


class AttentionLayout:
    """The kernel and the RoPE tables of one pack, for one type of layer.

    `sin` and `cos` have shape [tokens, head dim]. This class is deliberately not a dataclass or a
    tuple, because FSDP would look inside one of those and cast the tables to bfloat16.
    """

    def __init__(
        self, kernel: SdpaKernel | FlexKernel, sin: torch.Tensor, cos: torch.Tensor
    ) -> None:
        self.kernel, self.sin, self.cos = kernel, any_length(sin, 0), any_length(cos, 0)


class TreeAttention(Attention):
    """OLMo-core's attention layer, with its positions and its kernel taken from the pack."""

    def forward(self, x: torch.Tensor, layout: AttentionLayout) -> torch.Tensor:  # type: ignore[override]
        q, k, v = self._prepare_qkv(x, pos_sin=layout.sin, pos_cos=layout.cos)
        return self.w_out(layout.kernel(q, k, v).flatten(2))
