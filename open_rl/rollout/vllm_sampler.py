"""Samples from a vLLM server, and updates its weights, over its private socket."""

import asyncio
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from open_rl.episode import Episode
from open_rl.errors import ActorError
from open_rl.rollout.sampler import Sampling


class VLLMSampler:
    """Fails if requests are waiting and none has been answered for `timeout` seconds."""

    def __init__(self, socket: Path, timeout: float) -> None:
        self.version = 0
        self._socket, self._timeout = socket, timeout
        self._last_answer = 0.0

    async def connect(self) -> None:
        """Waits until the server is up."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                await self._post("/init_weight_transfer_engine", {"init_info": {}})
                return
            except ActorError as error:
                refused = isinstance(error.__cause__, aiohttp.ClientConnectorError)
                if not refused or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.2)

    async def generate(self, prompt_ids: np.ndarray, sampling: Sampling, seed: int) -> Episode:
        """Ignores `seed`: a generator per request would slow every decoding step."""
        version, parameters = self.version, asdict(sampling)
        parameters["stop_token_ids"] = parameters.pop("stop_ids")
        request = {
            "token_ids": prompt_ids.tolist(),
            "sampling_params": {**parameters, "logprobs": 0, "detokenize": False},
            # The prefix cache outlives an update, so each version gets a cache of its own.
            "cache_salt": f"version-{version}",
        }
        (choice,) = (await self._post("/inference/v1/generate", request))["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise ActorError(f"vLLM ended a reply with {choice['finish_reason']!r}")
        logprobs = np.array([entry["logprob"] for entry in choice["logprobs"]["content"]])
        newest = choice["weight_versions"][-1]["version"]
        versions = (version, 0 if newest == "default" else int(newest))
        return Episode(prompt_ids, choice["token_ids"], logprobs, policy_versions=versions)

    async def update_weights(self, transfer: dict[str, Any], version: int) -> None:
        # Replies in flight keep their cache. Their logprobs are those that they were really
        # sampled with, so the importance weight stays right.
        await self._post("/pause?mode=keep&clear_cache=false")
        await self._post("/start_weight_update")
        await self._post("/update_weights", {"update_info": transfer})
        await self._post("/finish_weight_update", {"weight_version": str(version)})
        self.version = version
        await self._post("/resume")

    async def _post(self, route: str, body: Any = None) -> Any:
        request = asyncio.create_task(self._send(route, body))
        sent = time.monotonic()
        while not request.done():
            patience = max(sent, self._last_answer) + self._timeout - time.monotonic()
            if patience <= 0:
                request.cancel()
                raise ActorError(f"vLLM answered nothing for {self._timeout:g} s (actor.timeout)")
            await asyncio.wait([request], timeout=patience)
        self._last_answer = time.monotonic()
        return request.result()

    async def _send(self, route: str, body: Any) -> Any:
        # A kept connection would race with the server closing it, and a new one costs little.
        connector = aiohttp.UnixConnector(str(self._socket))
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector, timeout=aiohttp.ClientTimeout()
                ) as session,
                session.post(f"http://vllm{route}", json=body) as response,
            ):
                if not response.ok:
                    raise ActorError(f"vLLM refused {route}: {await response.text():.400}")
                return await response.json()
        except aiohttp.ClientError as error:
            raise ActorError(f"vLLM did not answer {route}: {error}") from error
