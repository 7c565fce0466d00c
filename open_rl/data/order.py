"""The order in which training draws its tasks: a function of the seed and the draw alone."""

from collections.abc import Sequence

import numpy as np


class Order:
    """Without weights, the sources are shuffled as one. With them, each gets its share of any
    stretch of draws. Either way, a task comes again only once its source has run out.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        self._sizes = list(sizes) if weights else [sum(sizes)]
        self._shares = np.array(weights or [1.0]) / sum(weights or [1.0])
        self._seed = seed
        self._shuffles: dict[tuple[int, int], np.ndarray] = {}
        self._schedule = np.empty((0, 2), np.int64)

    def __getitem__(self, draw: int) -> int:
        """An index into the tasks of all sources, one source after another."""
        source, count = (0, draw) if len(self._sizes) == 1 else self._scheduled(draw)
        epoch, place = divmod(count, size := self._sizes[source])
        if (source, epoch) not in self._shuffles:
            self._shuffles.pop((source, epoch - 2), None)
            seed = [self._seed, epoch, source] if source else [self._seed, epoch]
            self._shuffles[source, epoch] = np.random.default_rng(seed).permutation(size)
        return sum(self._sizes[:source]) + int(self._shuffles[source, epoch][place])

    def _scheduled(self, draw: int) -> tuple[int, int]:
        """The source of a draw, and how many it gave before. Its nth is due at n / share."""
        if draw >= len(self._schedule):
            length = 2 * draw + 1024
            counts = (self._shares * (length + len(self._sizes))).astype(np.int64) + 2
            sources = np.repeat(np.arange(len(counts)), counts)
            ordinals = np.concatenate([np.arange(count) for count in counts])
            due = np.argsort((ordinals + 0.5) / self._shares[sources], kind="stable")[:length]
            self._schedule = np.stack([sources[due], ordinals[due]], axis=1)
        source, count = self._schedule[draw].tolist()
        return source, count
