"""A small sampler on transformers, with continuous batching, for machines without vLLM."""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from open_rl.errors import ActorError, says_out_of_gpu_memory
from open_rl.model.hf_model import load_hf_model
from open_rl.model.onednn import use_onednn
from open_rl.model.source import ModelSource
from open_rl.samplers.base import OUT_OF_MEMORY, ActorAffinity, Health, Sampling
from open_rl.samplers.embedded import grouped_attention
from open_rl.samplers.embedded.grouped_attention import GroupCache
from open_rl.samplers.embedded.prefix_cache import PrefixCache
from open_rl.types import Turn


@dataclass
class _Request:
    """One reply that is being sampled."""

    # This resolves to the version of the weights that sampled the reply's last token.
    done: asyncio.Future[int]
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass
class _Group:
    """The unfinished requests that arrived together with the same prompt and settings."""

    prompt: tuple[int, ...]
    sampling: Sampling
    requests: list[_Request]
    cache: GroupCache = field(init=False)
    # The version of the weights that computed the prompt's cache, or None before the prefill.
    version: int | None = None


class EmbeddedSampler:
    """A `Sampler` that runs the model in this process.

    Requests that arrive together with the same prompt share one prefill and its KV cache. The
    sampler also caches up to `remembered_tokens` tokens of finished requests, for their episodes'
    next turns.
    """

    def __init__(
        self,
        source: ModelSource,
        device: str = "cpu",
        precision: str = "float32",
        remembered_tokens: int = 0,
    ) -> None:
        self._prefixes = PrefixCache(remembered_tokens)
        self.version = 0
        options = {"dtype": precision, "attn_implementation": grouped_attention.NAME}
        self._model = load_hf_model(source, **options).to(device).requires_grad_(False)
        use_onednn(self._model)
        # A single thread both runs the model and loads weights, so an update falls between tokens.
        self._thread = ThreadPoolExecutor(1)
        self._loaded_version = self._steps = 0
        self._waiting: dict[tuple[tuple[int, ...], Sampling], list[_Request]] = defaultdict(list)
        self._decoding: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        pass

    async def close(self) -> None:
        pass

    def health(self) -> Health:
        return Health(progress=self._steps)

    async def generate(
        self,
        prompt_ids: np.ndarray,
        sampling: Sampling,
        seed: int,
        affinity: ActorAffinity | None = None,
    ) -> Turn:
        request = _Request(asyncio.get_running_loop().create_future(), np.random.default_rng(seed))
        self._waiting[tuple(prompt_ids.tolist()), sampling].append(request)
        if self._decoding is None or self._decoding.done():
            self._decoding = asyncio.create_task(self._decode())
        versions = (self.version, await request.done)
        return Turn.of(request.tokens, request.logprobs, versions)

    async def pause(self) -> dict[str, int]:
        self._update: list[str] = []
        return {}

    async def load_weights(self, info: dict[str, Any]) -> bool:
        self._update += info["paths"]
        return True

    async def resume(self, version: int) -> float:
        paused = await asyncio.wrap_future(self._thread.submit(self._load, self._update, version))
        self.version = version
        return paused

    def _load(self, paths: list[str], version: int) -> float:
        """Copy every weight from safetensors files into the model, and return the seconds taken."""
        start, missing = time.monotonic(), dict(self._model.named_parameters())
        for path in paths:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    missing.pop(name).copy_(file.get_tensor(name))
        assert not missing, f"the update lacks {', '.join(missing)}"
        self._loaded_version = version
        self.forget_prefixes()
        return time.monotonic() - start

    def forget_prefixes(self) -> None:
        """Empty the cache of finished requests."""
        self._prefixes.clear()

    async def _decode(self) -> None:
        """Run decoding steps until no request is left. New requests join between two steps."""
        groups: list[_Group] = []
        while groups or self._waiting:
            for (prompt, sampling), requests in self._waiting.items():
                groups.append(_Group(prompt, sampling, requests))
            self._waiting.clear()
            try:
                step = self._thread.submit(self._step, groups)
                finished, version = await asyncio.wrap_future(step)
            except Exception as error:
                if says_out_of_gpu_memory(str(error)):
                    error = ActorError(f"the embedded sampler {OUT_OF_MEMORY}")
                for request in (request for group in groups for request in group.requests):
                    request.done.set_exception(error)
                groups = []
                continue
            self._steps += 1
            for request in finished:
                request.done.set_result(version)
            groups = [group for group in groups if group.requests]

    @torch.inference_mode()
    def _step(self, groups: list[_Group]) -> tuple[list[_Request], int]:
        """Sample one token for every request, in a single forward pass.

        Return the requests that have finished, and the version of the weights that was used.
        """
        tokens: list[int] = []
        wanted: list[int] = []  # The indices in `tokens` whose logits are needed.
        positions, counts = [], []
        for group in groups:
            if group.version is None:
                # The prompt's last token is never taken from the cache, as its logits are needed.
                known = self._prefixes.longest(group.prompt[:-1])
                shape = (len(group.prompt), len(group.requests), group.sampling.max_tokens)
                group.cache, group.version = GroupCache(*shape, known), self._loaded_version
                tokens += group.prompt[group.cache.known_length :]
            else:
                tokens += [request.tokens[-1] for request in group.requests]
            positions += group.cache.positions
            counts.append(len(group.requests) if group.cache.sampled else 1)
            wanted += range(len(tokens) - counts[-1], len(tokens))
        device = self._model.device
        logits = self._model(
            torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(wanted, device=device),
            use_cache=False,
            caches=[group.cache for group in groups],
        ).logits[0]
        finished = []
        for group, rows in zip(groups, logits.split(counts), strict=True):
            # A prefill gives one row of logits, which all of the group's requests sample from.
            ended = _advance(group, rows.float().expand(len(group.requests), -1))
            # Keys and values that older weights computed must not serve a new request.
            reusable = self._prefixes.capacity and group.version == self._loaded_version
            for row in ended if reusable else ():
                seen = (*group.prompt, *group.requests[row].tokens[:-1])
                self._prefixes.add(seen, group.cache.sequence(row))
            finished += [group.requests[row] for row in ended]
            unfinished = [row for row in range(len(group.requests)) if row not in ended]
            if ended and unfinished:
                group.cache.keep(unfinished)
            group.requests = [group.requests[row] for row in unfinished]
        return finished, self._loaded_version


