"""One vLLM server, from when it starts until it is lost."""

import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import aiohttp
import numpy as np

from open_rl.cluster.guard import MIDDLEWARE, SECRET_VARIABLE
from open_rl.errors import ActorError
from open_rl.samplers.base import Sampling
from open_rl.samplers.vllm.server import Server
from open_rl.system.processes import describe_exit
from open_rl.types import Turn

_PROBE_SECONDS = 1.0


class Lost(Exception):
    """The actor has failed, and its requests have to go to another."""


class Actor:
    def __init__(self, server: Server) -> None:
        self.server, self.world_size, self.requests = server, 1, 0
        # Names our weights and their caches, which on the user's server outlive this run.
        self.id = secrets.token_hex(4)
        # Of the weights that it has, once they are ours.
        self.version: int | None = None
        # A restarted actor is admitted once it has passed the parity check.
        self.admitted = True
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # A kept connection would race with the server closing it, and a new one costs little.
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        self._session = aiohttp.ClientSession(
            server.url,
            connector=aiohttp.UnixConnector(str(server.socket), **options)
            if server.socket
            else aiohttp.TCPConnector(**options),
            timeout=aiohttp.ClientTimeout(),
        )

    def give_up(self, reason: str) -> Lost:
        if not self.lost.done():
            self.lost.set_result(reason)
        return Lost(self.lost.result())

    async def close(self) -> None:
        self.give_up("was stopped")
        await self._session.close()

    async def wait_until_up(self, timeout: float) -> None:
        deadline, process = time.monotonic() + timeout, self.server.process
        while True:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(10), self._session.get("/get_world_size") as response:
                    if response.status < 500:
                        break
            if process and process.ended.is_set():
                raise self.give_up(describe_exit(process.status))
            if time.monotonic() > deadline:
                raise self.give_up(f"did not come up in {timeout:g} s (actor.timeout)")
            await asyncio.sleep(0.2)
        if not self.server.socket and response.status not in (401, 403):
            raise ActorError(
                f"{self.server.url} answers without the secret, so whoever reaches it can change "
                f"its weights or run code. Start it with --middleware {MIDDLEWARE}"
            )

    async def take_over(self) -> None:
        self.world_size = (await self._call("GET", "/get_world_size"))["world_size"]
        if self.server.process:
            return
        await self.post("/abort_requests", {})
        if (await self._call("GET", "/is_paused"))["is_paused"]:
            # A run that was killed may have left an update open. If not, this is refused.
            with suppress(aiohttp.ClientError):
                await self._send("POST", "/finish_weight_update", {})

    async def watch(self, timeout: float) -> None:
        """Until it is lost. The engine's own loop answers this route, between two tokens."""
        while True:
            try:
                async with asyncio.timeout(timeout):  # wait_for can swallow a cancellation.
                    await self._call("GET", "/weight_info")
            except TimeoutError:
                raise self.give_up(f"hung for {timeout:g} s (actor.hang_timeout)") from None
            await asyncio.wait([self.lost], timeout=_PROBE_SECONDS)

    async def name_weights(self, route: str, key: str, version: int) -> None:
        await self.post(route, {key: f"{self.id}-{version}"})
        self.version = version

    async def generate(self, prompt_ids: np.ndarray, sampling: Sampling, oldest: int) -> Turn:
        """Sends no seed: a generator per request would slow every decoding step."""
        parameters = asdict(sampling)
        parameters["stop_token_ids"] = parameters.pop("stop_ids")
        # Else vLLM keeps objects for each token in flight, and stalls to collect its garbage.
        parameters["flat_logprobs"] = True
        request = {
            "token_ids": prompt_ids.tolist(),
            "sampling_params": {**parameters, "logprobs": 0, "detokenize": False},
            # The prefix cache outlives an update, and under this name holds nothing older.
            "cache_salt": f"{self.id}-{oldest}",
        }
        self.requests += 1
        try:
            (choice,) = (await self.post("/inference/v1/generate", request))["choices"]
        finally:
            self.requests -= 1
        if choice["finish_reason"] not in ("stop", "length"):
            raise self.give_up(f"ended a reply with {choice['finish_reason']!r}")
        used = [span["version"] for span in choice["weight_versions"]]
        if not all(name.startswith(f"{self.id}-") for name in used):
            raise self.give_up("answered with weights that this run did not give it")
        logprobs = np.array([entry["logprob"] for entry in choice["logprobs"]["content"]])
        versions = (oldest, int(used[-1].removeprefix(f"{self.id}-")))
        return Turn.of(choice["token_ids"], logprobs, versions)

    async def post(self, route: str, body: Any = None) -> Any:
        return await self._call("POST", route, body)

    async def _call(self, method: str, route: str, body: Any = None) -> Any:
        if self.lost.done():
            raise Lost(self.lost.result())
        request = asyncio.create_task(self._send(method, route, body))
        try:
            await asyncio.wait([request, self.lost], return_when=asyncio.FIRST_COMPLETED)
            if not request.done():
                raise Lost(self.lost.result())
            return request.result()
        except aiohttp.ClientError as error:
            raise self.give_up(f"failed at {route}: {error}") from None
        finally:
            request.cancel()

    async def _send(self, method: str, route: str, body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self.server.secret}"}
        async with self._session.request(method, route, json=body, headers=headers) as response:
            if response.status == 401:
                raise ActorError(f"{self.server.url} has another secret than {SECRET_VARIABLE}")
            if response.status >= 500:
                raise aiohttp.ClientError(f"{await response.text():.400}")
            if not response.ok:  # Any other actor would refuse it too.
                raise ActorError(f"vLLM refused {route}: {await response.text():.400}")
            return await response.json()
