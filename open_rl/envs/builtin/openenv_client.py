"""OpenEnv's WebSocket protocol.

The library's own client cannot be installed beside vLLM, since they want different versions of
`mcp`. It would also replace a lost session with one that was never reset.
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
    """An error that the server sent, with its code."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class OpenEnvClient:
    """One session. A lost connection or a slow answer raises an EnvError."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._http: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def schema(self) -> dict[str, Any]:
        if self._url not in _schemas:
            try:
                async with self._session().get(f"{self._url}/schema") as response:
                    _schemas[self._url] = await response.json()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise EnvError(f"no OpenEnv server answers at {self._url}: {error}") from None
        return _schemas[self._url]

    async def connect(self) -> None:
        """Waits until the server has a free session."""
        async with _connect_slots(self._url, asyncio.get_running_loop()):
            while True:
                url = f"{self._url}/ws"
                self._socket = await self._session().ws_connect(
                    url, max_msg_size=_MAX_MESSAGE_BYTES
                )
                self._answer = asyncio.create_task(self._socket.receive())
                try:
                    await self.ask("state")  # A full server accepts the socket, then says so.
                    return
                except ServerError as error:
                    if error.code in ("EXECUTION_ERROR", "VALIDATION_ERROR"):
                        return  # Admitted, but there is no state before a reset.
                    if error.code != "CAPACITY_REACHED":
                        raise
                await self._socket.close()
                await asyncio.sleep(0.2)

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        assert self._socket is not None
        with suppress(ConnectionError):  # It may have details why it closed.
            await self._socket.send_json({"type": kind} | ({} if data is None else {"data": data}))
        done, _ = await asyncio.wait([self._answer], timeout=self._timeout)
        if not done or (message := self._answer.result()).type != aiohttp.WSMsgType.TEXT:
            cause = "the connection is lost" if done else "it passed its `timeout`"
            raise EnvError(f"openenv: {self._url} did not answer: {cause}")
        # The server's pings are answered only while we listen, and a turn may take minutes.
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
    """Episodes are admitted in order, and only the first few keep asking a full server."""
    return asyncio.Semaphore(8)
