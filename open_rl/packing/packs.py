"""Lays episodes out as rows of token trees, so that a shared prefix is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import attrgetter

import numpy as np

from open_rl.packing.bin_packing import Branch, Row, fill_rows
from open_rl.types import Episode, Signals

# The side of FlexAttention's tiles, and the number of queries in one SDPA call.
TILE = 128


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
    rows = fill_rows(sequences, pack_length, multiple)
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
        tokens, documents, responses, positions, ends, parents, forks = ids[:, start:stop]
        ends[:], parents[:] = np.arange(1, stop - start + 1), -1
        own = {name: values[start:stop] for name, values in signals.items()}
        packs.append(
            PackedBatch(tokens, documents, responses, positions, own, ends, parents, forks)
        )
    return packs


def _trained_sequences(episodes: Sequence[Episode], first_id: int) -> Iterator[Branch]:
    for episode_id, episode in enumerate(episodes, first_id):
        for fork, sequence in enumerate(episode.sequences):
            masked = sequence.tool_mask is not None
            if sequence.trained.any() if masked else len(sequence.reply_ids):
                key = sequence.token_ids.astype(np.int32, copy=False).tobytes()
                first = len(sequence.prompt_ids) + (int(sequence.trained.argmax()) if masked else 0)
                yield Branch(key, np.frombuffer(key, np.int32), first, episode_id, fork, sequence)


def _lay_out(row: Row, pack: PackedBatch) -> None:
    depths = np.array(row.depths)
    sizes = np.array([len(sequence.tokens) for sequence in row.sequences]) - depths
    stops = sizes.cumsum()
    pack.attention_masks[: row.used] = (depths == 0).cumsum().repeat(sizes)
    pack.position_ids[: row.used] = np.arange(row.used) + (depths + sizes - stops).repeat(sizes)
    for sequence, depth, stop in zip(row.sequences, row.depths, stops.tolist(), strict=True):
        _, tokens, first_trained, episode_id, fork, source = sequence
        pack.input_ids[stop - len(tokens) + depth : stop] = tokens[depth:]
        tail, masked = len(tokens) - first_trained, source.tool_mask is not None
        for name, values in source.signals.items():
            pack.signals[name][stop - tail : stop] = values[-tail:]
        responses = episode_id * source.trained[-tail:] if masked else episode_id
        pack.response_masks[stop - tail : stop] = responses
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
