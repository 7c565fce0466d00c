"""Splits a step's episodes into minibatches, and deals the packs of each out to the ranks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypedDict

import numpy as np

from open_rl.packing.packs import PackedBatch, empty_pack, pack_sequences, padded
from open_rl.types import Episode

# Attending to this many keys costs about as much as the rest of one token's forward pass.
_KEYS_PER_TOKEN = 16384


class Minibatch(NamedTuple):
    """The part of a step that one optimizer update trains on. It is the same on every rank."""

    # The indices of this minibatch's packs in `RankBatch["packs"]`.
    packs: range
    # Each episode's trained tokens over all ranks, or 0 if it is in another minibatch.
    token_counts: np.ndarray
    # Whether the sequences of some episode lie in more than one pack.
    splits_episodes: bool


class RankBatch(TypedDict):
    """One rank's packs for a step. `token_counts` is the sum of the minibatches' counts."""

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
    """Pack the episodes of one step, and return a batch for each rank.

    :param episodes: The episodes to train on.
    :param advantages: One advantage for each episode. It becomes the packs' "advantages" signal.
    :param pack_length: The most tokens that a pack may hold.
    :param ranks: The number of data-parallel ranks.
    :param pad: Whether to pad each pack to a multiple of `TILE` tokens, as a compiled model needs.
    :param minibatches: The number of optimizer updates to split the step into. Each takes
        consecutive episodes, so the episodes of a group mostly stay together and share their
        prompt.
    """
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
    """Deal out packs to the ranks, and write each episode's advantage on its trained tokens.

    `parts` holds the packs of each minibatch. Every pack runs collectives, so `filler` tops up each
    minibatch until all ranks have the same number of packs.
    """
    packs: list[PackedBatch] = []
    minibatches, episodes = [], len(advantages)
    for part in parts:
        # `places` counts the pairs of an episode and a pack that holds some of its tokens.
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
    """Estimate a pack's compute in tokens. A token at position `p` attends to `p` earlier keys."""
    return len(pack.input_ids) + int(pack.position_ids.sum()) / _KEYS_PER_TOKEN
