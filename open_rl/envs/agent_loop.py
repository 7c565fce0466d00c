"""One episode of a user's own agent loop, which deals in token ids. Runs in a worker process."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from open_rl.envs.session import Session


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

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function
        self._requests: asyncio.Queue[tuple[Request, asyncio.Future[Sampled]]] = asyncio.Queue()
        self._answers: list[asyncio.Future[Sampled]] = []
        self._playing: asyncio.Task[Any] | None = None

    async def open(self, arguments: dict[str, Any]) -> Any:
        loop = asyncio.get_running_loop()

        def blocking(*args: Any, **kwargs: Any) -> Sampled:
            return asyncio.run_coroutine_threadsafe(self._sample(*args, **kwargs), loop).result()

        sample = self._sample if inspect.iscoroutinefunction(self._function) else blocking
        arguments = arguments | {"sample": sample}
        named = inspect.signature(self._function).parameters
        wanted = {name: value for name, value in arguments.items() if name in named}
        self._playing = asyncio.create_task(self.call(partial(self._function, **wanted)))
        return await self._next()

    async def resume(self, sampled: Sampled) -> Any:
        if not self._answer.done():
            self._answer.set_result(sampled)
        return await self._next()

    async def close(self) -> float | None:
        for answer in self._answers:  # Raises CancelledError in the loop, sync or async.
            answer.cancel()
        if self._playing:
            await asyncio.wait([self._playing], timeout=1)
            self._playing.cancel()
        return 0.0

    async def _sample(
        self, token_ids: Sequence[int], max_tokens: int | None = None, stop_ids: Sequence[int] = ()
    ) -> Sampled:
        request = Request(list(map(int, token_ids)), max_tokens, tuple(map(int, stop_ids)))
        self._answers.append(asyncio.get_running_loop().create_future())
        self._requests.put_nowait((request, self._answers[-1]))
        return await self._answers[-1]

    async def _next(self) -> Any:
        assert self._playing
        asking = asyncio.create_task(self._requests.get())
        try:
            await asyncio.wait([asking, self._playing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
        if self._playing.done():
            return self._playing.result()
        request, self._answer = asking.result()
        return request
