"""Lays episodes out as rows of token trees, so that a shared prefix is computed once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from open_rl.types import Episode, Signals, TokenSequence, common_prefix

# The side of FlexAttention's tiles, and the number of queries in one SDPA call.
TILE = 128
# Each pack casts or gathers the weights and adds up gradients, which costs as much as these tokens.
PACK_COST_TOKENS = 1024
# Only so many rows take more sequences, which keeps the time linear. The fullest closes first.
_OPEN_ROWS = 16


@dataclass
class PackedBatch:
    """One row of documents. Each is a tree of tokens, laid out depth first."""

    input_ids: np.ndarray
    # The document id of each token, from 1; 0 is padding.
    attention_masks: np.ndarray
    # i + 1 where the token is a trained token of episode i, else 0.
    response_masks: np.ndarray
    # A token's depth in its tree.
    position_ids: np.ndarray
    # The episodes' signals on trained tokens, else 0. `rank_batches` adds "advantages".
    signals: Signals
    # Query q sees key k exactly when k <= q < subtree_ends[k].
    subtree_ends: np.ndarray
    # The token from which each token is predicted; -1 for a root.
    parents: np.ndarray
    # For a trained token, which of its episode's sequences it is in.
    fork_numbers: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        return np.flatnonzero(self.response_masks)

    def token_counts(self, episodes: int) -> np.ndarray:
        """How many trained tokens each episode has in this row."""
        return np.bincount(self.response_masks, minlength=episodes + 1)[1:]


class _Sequence(NamedTuple):
    # Its tokens' bytes. Their sorted order is depth-first order.
    key: bytes
    tokens: np.ndarray
    # A trained token carries one episode's id, so sharing stops before the first.
    first_trained: int
    owner: int
    fork: int
    source: TokenSequence


@dataclass(slots=True)
class _Row:
    sequences: list[_Sequence]
    # At which each branches off the one before.
    depths: list[int]
    used: int = 0
    # How many tokens the last of them has in common with the sequence being placed.
    common: int = 0


def pack_sequences(
    episodes: Sequence[Episode],
    pack_length: int,
    *,
    pad: bool = False,
    multiple: int = 1,
    first_id: int = 1,
) -> list[PackedBatch]:
    """Return rows of at most `pack_length` tokens that train each token once.

    With `pad`, each row is padded to whole tiles, as compiled blocks need. The rows are filled
    evenly up to a `multiple` in number, as far as there are sequences to spread.
    """
    sequences = sorted(_trained_sequences(episodes, first_id), key=attrgetter("key"))
    if (longest := max((len(s.tokens) for s in sequences), default=0)) > pack_length:
        raise ValueError(f"an episode of {longest} tokens exceeds packs of {pack_length}")
    commons = [0, *(common_prefix(a.tokens, b.tokens) for a, b in pairwise(sequences))]

    def arrange(subtrees: Sequence[Sequence[int]]) -> list[_Row]:
        assign = partial(_assign, sequences, commons, subtrees)
        rows = assign(pack_length)
        if multiple > 1 and rows:
            rows = _spread(assign, rows, len(rows) + -len(rows) % multiple, pack_length)
        return rows

    def duration(rows: list[_Row]) -> int:
        """Ranks run `multiple` rows at a time, and wait for the longest of them."""
        longest_first = sorted((row.used for row in rows), reverse=True)
        return sum(used + PACK_COST_TOKENS for used in longest_first[::multiple])

    # Splitting a group repeats its prompt, and keeping it whole leaves rows short.
    whole, split = _subtree_sizes(sequences, commons), [()] * len(sequences)
    rows = min(arrange(whole), arrange(split), key=duration)
    signals = sequences[0].source.signals if sequences else {}
    packs = _padding([padded(row.used, pack_length) if pad else row.used for row in rows], signals)
    for pack, row in zip(packs, rows, strict=True):
        _lay_out(row, pack)
    return packs


def padded(tokens: int, pack_length: int) -> int:
    """Round up to whole tiles. torch would compile anew for a single tile, so the least is two."""
    return min(pack_length, max(2 * TILE, tokens + -tokens % TILE))


def empty_pack(length: int) -> PackedBatch:
    """A row of padding, for a rank that has no work but must join the collectives."""
    (pack,) = _padding([length], {"logprobs": np.empty(0, np.float32)})
    return pack


def _padding(lengths: list[int], like: Signals) -> list[PackedBatch]:
    """Tokens that see only themselves. One allocation gets huge pages, and so fewer faults."""
    ids = np.zeros((7, sum(lengths)), np.int64)
    signals = {n: np.zeros_like(v, shape=(sum(lengths), *v.shape[1:])) for n, v in like.items()}
    packs = []
    for start, stop in pairwise([0, *accumulate(lengths)]):
        tokens, documents, owners, positions, ends, parents, forks = ids[:, start:stop]
        ends[:], parents[:] = np.arange(1, stop - start + 1), -1
        own = {name: values[start:stop] for name, values in signals.items()}
        packs.append(PackedBatch(tokens, documents, owners, positions, own, ends, parents, forks))
    return packs


def _trained_sequences(episodes: Sequence[Episode], first_id: int) -> Iterator[_Sequence]:
    for owner, episode in enumerate(episodes, first_id):
        for fork, sequence in enumerate(episode.sequences):
            masked = sequence.tool_mask is not None
            if sequence.trained.any() if masked else len(sequence.reply_ids):
                key = sequence.token_ids.astype(np.int32, copy=False).tobytes()
                first = len(sequence.prompt_ids) + (int(sequence.trained.argmax()) if masked else 0)
                yield _Sequence(key, np.frombuffer(key, np.int32), first, owner, fork, sequence)


def _subtree_sizes(sequences: list[_Sequence], commons: list[int]) -> list[list[int]]:
    """For each sequence, give the tokens of each subtree that begins with it, largest first.

    The first reply of a group begins the subtree of its prompt, and perhaps that of a system
    prompt too. A size includes the tokens on the path from the root.
    """
    sizes: list[list[int]] = []
    # Each entry is a later subtree: the depth at which it branches off, and its tokens past that.
    later: list[tuple[int, int]] = []
    for sequence, common in zip(reversed(sequences), reversed(commons), strict=False):
        depth, total, by_depth = min(common, sequence.first_trained), len(sequence.tokens), {}
        while later and later[-1][0] > depth:
            branch_depth, tokens = later.pop()
            by_depth[branch_depth] = total = total + tokens
        later.append((depth, total - depth))
        sizes.append(list(by_depth.values())[::-1])
    return sizes[::-1]


def _assign(
    sequences: list[_Sequence], commons: list[int], subtrees: Sequence[Sequence[int]], capacity: int
) -> list[_Row]:
    """Each sequence goes to the open row that has room and shares the most with it.

    A sequence that begins `subtrees` needs room for the largest of them that a row can hold.
    """
    rows: list[_Row] = []
    open_rows: list[_Row] = []
    for sequence, common, sizes in zip(sequences, commons, subtrees, strict=False):
        length, limit, chosen, shared = len(sequence.tokens), sequence.first_trained, None, -1
        needed = next((size for size in sizes if size <= capacity), length) if sizes else length
        for row in open_rows:  # The hottest loop here, so it makes no calls.
            if row.common > common:
                row.common = common
            depth = row.common if row.common < limit else limit
            if depth > shared and row.used + needed - depth <= capacity:
                chosen, shared = row, depth
        if chosen is None:
            open_rows = [row for row in open_rows if row.used < 0.995 * capacity]
            if len(open_rows) == _OPEN_ROWS:
                del open_rows[int(np.argmax([row.used for row in open_rows]))]
            chosen, shared = _Row([], []), 0
            rows.append(chosen)
            open_rows.append(chosen)
        chosen.sequences.append(sequence)
        chosen.depths.append(shared)
        chosen.used, chosen.common = chosen.used + length - shared, length
    return rows


def _spread(
    assign: Callable[[int], list[_Row]], rows: list[_Row], count: int, capacity: int
) -> list[_Row]:
    """Finds, to within 2%, the least capacity at which `count` rows are enough."""
    low = sum(row.used for row in rows) // count
    stride = close = max(1, low // 50)
    while capacity - low > close:
        # It is seldom far above the mean.
        middle, stride = min(low + stride, (low + capacity) // 2), 2 * stride
        if len(tried := assign(middle)) <= count:
            rows, capacity = tried, middle
        else:
            low = middle
    return rows


def _lay_out(row: _Row, pack: PackedBatch) -> None:
    depths = np.array(row.depths)
    sizes = np.array([len(sequence.tokens) for sequence in row.sequences]) - depths
    stops = sizes.cumsum()
    pack.attention_masks[: row.used] = (depths == 0).cumsum().repeat(sizes)
    pack.position_ids[: row.used] = np.arange(row.used) + (depths + sizes - stops).repeat(sizes)
    for sequence, depth, stop in zip(row.sequences, row.depths, stops.tolist(), strict=True):
        _, tokens, first_trained, owner, fork, source = sequence
        pack.input_ids[stop - len(tokens) + depth : stop] = tokens[depth:]
        tail, masked = len(tokens) - first_trained, source.tool_mask is not None
        for name, values in source.signals.items():
            pack.signals[name][stop - tail : stop] = values[-tail:]
        owners = owner * source.trained[-tail:] if masked else owner
        pack.response_masks[stop - tail : stop] = owners
        if fork:
            pack.fork_numbers[stop - tail : stop] = fork
    for values in pack.signals.values():
        values[pack.response_masks == 0] = 0
    _link_trees(pack)


def document_boundaries(attention_masks: np.ndarray) -> np.ndarray:
    """Where each document starts, and last, where the final one ends."""
    return np.flatnonzero(np.diff(attention_masks, prepend=0, append=0))


def _link_trees(pack: PackedBatch) -> None:
    """Gives each token of a document its subtree end and its parent."""
    positions, ends, parents = pack.position_ids, pack.subtree_ends, pack.parents
    np.copyto(parents, np.arange(-1, len(parents) - 1), where=positions > 0)
    forks = np.flatnonzero((positions[1:] != positions[:-1] + 1) & (positions[1:] > 0)) + 1
    starts = np.union1d(document_boundaries(pack.attention_masks), forks)
    path: list[tuple[int, int, int]] = []  # Runs from the root down: start, stop, first depth.
    depths = [*positions[starts[:-1]].tolist(), 0]  # The end of the last closes it, as a root does.
    for (start, stop), depth in zip(pairwise([*starts.tolist(), 0]), depths, strict=False):
        while path:
            first, last, top = path.pop()
            cut = first + max(0, depth - top)
            ends[cut:last] = start
            if cut > first:
                parents[start] = cut - 1
                path.append((first, cut, top))
                break
        path.append((start, stop, depth))
