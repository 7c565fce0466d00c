"""Runs one episode of an Env and its tools, inside an env worker."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from open_rl.chat.tool_calls import Call
from open_rl.data.messages import tool_name
from open_rl.envs.env import Env, Feedback, Tool
from open_rl.envs.observations import as_json, as_messages, characters, cut_messages, cut_text
from open_rl.envs.tools import as_text, bind, tool_schema
from open_rl.errors import EnvError, OpenRLError
from open_rl.rewards.values import finite
from open_rl.types import Message

Tools = Sequence[Callable[..., Any] | Tool]

# Ordinary text has about 4 characters per token. An opening that needs more than this many to fit
# the prompt is refused without being tokenised.
_CHARACTERS_PER_TOKEN = 32


class Session:
    """Calls the user's sync or async code for one episode, without blocking the event loop.

    The episode's sync calls share one thread, as sqlite connections and browser drivers require.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._in_threads: set[asyncio.Future[Any]] = set()

    @property
    def stuck(self) -> bool:
        """Whether a sync call is still running. Unlike an async call, it cannot be cancelled."""
        return bool(self._in_threads)

    async def call(self, function: Callable[..., Any], *, new_thread: bool = False) -> Any:
        """Return `function()`. With `new_thread`, a sync function runs in a thread of its own."""

        def run() -> Any:
            try:
                return function()
            # An asyncio future cannot hold a StopIteration.
            except StopIteration as error:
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
    """One episode's Env and tools. A run that has tools but no env gets the base `Env`."""

    def __init__(self, build: Callable[[], Env], tools: Tools, max_characters: int) -> None:
        super().__init__()
        self._build, self._max_characters = build, max_characters
        self.env = Env()
        # `tools` holds the config's tools by name, and `open` adds those of the Env.
        self.tools, self._env_tools = by_name(tools), by_name(())
        self._ended = False

    async def open(
        self, row: dict[str, Any], prompt_tokens: int
    ) -> tuple[list[Message], list[dict[str, Any]]]:
        """Build and reset the Env. Return its opening messages and the schemas of its tools.

        The messages and schemas state the problem, so they are refused if too long, and never cut.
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
        """Pass a turn to the Env, and return its feedback with the observation as messages."""
        feedback = await self.call(partial(self.env.step, reply))
        if not isinstance(feedback, Feedback):
            raise EnvError(f"step must return an open_rl.Feedback, not {feedback!r:.80}")
        messages = cut_messages(as_messages(feedback.observation), self._max_characters)
        return Feedback(messages, finite(feedback.reward), bool(feedback.done) or not messages)

    async def use_tools(self, calls: list[Call], offered: list[str]) -> Feedback:
        """Run one turn's tool calls, and return a tool message for each call that ran.

        The Env's own tools share its state, so if the turn calls any of them, the calls run in
        order until one ends the episode. Otherwise the calls run concurrently.
        """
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
        """Close the Env. Return its final reward, or None if the episode `failed`."""
        try:
            reward = None if failed else await self.call(self.env.final_reward)
            return None if reward is None else finite(reward)
        finally:
            await self.call(self.env.close)

    async def _use(self, call: Call, offered: list[str]) -> Feedback:
        """Run one tool call. A bad call or a tool's exception becomes error text for the model."""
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
        # This error, such as an outage, is not the model's fault, so it fails the episode.
        except OpenRLError:
            raise
        except (Exception, SystemExit) as error:
            feedback, text = Feedback(), f"Error: {type(error).__name__}: {error}"
        self._ended |= bool(feedback.done)
        return Feedback(cut_text(text, self._max_characters), feedback.reward)


def by_name(tools: Tools) -> dict[str, Callable[..., Any] | Tool]:
    """Index tools by the names in their schemas, which must be distinct."""
    named = {tool_name(tool_schema(tool)): tool for tool in tools}
    if len(named) < len(tools):
        raise EnvError("tools: two tools have the same name")
    return named
