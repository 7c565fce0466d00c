"""Admits work while it fits the sampler, since a full vLLM evicts replies and redoes them."""

import asyncio

import numpy as np


class CacheBudget:
    """Counts the KV-cache `tokens` and the concurrent `requests` that all actors can hold."""

    def __init__(self, tokens: int, requests: int) -> None:
        self._capacity = np.array([tokens, requests])
        self._used = np.zeros(2, np.int64)
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve(self, tokens: int, requests: int) -> None:
        """Wait for room, in order of arrival. Work that is larger than the cache runs alone."""
        async with self._queue:
            while not self.fits(tokens, requests):
                self._freed.clear()
                await self._freed.wait()
            self._used += (tokens, requests)

    def fits(self, tokens: int, requests: int) -> bool:
        free = self._capacity - self._used
        return not self._used.any() or bool((free >= (tokens, requests)).all())

    def take_request(self) -> None:
        """Count the request of a later turn, which goes ahead of new work and so never waits."""
        self._used += (0, 1)

    def release(self, tokens: int, requests: int) -> None:
        self._used -= (tokens, requests)
        self._freed.set()
