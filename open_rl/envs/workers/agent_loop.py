"""One episode of a user's own agent loop, which deals in token ids. Runs in a worker process."""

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
    token_ids: list[int]
    max_tokens: int | None
    stop_ids: tuple[int, ...]


class Sampled(NamedTuple):
    """What `sample` returns. `ids` end in the stop token unless the turn is `truncated`."""

    ids: list[int]
    logprobs: list[float]
    text: str
    truncated: bool


class LoopSession(Session):
    """Turns the loop inside out: each call returns its next request, or at last its result."""

    def __init__(self, function: partial[Any]) -> None:
        super().__init__()
        self.function, self._loop = function, asyncio.get_running_loop()
        self._requests: asyncio.Queue[tuple[Request, asyncio.Future[Sampled]]] = asyncio.Queue()
        self._answers: list[asyncio.Future[Sampled]] = []

    async def open(self, arguments: dict[str, Any]) -> Request | dict[str, Any]:
        self._agent_task = asyncio.create_task(self._run_agent(arguments))
        return await self._next()

    async def resume(self, outcome: Sampled | LimitReached) -> Request | dict[str, Any]:
        if isinstance(outcome, LimitReached) and not self._answer.done():
            self._answer.set_exception(outcome)
        elif isinstance(outcome, Sampled) and not self._answer.done():
            self._answer.set_result(outcome)
        return await self._next()

    async def close(self, failed: bool) -> float | None:
        if self._answers and not self._agent_task.done():
            for answer in self._answers:  # Raises CancelledError in the loop, sync or async.
                answer.cancel()
            await asyncio.wait([self._agent_task], timeout=1)
        self._agent_task.cancel()
        return 0.0

    async def _run_agent(self, arguments: dict[str, Any]) -> dict[str, Any]:
        named = inspect.signature(self.function).parameters
        offered = arguments | {"sample": self._sample}
        wanted = {name: value for name, value in offered.items() if name in named}
        try:
            result = await self.call(partial(self.function, **wanted))
        except LimitReached:
            return {}
        except SystemExit as error:  # Let out of a task, it would end every episode here.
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
        """To be awaited in async code. In sync code, it blocks."""
        if max_tokens is not None and (max_tokens := operator.index(max_tokens)) < 1:
            raise ValueError(f"sample needs a max_tokens of 1 or more, not {max_tokens}")
        request = Request(list(map(int, token_ids)), max_tokens, tuple(map(int, stop_ids)))
        answer = asyncio.run_coroutine_threadsafe(self._ask(request), self._loop)
        try:
            return asyncio.wrap_future(answer, loop=asyncio.get_running_loop())
        except RuntimeError:
            pass
        return answer.result()

    async def _ask(self, request: Request) -> Sampled:
        self._answers.append(answer := self._loop.create_future())
        self._requests.put_nowait((request, answer))
        return await answer

    async def _next(self) -> Request | dict[str, Any]:
        asking = asyncio.create_task(self._requests.get())
        try:
            await asyncio.wait([asking, self._agent_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
        if self._agent_task.done():
            return self._agent_task.result()
        request, self._answer = asking.result()
        return request
