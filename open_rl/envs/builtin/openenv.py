"""The `openenv` environment, which runs each episode as one session on an OpenEnv server."""

import json
import re
import zlib
from typing import Any

from pydantic_core import from_json

from open_rl.envs.builtin.openenv_client import OpenEnvClient, ServerError
from open_rl.envs.env import Env, Feedback, Tool
from open_rl.errors import ConfigError, OpenRLError, nearest

# A server with one of these action classes offers MCP tools, through list_tools and call_tool.
MCP_ACTIONS = {"Action", "CallToolAction", "ListToolsAction"}


class OpenEnv(Env):
    """Sends the model's replies to the server as actions, or offers it the server's MCP tools.

    :param url: The server's address.
    :param action_field: The field of the action that the reply's text fills. Without it, the model
        is asked to write each action as JSON.
    :param observation_fields: The fields that the model sees. The default is all but `metadata`.
    :param timeout: The seconds to wait for each answer from the server.
    """

    def __init__(
        self,
        url: str,
        action_field: str | None = None,
        observation_fields: list[str] | None = None,
        timeout: float = 60.0,
    ) -> None:
        # The config is saved and logged, so the URL must hold no secret. The error omits the URL
        # for the same reason.
        if not re.fullmatch(r"https?://[^@?#\s]+", str(url)):
            raise ConfigError("openenv: url must be http(s)://HOST, with no credentials or query")
        self.url = url.rstrip("/")
        self.action_field, self.observation_fields = action_field, observation_fields
        self.client = OpenEnvClient(self.url, timeout)

    async def reset(self, row: dict[str, Any]) -> str | None:
        schema = await self.client.schema()
        self.is_mcp = schema["action"].get("title") in MCP_ACTIONS
        self.instruction = self._instruction(schema["action"])
        seed = row.get("seed")
        # Without a seed, the server would draw a different problem for each episode of a group.
        if seed is None:
            seed = zlib.crc32(json.dumps(row, sort_keys=True, default=str).encode())
        await self.client.connect()
        first = (await self.client.ask("reset", {"seed": int(seed)}))["observation"]
        # Preflight compares attributes between episodes, so this exposes hidden fields to it.
        self.first_observation = first
        known = {**schema["observation"].get("properties", {}), **first}
        for name in self.observation_fields or ():
            if name not in known:
                raise ConfigError(f"openenv: no observation field {name}; {nearest(name, known)}")
        if self.is_mcp:
            listed = (await self.client.ask("step", {"type": "list_tools"}))["observation"]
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
        """Return the text that tells the model how to write an action of this schema."""
        fields = {k: v for k, v in action.get("properties", {}).items() if k != "metadata"}
        if self.action_field:
            also_required = {*action.get("required", ())} - {self.action_field}
            if self.action_field not in fields or also_required:
                raise ConfigError(f"openenv: action_field alone must fill an action: {[*fields]}")
            return ""
        shown = json.dumps(action | {"properties": fields}, ensure_ascii=False)
        return "" if self.is_mcp else f"Reply with one JSON object of this schema: {shown}"

    async def _act(self, action: dict[str, Any]) -> Feedback:
        """Send an action. If the server rejects it, the model sees the error as its observation."""
        try:
            result = await self.client.ask("step", action)
        except ServerError as error:
            if error.code not in ("VALIDATION_ERROR", "EXECUTION_ERROR", "SESSION_ERROR"):
                raise
            # The server drops the session if one of the action's own validators rejects it.
            dropped = error.code == "SESSION_ERROR"
            return Feedback(f"{error} {self.instruction}".strip(), done=dropped)
        text = (_tool_text if self.is_mcp else self._text)(result["observation"])
        reward = 0.0 if result.get("reward") is None else result["reward"]
        return Feedback(text or "(no output)", reward, bool(result.get("done")))

    def _tool(self, name: str, description: str, input_schema: dict[str, Any]) -> Tool:
        """Wrap one of the server's MCP tools as a Tool."""

        async def call(**arguments: Any) -> Feedback:
            return await self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})

        function = {"name": name, "description": description, "parameters": input_schema}
        return Tool({"type": "function", "function": function}, call)

    def _text(self, observation: dict[str, Any]) -> str:
        """Render the visible fields of an observation."""
        # Servers use `metadata` for what the model should not see, such as the answer.
        names = self.observation_fields or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if observation.get(name) is not None}
        if len(names) == 1:
            return _plain(shown.get(names[0], ""))
        return "\n".join(f"{name}: {_plain(value)}" for name, value in shown.items())


def _tool_text(observation: dict[str, Any]) -> str:
    """Render the result of an MCP tool call. A part that is not text shows only its type."""
    if observation.get("error"):
        return f"Error: {observation['error']['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", f"({part.get('type')})") for part in result["content"])
    return _plain(result)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