def _advance(group: _Group, logits: torch.Tensor) -> list[int]:
    """Append a token to each request, and return the indices of the requests that have ended."""
    sampling, requests = group.sampling, group.requests
    uniforms = [request.random.random() for request in requests]
    draws = logits.new_tensor(uniforms, dtype=torch.float64)
    tokens, logprobs = choose_tokens(logits, sampling, draws)
    group.cache.sampled += 1
    ended = []
    for row, (token, logprob) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True)):
        requests[row].tokens.append(token)
        requests[row].logprobs.append(logprob)
        if token in sampling.stop_ids or group.cache.sampled == sampling.max_tokens:
            ended.append(row)
    return ended


def choose_tokens(
    logits: torch.Tensor, sampling: Sampling, draws: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample a token for each row of `logits`, and return the tokens and their logprobs.

    `logits` has shape [rows, vocabulary]. `draws` holds one uniform number in [0, 1) for each row,
    so a reply depends on its own seed and not on the random draws of other requests. The logprobs
    are those of the distribution after temperature, top-k and top-p have been applied.
    """
    logits = logits / (sampling.temperature or 1.0)
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        tail = probs.cumsum(-1) - probs >= sampling.top_p
        logits = logits.masked_fill(tail.scatter(1, order, tail), -torch.inf)
    logprobs = logits.log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
