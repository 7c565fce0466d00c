"""The embedded sampler's KV cache and attention, where a group's replies share one prompt.

Importing this module registers the attention function with transformers under `NAME`. In the shapes
below, an axis of size 2 holds the keys and then the values.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

NAME = "open_rl_grouped"
# A prefill that needs an explicit mask takes this many queries at a time, so that the size of a
# mask is linear in the length of the prompt.
_MASKED_QUERIES = 512


class GroupCache:
    """The keys and values of one prompt and of all the replies to it.

    The first forward pass takes the prompt, and each later pass takes one token of each reply.
    `known` holds the keys and values of a prefix of the prompt, if they are cached. Its shape is
    [layers, 2, KV heads, positions, head dim].
    """

    def __init__(
        self, prompt_length: int, replies: int, max_tokens: int, known: torch.Tensor | None = None
    ) -> None:
        self._known, self.known_length = known, 0 if known is None else known.shape[3]
        self.prompt_length, self.replies, self._max_tokens = prompt_length, replies, max_tokens
        # The number of tokens sampled so far for each reply.
        self.sampled = 0
        # For each layer, a tensor of shape [2, KV heads, prompt length, head dim].
        self._prompt: dict[int, torch.Tensor] = {}
        # For each layer, a tensor of shape [2, KV heads, replies, max tokens, head dim].
        self._reply: dict[int, torch.Tensor] = {}

    @property
    def positions(self) -> list[int]:
        """The position of each token that the next forward pass takes."""
        if not self.sampled:
            return list(range(self.known_length, self.prompt_length))
        return [self.prompt_length + self.sampled - 1] * self.replies

    def sequence(self, row: int) -> torch.Tensor:
        """Return the keys and values of the prompt and one reply, in the same layout as `known`.

        The reply's last token is left out, because it has not been through the model.
        """
        replies = (cache[:, :, row, : self.sampled - 1] for cache in self._reply.values())
        layers = zip(self._prompt.values(), replies, strict=True)
        return torch.stack([torch.cat(prompt_and_reply, dim=2) for prompt_and_reply in layers])

    def keep(self, rows: list[int]) -> None:
        """Drop every reply except those whose indices are in `rows`."""
        for layer, cache in self._reply.items():
            cache[:, :, : len(rows), : self.sampled] = cache[:, :, rows, : self.sampled]
            self._reply[layer] = cache[:, :, : len(rows)]
        self.replies = len(rows)

    def attend(
        self, layer: int, q: torch.Tensor, kv: torch.Tensor, window: int | None
    ) -> torch.Tensor:
        """Store the new keys and values of one layer, and return its attention output.

        `q` is already scaled, and has shape [heads, tokens, head dim]. `kv` has shape
        [2, KV heads, tokens, head dim]. The result has shape [tokens, heads, head dim].
        """
        if not self.sampled:
            return self._prefill(layer, q, kv, window)
        _, heads, replies, dim = kv.shape
        self._reply[layer][:, :, :, self.sampled - 1] = kv
        first = max(0, self.prompt_length + self.sampled - window) if window else 0
        prompt = self._prompt[layer][:, :, first:]
        reply = self._reply[layer][:, :, :, max(0, first - self.prompt_length) : self.sampled]
        # The queries become [KV heads, replies, queries per KV head, head dim]. One product then
        # scores all replies against the prompt, and one softmax covers the prompt and the reply.
        q = q.view(heads, -1, replies, dim).transpose(1, 2).contiguous()
        on_prompt = (q.flatten(1, 2) @ prompt[0].mT).view(*q.shape[:3], prompt.shape[2])
        weights = torch.cat([on_prompt, q @ reply[0].mT], dim=-1).softmax(-1)
        on_prompt, on_reply = weights.split([prompt.shape[2], reply.shape[3]], dim=-1)
        output = (on_prompt.flatten(1, 2) @ prompt[1]).view_as(q) + on_reply @ reply[1]
        return output.transpose(0, 1).flatten(1, 2)

    def _prefill(
        self, layer: int, q: torch.Tensor, kv: torch.Tensor, window: int | None
    ) -> torch.Tensor:
        """Attend over the uncached part of the prompt, and allocate the replies' cache."""
        if self._known is not None:
            kv = torch.cat([self._known[layer], kv], dim=2)
        _, heads, length, dim = kv.shape
        self._prompt[layer] = kv.contiguous()
        self._reply[layer] = kv.new_empty(2, heads, self.replies, self._max_tokens, dim)
        attend = partial(F.scaled_dot_product_attention, scale=1.0, enable_gqa=True)
        window = window or length
        if not self.known_length and length <= window:
            return attend(q[None], kv[:1], kv[1:], is_causal=True)[0].transpose(0, 1)
        output = torch.empty_like(q)
        for start in range(self.known_length, length, _MASKED_QUERIES):
            first, stop = max(0, start + 1 - window), min(start + _MASKED_QUERIES, length)
            mask = q.new_ones(stop - start, stop - first, dtype=torch.bool).tril_(start - first)
            mask.triu_(start - first + 1 - window)
            rows = slice(start - self.known_length, stop - self.known_length)
            seen = kv[:, :, first:stop]
            output[:, rows] = attend(q[None, :, rows], seen[:1], seen[1:], mask)[0]
        return output.transpose(0, 1)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    caches: list[GroupCache],
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within each group. transformers calls this in place of its own attention.

    The tokens of all groups pass through the model as one row, and only attention separates them.
    `query` has shape [1, heads, tokens, head dim], and the result [1, tokens, heads, head dim].
    """
    sizes = [c.replies if c.sampled else c.prompt_length - c.known_length for c in caches]
    queries, pairs = (query[0] * scaling).split(sizes, 1), torch.cat([key, value]).split(sizes, 2)
    outputs = [
        cache.attend(module.layer_idx, q, kv, sliding_window)
        for cache, q, kv in zip(caches, queries, pairs, strict=True)
    ]
    return torch.cat(outputs)[None], None


AttentionInterface.register(NAME, _attend)
