"""ASGI middleware that guards every route of a vLLM server which listens on a TCP port.

vLLM's own `--api-key` does not cover the routes that replace the weights.
"""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

SECRET_VARIABLE = "OPEN_RL_SECRET"
MIDDLEWARE = "open_rl.cluster.guard.RequireSecret"

Send = Callable[[dict[str, Any]], Awaitable[None]]


class RequireSecret:
    """Refuses every request whose bearer token is not the secret in `OPEN_RL_SECRET`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        if not os.environ.get(SECRET_VARIABLE):
            raise ValueError(f"{SECRET_VARIABLE} is not set")
        self._app, self._expected = app, f"Bearer {os.environ[SECRET_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
