"""Keeps the keys and values of finished turns, so that the next turn computes only new tokens."""

from collections.abc import Sequence

import numpy as np
import torch

from open_rl.types import common_prefix


class PrefixCache:
    """Maps token sequences to their keys and values, and evicts the oldest entries first.

    An entry has shape [layers, 2, KV heads, positions, head dim]. `capacity` is a number of tokens.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[bytes, torch.Tensor] = {}

    def clear(self) -> None:
        self._entries.clear()

    def add(self, tokens: Sequence[int], keys_and_values: torch.Tensor) -> None:
        key = np.array(tokens, np.int32).tobytes()
        self._entries.pop(key, None)  # A repeated sequence becomes the newest entry.
        self._entries[key] = keys_and_values
        while sum(entry.shape[3] for entry in self._entries.values()) > self.capacity:
            del self._entries[next(iter(self._entries))]

    def longest(self, tokens: Sequence[int]) -> torch.Tensor | None:
        """Return the keys and values of the longest cached prefix of `tokens`, if there is one."""
        wanted = np.array(tokens, np.int32)
        matches = ((common_prefix(wanted, np.frombuffer(k, np.int32)), k) for k in self._entries)
        length, key = max(matches, default=(0, b""))
        return self._entries[key][:, :, :, :length] if length else None
