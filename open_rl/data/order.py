"""The order in which training draws its tasks.

The task of a draw depends only on the seed and the draw's number, so a resumed run can continue the
order from a counter.
"""

from collections.abc import Sequence

import numpy as np


class Order:
    """An endless shuffled order of tasks, in which `order[n]` is the task of the nth draw.

    A task is drawn again only after every task of its source has been drawn.

    :param sizes: The number of tasks in each source.
    :param weights: Each source's relative share of any stretch of draws. With None, all sources are
        shuffled together as one.
    :param seed: The seed of the shuffles.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        self._sizes = list(sizes) if weights else [sum(sizes)]
        self._shares = np.array(weights or [1.0]) / sum(weights or [1.0])
        self._seed = seed
        self._shuffles: dict[tuple[int, int], np.ndarray] = {}
        self._schedule = np.empty((0, 2), np.int64)

    def __getitem__(self, draw: int) -> int:
        """Return the draw's index into the tasks of all sources, concatenated in order."""
        source, count = (0, draw) if len(self._sizes) == 1 else self._scheduled(draw)
        epoch, place = divmod(count, size := self._sizes[source])
        if (source, epoch) not in self._shuffles:
            self._shuffles.pop((source, epoch - 2), None)
            seed = [self._seed, epoch, source] if source else [self._seed, epoch]
            self._shuffles[source, epoch] = np.random.default_rng(seed).permutation(size)
        return sum(self._sizes[:source]) + int(self._shuffles[source, epoch][place])

    def _scheduled(self, draw: int) -> tuple[int, int]:
        """Return the source of a draw, and how many draws that source has had before it.

        A source's nth task is due at time (n + 0.5) / share, and draws go in order of that time.
        """
        if draw >= len(self._schedule):
            length = 2 * draw + 1024
            counts = (self._shares * (length + len(self._sizes))).astype(np.int64) + 2
            sources = np.repeat(np.arange(len(counts)), counts)
            ordinals = np.concatenate([np.arange(count) for count in counts])
            due = np.argsort((ordinals + 0.5) / self._shares[sources], kind="stable")[:length]
            self._schedule = np.stack([sources[due], ordinals[due]], axis=1)
        source, count = self._schedule[draw].tolist()
        return source, count
