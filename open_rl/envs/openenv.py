"""A client of an OpenEnv server, with a session for each episode."""

import asyncio
import json
import re
import zlib
from functools import cache
from typing import Any

import aiohttp
from pydantic_core import from_json

from open_rl.envs.env import Env, Feedback, Tool
from open_rl.errors import ConfigError, EnvError, OpenRLError, nearest

# The action classes for which a server answers list_tools and call_tool.
MCP_ACTIONS = {"Action", "CallToolAction", "ListToolsAction"}
_schemas: dict[str, dict[str, Any]] = {}


class OpenEnv(Env):
    def __init__(
        self,
        url: str,
        action_field: str | None = None,
        observation_fields: list[str] | None = None,
        timeout: float = 60.0,
    ) -> None:
        # The config is saved and logged, so it is no place for a secret. Nor is this message.
        if not re.fullmatch(r"https?://[^@?#\s]+", str(url)):
            raise ConfigError("openenv: url must be http(s)://HOST, with no credentials or query")
        try:
            from openenv.core.generic_client import GenericEnvClient
        except ImportError as error:
            raise OpenRLError(f'{error}: pip install ".[openenv]"') from error
        self.url, self.timeout = url.rstrip("/"), timeout
        self.action_field, self.observation_fields = action_field, observation_fields
        self.client: Any = GenericEnvClient(
            url, connect_timeout_s=timeout, message_timeout_s=timeout, websocket_ping_timeout_s=None
        )
        # Left alone, it replaces a lost session with a new one that was never reset.
        self.client._ensure_connected = lambda: asyncio.sleep(0)

    async def reset(self, row: dict[str, Any]) -> str | None:
        schema = await _schema(self.url, self.timeout)
        self.is_mcp = schema["action"].get("title") in MCP_ACTIONS
        self.instruction = self._instruction(schema["action"])
        seed = row.get("seed")
        if seed is None:  # Or the server would draw another problem for each sample of a group.
            seed = zlib.crc32(json.dumps(row, sort_keys=True, default=str).encode())
        await self._wait_for_session()
        first = (await self.client.reset(seed=int(seed))).observation
        known = {**schema["observation"].get("properties", {}), **first}
        for name in self.observation_fields or ():
            if name not in known:
                raise ConfigError(f"openenv: no observation field {name}; {nearest(name, known)}")
        if self.is_mcp:
            listed = (await self.client.step({"type": "list_tools"})).observation
            if not listed.get("tools"):
                raise OpenRLError(f"openenv: {self.url} lists no tools: {listed}")
            self.tools = [self._tool(**tool) for tool in listed["tools"]]
        return "\n\n".join(filter(None, [self._text(first), self.instruction])) or None

    async def step(self, reply: str) -> Feedback:
        if self.is_mcp:
            return Feedback(done=True)
        if self.action_field:
            return await self._act({self.action_field: reply.strip()})
        try:
            action = from_json(reply[reply.find("{") : reply.rfind("}") + 1].encode())
        except ValueError:
            return Feedback(f"Error: that is not valid JSON. {self.instruction}")
        return await self._act(action)

    async def close(self) -> None:
        await self.client.close()

    def _instruction(self, action: dict[str, Any]) -> str:
        fields = {k: v for k, v in action.get("properties", {}).items() if k != "metadata"}
        if self.action_field:
            if self.action_field not in fields or {*action.get("required", ())} - {
                self.action_field
            }:
                raise ConfigError(f"openenv: action_field alone must fill an action: {[*fields]}")
            return ""
        shown = json.dumps(action | {"properties": fields}, ensure_ascii=False)
        return "" if self.is_mcp else f"Reply with one JSON object of this schema: {shown}"

    async def _wait_for_session(self) -> None:
        async with _queue(self.url, asyncio.get_running_loop()):
            while True:
                await self.client.connect()
                try:
                    await self.client.state()  # A full server accepts the socket, then says so.
                    return
                except RuntimeError as error:
                    if _code(error) in ("EXECUTION_ERROR", "VALIDATION_ERROR"):
                        return  # Admitted, but there is no state before a reset.
                    if _code(error) != "CAPACITY_REACHED":
                        raise
                await self.client.disconnect()
                await asyncio.sleep(0.2)

    async def _act(self, action: dict[str, Any]) -> Feedback:
        try:
            result = await self.client.step(action)
        except RuntimeError as error:
            if _code(error) not in ("VALIDATION_ERROR", "EXECUTION_ERROR", "SESSION_ERROR"):
                raise
            # The server drops the session if one of the action's own validators rejects it.
            return Feedback(
                f"{error} {self.instruction}".strip(), done=_code(error) == "SESSION_ERROR"
            )
        text = _tool_text(result.observation) if self.is_mcp else self._text(result.observation)
        return Feedback(text or "(no output)", float(result.reward or 0), bool(result.done))

    def _tool(self, name: str, description: str, input_schema: dict[str, Any]) -> Tool:
        async def call(**arguments: Any) -> Feedback:
            try:
                return await self._act(
                    {"type": "call_tool", "tool_name": name, "arguments": arguments}
                )
            except Exception as error:  # As it is, it would pass for the model's mistake.
                raise EnvError(f"openenv: {type(error).__name__}: {error}") from error

        function = {"name": name, "description": description, "parameters": input_schema}
        return Tool({"type": "function", "function": function}, call)

    def _text(self, observation: dict[str, Any]) -> str:
        # Servers put what the player should not see, such as the answer, in metadata.
        names = self.observation_fields or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if observation.get(name) is not None}
        if len(names) == 1:
            return _plain(shown.get(names[0], ""))
        return "\n".join(f"{name}: {_plain(value)}" for name, value in shown.items())


def _tool_text(observation: dict[str, Any]) -> str:
    if observation.get("error"):
        return f"Error: {observation['error']['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", f"({part.get('type')})") for part in result["content"])
    return _plain(result)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _code(error: Exception) -> str:
    """The client keeps the server's error code only at the end of its message."""
    return str(error).rpartition("(code: ")[2].removesuffix(")")


@cache
def _queue(url: str, loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Episodes are admitted in order, and only the first few keep asking a full server."""
    return asyncio.Semaphore(8)


async def _schema(url: str, timeout: float) -> dict[str, Any]:
    if url not in _schemas:
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as http,
                http.get(f"{url}/schema", raise_for_status=True) as response,
            ):
                _schemas[url] = await response.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise OpenRLError(f"openenv: no OpenEnv server answers at {url}: {error}") from error
    return _schemas[url]
