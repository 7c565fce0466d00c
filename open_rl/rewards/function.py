"""Loads one reward function and calls it as TRL would. Runs inside a worker process."""

import asyncio
import importlib.util
import inspect
import json
import logging
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from open_rl.data.rows import reference_answers
from open_rl.episode import Score
from open_rl.errors import RewardError, nearest
from open_rl.rewards.builtin import BUILTIN_REWARDS


class RewardFunction:
    def __init__(self, name: str) -> None:
        self._function = _load_builtin(name) if name in BUILTIN_REWARDS else _load_from_file(name)
        self._parameters = inspect.signature(self._function).parameters

    def is_async(self) -> bool:
        candidates = (self._function, type(self._function).__call__)
        return any(map(inspect.iscoroutinefunction, candidates))

    def score(
        self, arguments: dict[str, Any], timeout: float
    ) -> list[Score] | Awaitable[list[Score]]:
        """A score for each of `arguments["completions"]`. A failure abstains on all of them."""
        call = _Call(len(arguments["completions"]))
        arguments = arguments | {"log_extra": call.log_extra, "log_metric": call.log_metric}
        if not any(p.kind == p.VAR_KEYWORD for p in self._parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in self._parameters}
        try:
            rewards = self._function(**arguments)
            return (
                call.wait(rewards, timeout) if inspect.isawaitable(rewards) else call.read(rewards)
            )
        except Exception as error:
            return call.fail(error)


class _Call:
    """Gathers what one call logs and returns."""

    def __init__(self, replies: int) -> None:
        self._scores = [Score() for _ in range(replies)]
        self._logged: dict[str, list[float]] = defaultdict(list)

    def log_extra(self, column: str, values: list[Any]) -> None:
        for score, value in zip(self._scores, values, strict=True):
            score.extra[column] = json.loads(json.dumps(value, default=str))

    def log_metric(self, name: str, value: float) -> None:
        self._logged[name].append(float(value))

    def read(self, rewards: Any) -> list[Score]:
        if not hasattr(rewards, "__len__") or len(rewards) != len(self._scores):
            raise ValueError(f"expected a list of {len(self._scores)} rewards, not {rewards!r:.80}")
        for score, reward in zip(self._scores, rewards, strict=True):
            score.reward = _as_reward(reward)
            score.metrics = {name: fmean(values) for name, values in self._logged.items()}
        return self._scores

    async def wait(self, rewards: Awaitable[Any], timeout: float) -> list[Score]:
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                return self.read(await rewards)
        except Exception as error:
            return (
                [Score(timed_out=True) for _ in self._scores]
                if deadline.expired()
                else self.fail(error)
            )

    def fail(self, error: Exception) -> list[Score]:
        return [Score(error=_describe(error)) for _ in self._scores]


def _as_reward(value: Any) -> float | None:
    if value is None or math.isnan(value):
        return None
    if math.isinf(value):
        raise ValueError("a reward must be finite")
    return float(value)


def _describe(error: BaseException) -> str:
    """The error, and the line of the user's code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if f.filename != __file__ and not f.filename.startswith("<")]
    where = f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{where}"


def _load_builtin(name: str) -> Callable[..., Any]:
    verifier = BUILTIN_REWARDS[name]
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    verifier("1", ["1"])  # Its imports should not count against the first reply's time limit.

    def reward(completions: list[Any], **columns: Any) -> list[float | None]:
        (completion,) = completions
        text = completion if isinstance(completion, str) else completion[0]["content"]
        row = {key: value[0] for key, value in columns.items() if isinstance(value, list)}
        return [verifier(text, reference_answers(row))]

    return reward


def _load_from_file(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        hint = nearest(name, [*BUILTIN_REWARDS, "FILE.py:FUNCTION"])
        raise RewardError(f"reward: {name!r} is unknown; {hint}")
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise RewardError(f"reward: {file}: no such file")
    sys.path += [str(path.parent), str(Path.cwd())]  # So that it can import the user's other code.
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise RewardError(f"reward: {file} failed to import: {_describe(error)}") from None
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if function not in functions:
        raise RewardError(f"reward: {file} has no {function!r}; {nearest(function, functions)}")
    return functions[function]
