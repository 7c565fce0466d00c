"""Deals the packs of one step out to the ranks."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from open_rl.episode import Episode
from open_rl.packing import PackedBatch, empty_pack, pack_sequences


class RankBatch(TypedDict):
    """One rank's packs, with the per-episode values of the whole step."""

    packs: list[PackedBatch]
    advantages: np.ndarray
    token_counts: np.ndarray


def rank_batches(
    episodes: Sequence[Episode],
    advantages: Sequence[float],
    pack_length: int,
    *,
    ranks: int = 1,
    pad: bool = False,
) -> list[RankBatch]:
    """A batch for each rank. All have as many packs, because every pack runs collectives."""
    if len(episodes) != len(advantages):
        raise ValueError(f"{len(advantages)} advantages for {len(episodes)} episodes")
    packs = pack_sequences(episodes, pack_length, pad=pad)
    counts = np.zeros(len(episodes), np.int64)
    for pack in packs:
        counts += pack.token_counts(len(episodes))
    # Packs that run at the same time should take about as long.
    packs.sort(key=lambda pack: -np.count_nonzero(pack.attention_masks))
    packs += [empty_pack(pack_length if pad else 1)] * (-len(packs) % ranks)
    return [
        RankBatch(packs=packs[rank::ranks], advantages=np.array(advantages), token_counts=counts)
        for rank in range(ranks)
    ]
