"""The embedded sampler's memory of finished turns, so that the next computes only what is new."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch

from open_rl.types import common_prefix


class PrefixCache:
    """Keys and values as [layer, 2, head, position, dim]. The oldest make room for the new."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[bytes, torch.Tensor] = OrderedDict()
        self._tokens = 0

    def clear(self) -> None:
        self._entries.clear()
        self._tokens = 0

    def add(self, tokens: Sequence[int], keys_and_values: torch.Tensor) -> None:
        key = np.array(tokens, np.int32).tobytes()
        self._tokens += 0 if key in self._entries else len(tokens)
        self._entries[key] = keys_and_values
        self._entries.move_to_end(key)
        while self._tokens > self.capacity:
            self._tokens -= self._entries.popitem(last=False)[1].shape[3]

    def longest(self, tokens: Sequence[int]) -> torch.Tensor | None:
        wanted = np.array(tokens, np.int32)
        matches = ((common_prefix(wanted, np.frombuffer(k, np.int32)), k) for k in self._entries)
        length, key = max(matches, default=(0, b""))
        return self._entries[key][:, :, :, :length] if length else None
