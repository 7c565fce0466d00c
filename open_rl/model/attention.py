"""Attention over token trees: FlexAttention for compiled blocks, SDPA otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from olmo_core.nn.attention import Attention
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from open_rl.model.compiling import any_length
from open_rl.packing import TILE, PackedBatch


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned can wait for the GPU to finish its queue."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _visibility(pack: PackedBatch, window: int | None, device: torch.device) -> Callable[..., Any]:
    """The one rule for what a query sees, in the form of a FlexAttention `mask_mod`."""
    ends = any_length(to_device(pack.subtree_ends.astype(np.int32), device), 0)
    positions = any_length(to_device(pack.position_ids.astype(np.int32), device), 0)

    def visible(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        ancestor = (key <= query) & (query < ends[key])
        return (
            ancestor if window is None else ancestor & (positions[query] - positions[key] < window)
        )

    return visible


class SdpaKernel:
    """Gives each run of queries only the keys that it can see, so cost follows the trees."""

    def __init__(self, pack: PackedBatch, window: int | None, device: torch.device) -> None:
        visible = _visibility(pack, window, device)
        self.tiles = []
        for start in range(0, len(pack.input_ids), TILE):
            stop = min(start + TILE, len(pack.input_ids))
            wanted = pack.subtree_ends[:stop] > start
            if window is not None:
                wanted &= pack.position_ids[:stop] > pack.position_ids[start:stop].min() - window
            keys = to_device(np.flatnonzero(wanted), device)
            queries = torch.arange(start, stop, device=device)
            self.tiles.append((keys, visible(None, None, queries[:, None], keys)))

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        outputs = []
        for queries, (keys, mask) in zip(q.split(TILE, dim=1), self.tiles, strict=True):
            output = F.scaled_dot_product_attention(
                queries.transpose(1, 2),
                k.index_select(1, keys).transpose(1, 2),
                v.index_select(1, keys).transpose(1, 2),
                attn_mask=mask,
                enable_gqa=True,
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)


class FlexKernel:
    """Reads the empty, partial and full tiles off the trees, without evaluating the mask."""

    def __init__(self, pack: PackedBatch, window: int | None, device: torch.device) -> None:
        ends, positions = pack.subtree_ends.reshape(-1, TILE), pack.position_ids.reshape(-1, TILE)
        key_start = np.arange(len(ends)) * TILE
        query_start = key_start[:, None]
        some = (key_start <= query_start) & (ends.max(1) > query_start)
        full = (key_start < query_start) & (ends.min(1) >= query_start + TILE)
        if window is not None:
            some &= positions.min(1)[:, None] - positions.max(1) < window
            full &= positions.max(1)[:, None] - positions.min(1) < window

        # Each kind of tile is listed by query for the forward pass, and by key for the backward.
        kinds = {"kv": some & ~full, "full_kv": full, "q": (some & ~full).T, "full_q": full.T}
        self.tiles: dict[str, Any] = {}
        for kind, tiles in kinds.items():
            counts = tiles.sum(1, dtype=np.int32)[None, None]
            indices = np.argsort(~tiles, axis=1, kind="stable").astype(np.int32, "C")[None, None]
            self.tiles[f"{kind}_num_blocks"] = any_length(to_device(counts, device), 2)
            self.tiles[f"{kind}_indices"] = any_length(to_device(indices, device), 2, 3)
        self.visible = _visibility(pack, window, device)

    def mask(self, length: int) -> BlockMask:
        """Compiled code builds the mask itself, or it would take its length for a constant."""
        return BlockMask(
            (length, length), **self.tiles, BLOCK_SIZE=(TILE, TILE), mask_mod=self.visible
        )

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        mask = self.mask(q.shape[1])
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        options: Any = {"IS_DIVISIBLE": True}  # Packs are whole tiles, so no load needs a bound.
        output: Any = flex_attention(
            q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options
        )
        return output.transpose(1, 2)


class Layout:
    """What one type of layer needs to know about a pack.

    Not a dataclass or tuple: FSDP would look inside and round the angles to bfloat16.
    """

    def __init__(
        self, kernel: SdpaKernel | FlexKernel, sin: torch.Tensor, cos: torch.Tensor
    ) -> None:
        self.kernel, self.sin, self.cos = kernel, any_length(sin, 0), any_length(cos, 0)


class TreeAttention(Attention):
    """OLMo-core's projections, norms and RoPE, with the pack's positions and mask."""

    def forward(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:  # type: ignore[override]
        q, k, v = self._prepare_qkv(x, pos_sin=layout.sin, pos_cos=layout.cos)
        return self.w_out(layout.kernel(q, k, v).flatten(2))
