"""A client for OpenEnv's WebSocket protocol.

OpenEnv's own client cannot be installed beside vLLM, because the two need different versions of
`mcp`. That client would also replace a lost session with a new one that was never reset.
"""

import asyncio
from contextlib import suppress
from functools import cache
from typing import Any

import aiohttp

from open_rl.errors import EnvError

_MAX_MESSAGE_BYTES = 100 * 2**20
_schemas: dict[str, dict[str, Any]] = {}


class ServerError(EnvError):
    """An error message that the server sent. `code` is the server's name for the kind of error."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class OpenEnvClient:
    """Holds one session on a server. A lost connection or a slow answer raises EnvError."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._http: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def schema(self) -> dict[str, Any]:
        """Return the server's action and observation schemas, fetching them once per process."""
        if self._url not in _schemas:
            try:
                async with self._session().get(f"{self._url}/schema") as response:
                    _schemas[self._url] = await response.json()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise EnvError(f"no OpenEnv server answers at {self._url}: {error}") from None
        return _schemas[self._url]

    async def connect(self) -> None:
        """Open a session, retrying until the server has room for one."""
        url, session = f"{self._url}/ws", self._session()
        async with _connect_slots(self._url, asyncio.get_running_loop()):
            while True:
                self._socket = await session.ws_connect(url, max_msg_size=_MAX_MESSAGE_BYTES)
                self._answer = asyncio.create_task(self._socket.receive())
                try:
                    # A full server accepts the socket, and reports that it is full in a message.
                    await self.ask("state")
                    return
                except ServerError as error:
                    # These codes mean that the session is open, but has no state before a reset.
                    if error.code in ("EXECUTION_ERROR", "VALIDATION_ERROR"):
                        return
                    if error.code != "CAPACITY_REACHED":
                        raise
                await self._socket.close()
                await asyncio.sleep(0.2)

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send one message and return the data of the answer. Raise ServerError for an error."""
        assert self._socket is not None
        with suppress(ConnectionError):
            # If the server has closed the socket, its reason may still be waiting to be read.
            await self._socket.send_json({"type": kind} | ({} if data is None else {"data": data}))
        done, _ = await asyncio.wait([self._answer], timeout=self._timeout)
        if not done or (message := self._answer.result()).type != aiohttp.WSMsgType.TEXT:
            cause = "the connection is lost" if done else "it passed its `timeout`"
            raise EnvError(f"openenv: {self._url} did not answer: {cause}")
        # Keep listening: aiohttp answers pings only in `receive`, and a turn may take minutes.
        self._answer = asyncio.create_task(self._socket.receive())
        if (answer := message.json())["type"] == "error":
            details = answer["data"]
            raise ServerError(f"Server error: {details.get('message')}", details.get("code", ""))
        return answer["data"]

    async def close(self) -> None:
        if self._socket is not None:
            with suppress(ConnectionError):
                await self._socket.send_json({"type": "close"})
            await self._socket.close()
        if self._http:
            await self._http.close()

    def _session(self) -> aiohttp.ClientSession:
        limit = aiohttp.ClientTimeout(self._timeout)
        self._http = self._http or aiohttp.ClientSession(timeout=limit, raise_for_status=True)
        return self._http


@cache
def _connect_slots(url: str, loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Return the semaphore that admits episodes in order, so only a few poll a full server."""
    return asyncio.Semaphore(8)
