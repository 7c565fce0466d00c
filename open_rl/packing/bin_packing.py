"""Chooses the row of each sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from open_rl.types import TokenSequence, common_prefix

# Each pack casts or gathers the weights and adds up gradients, which costs as much as these tokens.
PACK_COST_TOKENS = 1024
# Only so many rows take more sequences, which keeps the time linear. The fullest closes first.
_OPEN_ROWS = 16


class Branch(NamedTuple):
    # Its tokens' bytes. Their sorted order is depth-first order.
    key: bytes
    tokens: np.ndarray
    # A trained token carries one episode's id, so sharing stops before the first.
    first_trained: int
    episode_id: int
    fork: int
    source: TokenSequence


@dataclass(slots=True)
class Row:
    sequences: list[Branch]
    # At which each branches off the one before.
    depths: list[int]
    used: int = 0
    # How many tokens the last of them has in common with the sequence being placed.
    overlap: int = 0


def fill_rows(sequences: list[Branch], pack_length: int, multiple: int) -> list[Row]:
    overlaps = [0, *(common_prefix(a.tokens, b.tokens) for a, b in pairwise(sequences))]

    def arrange(subtrees: Sequence[Sequence[int]]) -> list[Row]:
        assign = partial(_assign, sequences, overlaps, subtrees)
        rows = assign(pack_length)
        if multiple > 1 and rows:
            rows = _spread(assign, rows, len(rows) + -len(rows) % multiple, pack_length)
        return rows

    def duration(rows: list[Row]) -> int:
        """Ranks run `multiple` rows at a time, and wait for the longest of them."""
        longest_first = sorted((row.used for row in rows), reverse=True)
        return sum(used + PACK_COST_TOKENS for used in longest_first[::multiple])

    # Splitting a group repeats its prompt, and keeping it whole leaves rows short.
    together, split = _subtree_sizes(sequences, overlaps), [()] * len(sequences)
    return min(arrange(together), arrange(split), key=duration)


def _subtree_sizes(sequences: list[Branch], overlaps: list[int]) -> list[list[int]]:
    """For each sequence, give the tokens of each subtree that begins with it, largest first.

    The first reply of a group begins the subtree of its prompt, and perhaps that of a system
    prompt too. A size includes the tokens on the path from the root.
    """
    sizes: list[list[int]] = []
    # Each entry is a later subtree: the depth at which it branches off, and its tokens past that.
    later: list[tuple[int, int]] = []
    for sequence, overlap in zip(reversed(sequences), reversed(overlaps), strict=False):
        depth, total, by_depth = min(overlap, sequence.first_trained), len(sequence.tokens), {}
        while later and later[-1][0] > depth:
            branch_depth, tokens = later.pop()
            by_depth[branch_depth] = total = total + tokens
        later.append((depth, total - depth))
        sizes.append(list(by_depth.values())[::-1])
    return sizes[::-1]


def _assign(
    sequences: list[Branch], overlaps: list[int], subtrees: Sequence[Sequence[int]], capacity: int
) -> list[Row]:
    """Each sequence goes to the open row that has room and shares the most with it.

    A sequence that begins `subtrees` needs room for the largest of them that a row can hold.
    """
    rows: list[Row] = []
    open_rows: list[Row] = []
    for sequence, overlap, sizes in zip(sequences, overlaps, subtrees, strict=False):
        length, limit, chosen, shared = len(sequence.tokens), sequence.first_trained, None, -1
        needed = next((size for size in sizes if size <= capacity), length) if sizes else length
        for row in open_rows:  # The hottest loop here, so it makes no calls.
            if row.overlap > overlap:
                row.overlap = overlap
            depth = row.overlap if row.overlap < limit else limit
            if depth > shared and row.used + needed - depth <= capacity:
                chosen, shared = row, depth
        if chosen is None:
            open_rows = [row for row in open_rows if row.used < 0.995 * capacity]
            if len(open_rows) == _OPEN_ROWS:
                del open_rows[int(np.argmax([row.used for row in open_rows]))]
            chosen, shared = Row([], []), 0
            rows.append(chosen)
            open_rows.append(chosen)
        chosen.sequences.append(sequence)
        chosen.depths.append(shared)
        chosen.used, chosen.overlap = chosen.used + length - shared, length
    return rows


def _spread(
    assign: Callable[[int], list[Row]], rows: list[Row], count: int, capacity: int
) -> list[Row]:
    """Finds, to within 2%, the least capacity at which `count` rows are enough."""
    low = sum(row.used for row in rows) // count
    stride = tolerance = max(1, low // 50)
    while capacity - low > tolerance:
        # It is seldom far above the mean.
        middle, stride = min(low + stride, (low + capacity) // 2), 2 * stride
        if len(tried := assign(middle)) <= count:
            rows, capacity = tried, middle
        else:
            low = middle
    return rows
