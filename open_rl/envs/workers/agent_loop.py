"""Runs one episode of a user's agent loop, which works in token ids, inside an env worker."""

import asyncio
import inspect
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from open_rl.envs.env import LimitReached
from open_rl.envs.observations import as_json
from open_rl.envs.workers.session import Session
from open_rl.errors import EnvError
from open_rl.rewards.values import finite


class Request(NamedTuple):
    """The arguments of one call of `sample`, on their way to the rollout process."""

    token_ids: list[int]
    max_tokens: int | None
    stop_ids: tuple[int, ...]


class Sampled(NamedTuple):
    """What `sample` returns. `ids` ends with the stop token unless the turn is `truncated`."""

    ids: list[int]
    logprobs: list[float]
    text: str
    truncated: bool


class LoopSession(Session):
    """Lets the rollout process drive an agent loop, like a generator.

    The loop runs as a task until it calls `sample`. `open` and `resume` each return that call as a
    `Request`, or return the loop's result, a dict, once the loop has finished.
    """

    def __init__(self, function: partial[Any]) -> None:
        super().__init__()
        self.function, self._loop = function, asyncio.get_running_loop()
        self._requests: asyncio.Queue[tuple[Request, asyncio.Future[Sampled]]] = asyncio.Queue()
        self._answers: list[asyncio.Future[Sampled]] = []

    async def open(self, arguments: dict[str, Any]) -> Request | dict[str, Any]:
        """Start the loop. It gets those of `arguments` that its signature names."""
        self._agent_task = asyncio.create_task(self._run_agent(arguments))
        return await self._next()

    async def resume(self, outcome: Sampled | LimitReached) -> Request | dict[str, Any]:
        """Make the pending call of `sample` return `outcome`, or raise it if it is a limit."""
        if isinstance(outcome, LimitReached) and not self._answer.done():
            self._answer.set_exception(outcome)
        elif isinstance(outcome, Sampled) and not self._answer.done():
            self._answer.set_result(outcome)
        return await self._next()

    async def close(self, failed: bool) -> float | None:
        """Cancel the loop if it is still running. An agent loop's final reward is always 0."""
        if self._answers and not self._agent_task.done():
            # Cancelling a pending `sample` raises CancelledError in the loop, even a sync one.
            for answer in self._answers:
                answer.cancel()
            await asyncio.wait([self._agent_task], timeout=1)
        self._agent_task.cancel()
        return 0.0

    async def _run_agent(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Run the user's function to its end, and return its result as plain data."""
        named = inspect.signature(self.function).parameters
        offered = arguments | {"sample": self._sample}
        wanted = {name: value for name, value in offered.items() if name in named}
        try:
            result = await self.call(partial(self.function, **wanted))
        except LimitReached:
            return {}
        # If SystemExit escaped this task, it would end every episode in the worker.
        except SystemExit as error:
            raise EnvError(f"the loop called sys.exit({error})") from None
        if result is None:
            return {}
        if not isinstance(result, dict):
            raise EnvError(f"the loop must return a dict or None, not {result!r:.80}")
        reward = result.get("reward")
        return as_json(result) | {"reward": None if reward is None else finite(reward)}

    def _sample(
        self, token_ids: Sequence[int], max_tokens: int | None = None, stop_ids: Sequence[int] = ()
    ) -> Any:
        """Sample one turn. This is the `sample` that the user's function receives.

        In async code it returns an awaitable, and in sync code it blocks until the turn arrives.
        """
        if max_tokens is not None and (max_tokens := operator.index(max_tokens)) < 1:
            raise ValueError(f"sample needs a max_tokens of 1 or more, not {max_tokens}")
        request = Request(list(map(int, token_ids)), max_tokens, tuple(map(int, stop_ids)))
        answer = asyncio.run_coroutine_threadsafe(self._ask(request), self._loop)
        try:
            return asyncio.wrap_future(answer, loop=asyncio.get_running_loop())
        # This thread has no event loop, so the caller is sync code.
        except RuntimeError:
            pass
        return answer.result()

    async def _ask(self, request: Request) -> Sampled:
        self._answers.append(answer := self._loop.create_future())
        self._requests.put_nowait((request, answer))
        return await answer

    async def _next(self) -> Request | dict[str, Any]:
        """Wait until the loop either calls `sample` or finishes."""
        asking = asyncio.create_task(self._requests.get())
        try:
            await asyncio.wait([asking, self._agent_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
        if self._agent_task.done():
            return self._agent_task.result()
        request, self._answer = asking.result()
        return request
