"""One episode of an Env and its tools. Runs inside a worker process."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from open_rl.chat.tool_calls import Call
from open_rl.data.messages import tool_name
from open_rl.envs.env import Env, Feedback, Tool
from open_rl.envs.observations import (
    as_json,
    as_messages,
    as_text,
    characters,
    cut_messages,
    cut_text,
)
from open_rl.envs.tools import bind, tool_schema
from open_rl.errors import EnvError, OpenRLError
from open_rl.rewards.values import finite
from open_rl.types import Message

Tools = Sequence[Callable[..., Any] | Tool]

# Ordinary text has about 4. An opening with more cannot be expected to fit, and is not tokenised.
_CHARACTERS_PER_TOKEN = 32


class Session:
    """The sync code of an episode has one thread to itself, as sqlite and browsers require."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._in_threads: set[asyncio.Future[Any]] = set()

    @property
    def stuck(self) -> bool:
        """Sync code cannot be cancelled, so it may still be running."""
        return bool(self._in_threads)

    async def call(self, function: Callable[..., Any], *, new_thread: bool = False) -> Any:
        def run() -> Any:
            try:
                return function()
            except StopIteration as error:  # No future can hold one.
                raise RuntimeError("StopIteration") from error

        if inspect.iscoroutinefunction(function):
            return await function()
        thread = ThreadPoolExecutor(1) if new_thread or self.stuck else self._thread
        future = asyncio.get_running_loop().run_in_executor(thread, run)
        self._in_threads.add(future)
        future.add_done_callback(self._in_threads.discard)
        result = await asyncio.shield(future)
        return await result if inspect.isawaitable(result) else result


class EnvSession(Session):
    def __init__(self, build: Callable[[], Env], tools: Tools, max_characters: int) -> None:
        super().__init__()
        self._build, self._max_characters = build, max_characters
        self.env = Env()
        self.tools, self._env_tools = by_name(tools), by_name(())
        self._ended = False

    async def open(
        self, row: dict[str, Any], prompt_tokens: int
    ) -> tuple[list[Message], list[dict[str, Any]]]:
        """What the Env adds to the prompt, and the schemas of its own tools.

        These state the problem, so they are refused if they are too long, and never cut.
        """
        self.env = await self.call(self._build)
        opening = as_messages(await self.call(partial(self.env.reset, row)))
        self._env_tools = by_name(self.env.tools)
        self.tools |= self._env_tools
        schemas = as_json(list(map(tool_schema, self._env_tools.values())))
        if (size := characters([opening, schemas])) > prompt_tokens * _CHARACTERS_PER_TOKEN:
            raise EnvError(
                f"`reset` adds {size:,} characters to the prompt, and there is room for "
                f"{prompt_tokens:,} tokens (data.max_prompt_tokens)"
            )
        return opening, schemas

    async def step(self, reply: str) -> Feedback:
        feedback = await self.call(partial(self.env.step, reply))
        if not isinstance(feedback, Feedback):
            raise EnvError(f"step must return an open_rl.Feedback, not {feedback!r:.80}")
        messages = cut_messages(as_messages(feedback.observation), self._max_characters)
        return Feedback(messages, finite(feedback.reward), bool(feedback.done) or not messages)

    async def use_tools(self, calls: list[Call], offered: list[str]) -> Feedback:
        """An Env's own tools share its state, so they run in order. Others run at once."""
        if any(call.name in self._env_tools for call in calls):
            results = [await self._use(call, offered) for call in calls if not self._ended]
        else:
            results = await asyncio.gather(*(self._use(call, offered) for call in calls))
        messages = [
            {"role": "tool", "name": call.name, "content": result.observation}
            for call, result in zip(calls, results, strict=False)
        ]
        return Feedback(messages, sum(finite(result.reward) for result in results), self._ended)

    async def close(self, failed: bool) -> float | None:
        try:
            reward = None if failed else await self.call(self.env.final_reward)
            return None if reward is None else finite(reward)
        finally:
            await self.call(self.env.close)

    async def _use(self, call: Call, offered: list[str]) -> Feedback:
        tools = {n: tool for n, tool in self.tools.items() if n in offered}
        if call.problem:
            return Feedback(f"Error: {call.problem}")
        if call.name not in tools:
            return Feedback(f"Error: there is no tool {call.name!r}; use {' or '.join(tools)}")
        try:
            function, arguments = bind(tools[call.name], call.arguments)
            is_shared = call.name not in self._env_tools
            result = await self.call(partial(function, **arguments), new_thread=is_shared)
            feedback = result if isinstance(result, Feedback) else Feedback(result)
            text = as_text(feedback.observation)
        except OpenRLError:  # The machinery has failed, and not the model.
            raise
        except (Exception, SystemExit) as error:
            feedback, text = Feedback(), f"Error: {type(error).__name__}: {error}"
        self._ended |= bool(feedback.done)
        return Feedback(cut_text(text, self._max_characters), feedback.reward)


def by_name(tools: Tools) -> dict[str, Callable[..., Any] | Tool]:
    named = {tool_name(tool_schema(tool)): tool for tool in tools}
    if len(named) < len(tools):
        raise EnvError("tools: two tools have the same name")
    return named
