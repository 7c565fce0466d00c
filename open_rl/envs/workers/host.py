"""The object inside each env worker, which loads the user's code and holds its sessions."""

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
from open_rl.sandbox.packages import find_packages
from open_rl.sandbox.programs import require_sandbox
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
    """Holds a session for each episode in this process, and routes calls by episode number."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._tools = [_load(name, "tools") for name in settings.tools]
        self._env = _load(settings.env.name, "env") if settings.env.name else Env
        unwrapped: Any = self._env.func if isinstance(self._env, partial) else self._env
        self._is_loop = not inspect.isclass(unwrapped)
        if not (self._is_loop or issubclass(unwrapped, Env)):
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
        """Return the tools' schemas, and the agent loop's parameter names or None for an Env."""
        parameters = list(inspect.signature(self._env).parameters) if self._is_loop else None
        return [tool_schema(tool) for tool in by_name(self._tools).values()], parameters

    def keep_tokenizer(self, tokenizer: Any) -> None:
        """Store the tokenizer for an agent loop that takes one."""
        self._tokenizer = tokenizer

    async def ping(self) -> None:
        """Do nothing. This method is async, so it returns only if the event loop is not blocked."""

    async def act(self, episode: int, method: str, *args: Any) -> Any:
        """Call a method of an episode's session. "open" and "probe" create the session first."""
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
        """End a session. Return its final reward, and whether it left a thread running."""
        if (running := self._running.pop(episode)) and running.cancel():
            await asyncio.wait([running])
        session = self._sessions.pop(episode)
        return await _guarded(session.close(failed)), session.stuck


def _load(name: str, key: str) -> Any:
    if name in _BUILTIN[key]:
        return resolve_name(_BUILTIN[key][name])
    return user_code.load(name, key, _BUILTIN[key], EnvError)


async def _guarded(work: Any) -> Any:
    """Await `work`, and turn any failure into an EnvError whose message has a bounded length."""
    try:
        return await work
    except OpenRLError as error:
        cause = str(error)
    # If SystemExit escaped this task, it would end every episode in the worker.
    except BaseException as error:
        cause = user_code.describe(error)
    raise EnvError(cut_text(cause, MAX_ERROR_CHARACTERS))
