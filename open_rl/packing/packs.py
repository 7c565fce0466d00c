"""Lays episodes out as rows of token trees, so that the model computes a shared prefix once.

Sequences that begin with the same tokens form one tree, which is called a document. A pack stores
each of its trees depth first. Here are two replies to the prompt `a b`, and one to the prompt `x`:

    index             0  1  2  3  4  5  6          a - b - c - d
    input_ids         a  b  c  d  e  x  y              |
    attention_masks   1  1  1  1  1  2  2              e
    response_masks    0  0  1  1  2  0  3
    position_ids      0  1  2  3  2  0  1          x - y
    parents          -1  0  1  2  1 -1  5
    subtree_ends      5  5  4  4  5  7  7
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import attrgetter

import numpy as np

from open_rl.packing.bin_packing import Branch, Row, fill_rows
from open_rl.types import Episode, Signals

# A tile is this many tokens: the side of a FlexAttention block, or the queries of one SDPA call.
TILE = 128


@dataclass
class PackedBatch:
    """One pack: a row of documents, each of which is a tree of tokens laid out depth first.

    Every array has shape [tokens], and all but the signals are int64.

    :param input_ids: The token ids.
    :param attention_masks: The id of each token's document, counted from 1, or 0 for padding.
    :param response_masks: `i + 1` on each trained token of episode `i`, and 0 on all other tokens.
    :param position_ids: Each token's depth in its tree, which is its position in its own sequence.
    :param signals: Named arrays of shape [tokens, ...] that hold the episodes' signals on trained
        tokens, and 0 elsewhere. "logprobs" is always present, and `rank_batches` adds "advantages".
    :param subtree_ends: The index just past each token's last descendant. Query `q` sees key `k`
        exactly when `k <= q < subtree_ends[k]`.
    :param parents: The index of the token from which each token is predicted, or -1 for a root.
    :param fork_numbers: For each trained token, the index of its sequence in `Episode.sequences`.
    """

    input_ids: np.ndarray
    attention_masks: np.ndarray
    response_masks: np.ndarray
    position_ids: np.ndarray
    signals: Signals
    subtree_ends: np.ndarray
    parents: np.ndarray
    fork_numbers: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        """The indices of the trained tokens, in increasing order."""
        return np.flatnonzero(self.response_masks)

    def token_counts(self, episodes: int) -> np.ndarray:
        """Return each episode's number of trained tokens in this pack, with shape [episodes]."""
        return np.bincount(self.response_masks, minlength=episodes + 1)[1:]


def pack_sequences(
    episodes: Sequence[Episode],
    pack_length: int,
    *,
    pad: bool = False,
    multiple: int = 1,
    first_id: int = 1,
) -> list[PackedBatch]:
    """Pack episodes into rows, so that each trained token appears in exactly one of them.

    :param episodes: The episodes to pack. A sequence with no trained token is left out.
    :param pack_length: The most tokens that a pack may hold. A longer sequence raises `ValueError`.
    :param pad: Whether to pad each pack to a multiple of `TILE` tokens, as a compiled model needs.
    :param multiple: The number of ranks that will share the packs. The sequences are spread evenly
        over a multiple of this many packs, as far as there are enough sequences.
    :param first_id: The id that the first episode gets in `response_masks`.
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
    """Round `tokens` up to the length of a padded pack: full tiles, and at most `pack_length`."""
    # The least is two tiles, because torch would compile a separate graph for a single tile.
    return min(pack_length, max(2 * TILE, tokens + -tokens % TILE))


def empty_pack(length: int) -> PackedBatch:
    """Return a pack of padding, for a rank that has no work but must join the collectives."""
    (pack,) = _padding([length], {"logprobs": np.empty(0, np.float32)})
    return pack


def _padding(lengths: list[int], like: Signals) -> list[PackedBatch]:
    """Return packs of padding tokens, which see only themselves, with signals like `like`'s."""
    # The packs share one large allocation, which gets huge pages and so causes fewer page faults.
    ids = np.zeros((7, sum(lengths)), np.int64)
    signals = {n: np.zeros_like(v, shape=(sum(lengths), *v.shape[1:])) for n, v in like.items()}
    packs = []
    for start, stop in pairwise([0, *accumulate(lengths)]):
        tokens, docs, responses, positions, ends, parents, forks = ids[:, start:stop]
        ends[:], parents[:] = np.arange(1, stop - start + 1), -1
        own = {name: values[start:stop] for name, values in signals.items()}
        packs.append(PackedBatch(tokens, docs, responses, positions, own, ends, parents, forks))
    return packs


def _trained_sequences(episodes: Sequence[Episode], first_id: int) -> Iterator[Branch]:
    """Yield a branch for each sequence that has at least one trained token."""
    for episode_id, episode in enumerate(episodes, first_id):
        for fork, sequence in enumerate(episode.sequences):
            masked = sequence.tool_mask is not None
            if sequence.trained.any() if masked else len(sequence.reply_ids):
                key = sequence.token_ids.astype(np.int32, copy=False).tobytes()
                first = len(sequence.prompt_ids) + (int(sequence.trained.argmax()) if masked else 0)
                yield Branch(key, np.frombuffer(key, np.int32), first, episode_id, fork, sequence)


def _lay_out(row: Row, pack: PackedBatch) -> None:
    """Write the row's sequences into `pack`, which holds only padding so far."""
    # Each sequence adds only its tokens from its depth on. A depth of 0 starts a new document.
    depths = np.array(row.depths)
    sizes = np.array([len(sequence.tokens) for sequence in row.sequences]) - depths
    stops = sizes.cumsum()
    pack.attention_masks[: row.used] = (depths == 0).cumsum().repeat(sizes)
    pack.position_ids[: row.used] = np.arange(row.used) + (depths + sizes - stops).repeat(sizes)
    for sequence, depth, stop in zip(row.sequences, row.depths, stops.tolist(), strict=True):
        _, tokens, first_trained, episode_id, fork, source = sequence
        pack.input_ids[stop - len(tokens) + depth : stop] = tokens[depth:]
        # The tail runs from the first trained token to the end of the sequence.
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
    """Return the index at which each document starts, followed by the end of the last document."""
    return np.flatnonzero(np.diff(attention_masks, prepend=0, append=0))


def _link_trees(pack: PackedBatch) -> None:
    """Fill in `subtree_ends` and `parents` from the pack's positions and document ids.

    A run is a stretch of tokens in which each token is the child of the one before. The loop visits
    the runs in order, and keeps the path from the root to the latest token. A run that starts at
    depth `d` ends the subtree of every token on that path whose depth is at least `d`. The deepest
    token that remains on the path is the run's parent.
    """
    positions, ends, parents = pack.position_ids, pack.subtree_ends, pack.parents
    np.copyto(parents, np.arange(-1, len(parents) - 1), where=positions > 0)
    jumps = np.flatnonzero((positions[1:] != positions[:-1] + 1) & (positions[1:] > 0)) + 1
    starts = np.union1d(document_boundaries(pack.attention_masks), jumps)
    # Each entry of the path is a run's start, its stop, and the depth of its first token.
    path: list[tuple[int, int, int]] = []
    # The extra depth of 0 acts as one more root, which closes the last document.
    depths = [*positions[starts[:-1]].tolist(), 0]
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
