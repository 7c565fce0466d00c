"""Loads one reward and calls it, inside a reward worker process."""

import asyncio
import inspect
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable
from statistics import fmean
from typing import Any

from open_rl.errors import RewardError
from open_rl.rewards.routing import AUTO, Reward
from open_rl.rewards.values import one_for_each
from open_rl.rewards.verifiers.registry import VERIFIERS
from open_rl.system import user_code
from open_rl.system.excerpt import MAX_ERROR_CHARACTERS, excerpt
from open_rl.types import Score


class RewardFunction:
    """A verifier's `judge` method, or a user's function with TRL's calling convention."""

    _function: Callable[..., Any]

    def __init__(self, reward: Reward) -> None:
        self._is_verifier = reward.verifier is not None
        if reward.verifier:
            reward.verifier.prepare()
            self._function, options = reward.verifier.judge, {}
        else:
            name, options = reward.config.name, reward.config.options
            self._function = user_code.load(name, "reward", [AUTO, *VERIFIERS], RewardError)
        self._parameters, self._options = inspect.signature(self._function).parameters, options

    def is_async(self) -> bool:
        """Return whether the reward is an async function, or an object with an async call."""
        candidates = (self._function, type(self._function).__call__)
        return any(map(inspect.iscoroutinefunction, candidates))

    def score(
        self, arguments: dict[str, Any], replies: int, timeout: float
    ) -> list[Score] | Awaitable[list[Score]]:
        """Call the reward once and return `replies` scores. If it raises, they all abstain.

        The reward gets only the `arguments` that it accepts. `timeout` cancels an async reward; the
        pool enforces the limit on a sync reward by killing this process.
        """
        call = _CallResult(replies, self._is_verifier)
        arguments = arguments | {"log_extra": call.log_extra, "log_metric": call.log_metric}
        if not any(p.kind == p.VAR_KEYWORD for p in self._parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in self._parameters}
        try:
            rewards = self._function(**arguments | self._options)
            if inspect.isawaitable(rewards):
                return call.wait(rewards, timeout)
            return call.read(rewards)
        except Exception as error:
            return call.fail(error)


class _CallResult:
    """Collects what one call of a reward logs and returns, as a Score for each reply."""

    def __init__(self, replies: int, from_verifier: bool) -> None:
        self._from_verifier = from_verifier
        self._scores = [Score() for _ in range(replies)]
        self._logged: dict[str, list[float]] = defaultdict(list)

    def log_extra(self, column: str, values: list[Any]) -> None:
        """Save one value for each reply, as TRL's `log_extra` does."""
        for score, value in zip(self._scores, values, strict=True):
            score.extra[column] = json.loads(json.dumps(value, default=str))

    def log_metric(self, name: str, value: float) -> None:
        """Record a value of a metric, as TRL's `log_metric` does. Values are averaged."""
        self._logged[name].append(float(value))

    def read(self, rewards: Any) -> list[Score]:
        """Turn a verifier's one Score, or a function's list of numbers, into the scores."""
        if self._from_verifier:
            return [rewards]
        numbers = one_for_each(rewards, len(self._scores))
        for score, number in zip(self._scores, numbers, strict=True):
            score.reward = number
            score.metrics = {name: fmean(values) for name, values in self._logged.items()}
        return self._scores

    async def wait(self, rewards: Awaitable[Any], timeout: float) -> list[Score]:
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                return self.read(await rewards)
        except Exception as error:
            if deadline.expired():
                return [Score(timed_out=True) for _ in self._scores]
            return self.fail(error)

    def fail(self, error: Exception) -> list[Score]:
        cause = excerpt(user_code.describe(error), MAX_ERROR_CHARACTERS)
        return [Score(error=cause) for _ in self._scores]
