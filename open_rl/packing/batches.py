"""Splits a step's episodes into minibatches, and deals their packs out to the ranks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypedDict

import numpy as np

from open_rl.packing.packs import PackedBatch, empty_pack, pack_sequences, padded
from open_rl.types import Episode

# Attending to about six times the hidden size in keys costs as much as the rest of a layer.
_KEYS_PER_TOKEN = 16384


class Minibatch(NamedTuple):
    """What one update trains on."""

    # Places among a rank's packs.
    packs: range
    # Of every episode of the step, over all ranks: 0 for those of other minibatches.
    token_counts: np.ndarray
    # Whether the forks of some episode lie in several packs.
    splits_episodes: bool


class RankBatch(TypedDict):
    """One rank's packs, with the per-episode values of the whole step."""

    packs: list[PackedBatch]
    minibatches: list[Minibatch]
    token_counts: np.ndarray


def rank_batches(
    episodes: Sequence[Episode],
    advantages: Sequence[float],
    pack_length: int,
    *,
    ranks: int = 1,
    pad: bool = False,
    minibatches: int = 1,
) -> list[RankBatch]:
    """A batch for each rank. A minibatch takes episodes that follow each other, as a group's do."""
    if len(episodes) != len(advantages):
        raise ValueError(f"{len(advantages)} advantages for {len(episodes)} episodes")
    ends = [-(-len(episodes) * number // minibatches) for number in range(minibatches + 1)]
    parts = [
        pack_sequences(
            episodes[start:end], pack_length, pad=pad, multiple=ranks, first_id=start + 1
        )
        for start, end in pairwise(ends)
    ]
    return deal_packs(parts, advantages, ranks, empty_pack(padded(1, pack_length) if pad else 1))


def deal_packs(
    parts: list[list[PackedBatch]], advantages: Sequence[float], ranks: int, filler: PackedBatch
) -> list[RankBatch]:
    """All ranks get as many packs of each minibatch, because every pack runs collectives."""
    packs: list[PackedBatch] = []
    minibatches, episodes = [], len(advantages)
    for part in parts:
        counts, places = np.zeros(episodes, np.int64), 0
        for own in (pack.token_counts(episodes) for pack in part):
            counts, places = counts + own, places + int(np.count_nonzero(own))
        start = len(packs) // ranks
        # Ranks wait for each other at every layer, so packs that run together should cost the same.
        packs += sorted(part, key=cost_of, reverse=True) + [filler] * (-len(part) % ranks)
        split = bool(places > np.count_nonzero(counts))
        minibatches.append(Minibatch(range(start, len(packs) // ranks), counts, split))
    by_id = np.array([0.0, *advantages])
    for pack in packs:
        pack.signals["advantages"] = by_id[pack.response_masks]
    totals = np.sum([minibatch.token_counts for minibatch in minibatches], axis=0)
    return [
        RankBatch(packs=packs[rank::ranks], minibatches=minibatches, token_counts=totals)
        for rank in range(ranks)
    ]


def cost_of(pack: PackedBatch) -> float:
    """In tokens. A token attends to as many others as its position."""
    return len(pack.input_ids) + int(pack.position_ids.sum()) / _KEYS_PER_TOKEN
