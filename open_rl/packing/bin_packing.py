"""Chooses the row of each sequence, so that rows are full and few prefixes are stored twice.

This is bin packing in which an item's size depends on its bin: a sequence costs only the tokens
that it does not share with the previous sequence of its row. The sequences arrive sorted, so those
with a common prefix are neighbours.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from open_rl.types import TokenSequence, common_prefix

# A pack's fixed cost, to cast or gather weights and add up gradients, equals this many tokens.
PACK_COST_TOKENS = 1024
# At most this many rows accept new sequences at once, which keeps the search linear in time.
_OPEN_ROWS = 16


class Branch(NamedTuple):
    """One sequence of an episode, seen as a path from the root of a token tree to a leaf."""

    # The tokens as bytes. Sorting by this key puts the branches in depth-first order.
    key: bytes
    tokens: np.ndarray
    # The index of the first trained token. Only the tokens before it can be shared with an earlier
    # branch, because a trained token carries the id of a single episode.
    first_trained: int
    episode_id: int
    # The index of `source` in its episode's sequences.
    fork: int
    source: TokenSequence


@dataclass(slots=True)
class Row:
    """The sequences that will form one pack, in depth-first order."""

    sequences: list[Branch]
    # How many leading tokens each sequence shares with the sequence before it.
    depths: list[int]
    # The number of tokens in the row, where a shared token counts once.
    used: int = 0
    # The length of the common prefix of the row's last sequence and the sequence being placed.
    overlap: int = 0


def fill_rows(sequences: list[Branch], pack_length: int, multiple: int) -> list[Row]:
    """Distribute sorted sequences over rows of at most `pack_length` tokens.

    The rows are evened out to a multiple of `multiple` in number, so that no rank stands idle.
    """
    overlaps = [0, *(common_prefix(a.tokens, b.tokens) for a, b in pairwise(sequences))]

    def arrange(subtrees: Sequence[Sequence[int]]) -> list[Row]:
        assign = partial(_assign, sequences, overlaps, subtrees)
        rows = assign(pack_length)
        if multiple > 1 and rows:
            rows = _spread(assign, rows, len(rows) + -len(rows) % multiple, pack_length)
        return rows

    def duration(rows: list[Row]) -> int:
        """Estimate the time in tokens. Each round of `multiple` rows waits for its longest row."""
        longest_first = sorted((row.used for row in rows), reverse=True)
        return sum(used + PACK_COST_TOKENS for used in longest_first[::multiple])

    # Splitting a group repeats its prompt, but keeping it together leaves rows short. Try both.
    together, split = _subtree_sizes(sequences, overlaps), [()] * len(sequences)
    return min(arrange(together), arrange(split), key=duration)


def _subtree_sizes(sequences: list[Branch], overlaps: list[int]) -> list[list[int]]:
    """Return, for each sequence, the sizes of the subtrees that begin with it, largest first.

    For example, the first reply of a group begins the subtree of the group's prompt, and perhaps
    that of a system prompt too. A size is a number of tokens, and includes the path from the root.
    `overlaps[i]` is the length of the common prefix of sequences `i - 1` and `i`.
    """
    sizes: list[list[int]] = []
    # Each entry is a later subtree: the depth at which it branches off, and its size below there.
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
    """Put each sequence in the open row that has room and shares the longest prefix with it.

    Sequence `i` begins subtrees of the sizes `subtrees[i]`. It asks for room for the largest one
    that fits in `capacity`, so that the rest of that subtree can follow it.
    """
    rows: list[Row] = []
    open_rows: list[Row] = []
    for sequence, overlap, sizes in zip(sequences, overlaps, subtrees, strict=False):
        length, limit, chosen, shared = len(sequence.tokens), sequence.first_trained, None, -1
        needed = next((size for size in sizes if size <= capacity), length) if sizes else length
        # This is the hottest loop of packing, so it avoids calls such as min().
        for row in open_rows:
            # In sorted order, the common prefix of two sequences is the least overlap between them.
            if row.overlap > overlap:
                row.overlap = overlap
            depth = row.overlap if row.overlap < limit else limit
            if depth > shared and row.used + needed - depth <= capacity:
                chosen, shared = row, depth
        if chosen is None:
            # Close the rows that are nearly full, and then the fullest row if too many remain.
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
    """Even out the rows: find, to within 2%, the least capacity at which `count` rows suffice."""
    low = sum(row.used for row in rows) // count
    stride = tolerance = max(1, low // 50)
    while capacity - low > tolerance:
        # The answer is seldom far above the mean, so the search starts with small strides.
        middle, stride = min(low + stride, (low + capacity) // 2), 2 * stride
        if len(tried := assign(middle)) <= count:
            rows, capacity = tried, middle
        else:
            low = middle
    return rows
