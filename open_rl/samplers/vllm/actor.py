"""The HTTP client of one vLLM server, from the server's start until it fails or is stopped."""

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
    """The actor has failed, so its requests must go to another actor."""


class Actor:
    """One start of one vLLM server. A restarted server gets a new `Actor`.

    Once the actor is lost, every pending and later request to it raises `Lost`.
    """

    def __init__(self, server: Server) -> None:
        self.server, self.world_size, self.requests = server, 1, 0
        # This id prefixes the names of our weight versions and prefix caches. A user's server
        # outlives the run, so a version number alone could refer to another run's weights.
        self.id = secrets.token_hex(4)
        # The version of the actor's weights, or None until it has weights from this run.
        self.version: int | None = None
        # Whether the actor may serve requests. A restarted actor must first pass the parity check.
        self.admitted = True
        # This future resolves to the reason why the actor was lost.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # Each request opens a new connection, which costs little. The server could close a
        # kept-alive connection just as a request was sent on it.
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        unix = aiohttp.UnixConnector(str(server.socket), **options) if server.socket else None
        connector, no_timeout = unix or aiohttp.TCPConnector(**options), aiohttp.ClientTimeout()
        self._session = aiohttp.ClientSession(server.url, connector=connector, timeout=no_timeout)

    def give_up(self, reason: str) -> Lost:
        """Mark the actor as lost, and return the error to raise. The first reason given is kept."""
        if not self.lost.done():
            self.lost.set_result(reason)
        return Lost(self.lost.result())

    async def close(self) -> None:
        self.give_up("was stopped")
        await self._session.close()

    async def wait_until_up(self, timeout: float) -> None:
        """Wait until the server answers. Refuse a TCP server that does not demand the secret."""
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
        """Read the number of devices, and clear what an earlier run left on a user's server."""
        self.world_size = (await self._call("GET", "/get_world_size"))["world_size"]
        if self.server.process:
            return
        await self.post("/abort_requests", {})
        if (await self._call("GET", "/is_paused"))["is_paused"]:
            # A killed run may have left an update open. If none is open, this request just fails.
            with suppress(aiohttp.ClientError):
                await self._send("POST", "/finish_weight_update", {})

    async def watch(self, timeout: float) -> None:
        """Probe the server until it is lost, and then raise `Lost`.

        The engine's own loop answers this route between two tokens, so the probe detects a hung
        engine even when the HTTP server is alive.
        """
        while True:
            try:
                # asyncio.wait_for is avoided here, because it can swallow a cancellation.
                async with asyncio.timeout(timeout):
                    await self._call("GET", "/weight_info")
            except TimeoutError:
                raise self.give_up(f"hung for {timeout:g} s (actor.hang_timeout)") from None
            await asyncio.wait([self.lost], timeout=_PROBE_SECONDS)

    async def name_weights(self, route: str, key: str, version: int) -> None:
        """Tell vLLM which version its weights are, by posting their name to `route` under `key`."""
        await self.post(route, {key: f"{self.id}-{version}"})
        self.version = version

    async def generate(self, prompt_ids: np.ndarray, sampling: Sampling, oldest: int) -> Turn:
        """Sample one reply. `oldest` is the oldest version of the weights whose cache it may reuse.

        The request carries no seed, because a generator for each request would slow every decoding
        step.
        """
        parameters = asdict(sampling)
        parameters["stop_token_ids"] = parameters.pop("stop_ids")
        # Without this, vLLM keeps objects for each token in flight, and stalls to collect garbage.
        parameters["flat_logprobs"] = True
        request = {
            "token_ids": prompt_ids.tolist(),
            "sampling_params": {**parameters, "logprobs": 0, "detokenize": False},
            # The prefix cache survives an update. Under this salt it has nothing older than
            # `oldest`.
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
        """Send a request, and raise `Lost` if it fails or if the actor is lost meanwhile."""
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
            # The request itself is at fault, so another actor would refuse it too.
            if not response.ok:
                raise ActorError(f"vLLM refused {route}: {await response.text():.400}")
            return await response.json()
