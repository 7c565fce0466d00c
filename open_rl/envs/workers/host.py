"""The worker process that holds users' environments and tools, and many episodes of them."""

import asyncio
import inspect
from functools import partial
from pkgutil import resolve_name
from typing import Any

from open_rl.envs.builtin.python_tool import python_with
from open_rl.envs.env import Env
from open_rl.envs.observations import cut_text
from open_rl.envs.settings import EnvSettings
from open_rl.envs.tools import tool_schema
from open_rl.envs.workers.agent_loop import LoopSession
from open_rl.envs.workers.probe import probe
from open_rl.envs.workers.session import EnvSession, by_name
from open_rl.errors import EnvError, OpenRLError
from open_rl.sandbox import find_packages, require_sandbox
from open_rl.system import user_code
from open_rl.system.excerpt import MAX_ERROR_CHARACTERS

_BUILTIN = {
    "tools": {
        "calculator": "open_rl.envs.builtin.calculator:calculator",
        "python": "open_rl.envs.builtin.python_tool:python",
    },
    "env": {
        "reasoning_gym": "open_rl.envs.builtin.reasoning_gym:ReasoningGym",
        "openenv": "open_rl.envs.builtin.openenv:OpenEnv",
    },
}


class SessionHost:
    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._tools = [_load(name, "tools") for name in settings.tools]
        self._env = _load(settings.env.name, "env") if settings.env.name else Env
        self._is_loop = not inspect.isclass(self._env)
        if not (self._is_loop or issubclass(self._env, Env)):
            raise EnvError(f"env: {settings.env.name} must be a subclass of open_rl.Env")
        if self._is_loop and self._tools:
            raise EnvError("tools: an agent loop calls its own tools, so list none")
        if "python" in settings.tools:
            require_sandbox(find_packages(settings.packages))
            self._tools[settings.tools.index("python")] = python_with(settings.packages)
        self._tokenizer: Any = None
        self._sessions: dict[int, EnvSession | LoopSession] = {}
        self._running: dict[int, asyncio.Task[Any] | None] = {}

    def describe(self) -> tuple[list[dict[str, Any]], list[str] | None]:
        """The schemas of the tools, and for an agent loop, the names of its parameters."""
        parameters = list(inspect.signature(self._env).parameters) if self._is_loop else None
        return [tool_schema(tool) for tool in by_name(self._tools).values()], parameters

    def keep_tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    async def ping(self) -> None:
        """Being async, this is answered only while no episode blocks the event loop."""

    async def act(self, episode: int, method: str, *args: Any) -> Any:
        if method in ("open", "probe"):
            build = partial(self._env, **self._settings.env.options)
            if self._is_loop:
                self._sessions[episode] = LoopSession(build)
                args = (args[0] | {"tokenizer": self._tokenizer},)
            else:
                limit = self._settings.max_tool_characters
                self._sessions[episode] = EnvSession(build, self._tools, limit)
        self._running[episode] = asyncio.current_task()
        session = self._sessions[episode]
        work = probe(session, *args) if method == "probe" else getattr(session, method)(*args)
        return await _guarded(work)

    async def close(self, episode: int, failed: bool) -> tuple[float | None, bool]:
        """The final reward, and whether a thread of the episode is still running."""
        if (running := self._running.pop(episode)) and running.cancel():
            await asyncio.wait([running])
        session = self._sessions.pop(episode)
        return await _guarded(session.close(failed)), session.stuck


def _load(name: str, key: str) -> Any:
    if name in _BUILTIN[key]:
        return resolve_name(_BUILTIN[key][name])
    return user_code.load(name, key, _BUILTIN[key], EnvError)


async def _guarded(work: Any) -> Any:
    try:
        return await work
    except OpenRLError as error:
        cause = str(error)
    except BaseException as error:  # Let out of a task, sys.exit would end every episode here.
        cause = user_code.describe(error)
    raise EnvError(cut_text(cause, MAX_ERROR_CHARACTERS))
