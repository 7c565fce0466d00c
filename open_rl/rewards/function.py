"""Loads one reward function and calls it as TRL would. Runs inside a worker process."""

import asyncio
import importlib.util
import inspect
import logging
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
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

    async def score(self, arguments: dict[str, Any], timeout: float) -> list[Score]:
        """A score for each of `arguments["completions"]`. A failure abstains on all of them."""
        scores = [Score() for _ in arguments["completions"]]
        logged = defaultdict(list)

        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.extra[column] = value if isinstance(value, int | float | None) else str(value)

        def log_metric(name: str, value: float) -> None:
            logged[name].append(float(value))

        arguments = arguments | {"log_extra": log_extra, "log_metric": log_metric}
        if not any(p.kind == p.VAR_KEYWORD for p in self._parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in self._parameters}
        deadline = asyncio.timeout(timeout)
        try:
            rewards = self._function(**arguments)
            if inspect.isawaitable(rewards):
                async with deadline:
                    rewards = await rewards
            if not hasattr(rewards, "__len__") or len(rewards) != len(scores):
                raise ValueError(f"expected a list of {len(scores)} rewards, not {rewards!r:.80}")
            for score, reward in zip(scores, rewards, strict=True):
                score.reward = _as_reward(reward)
                score.metrics = {name: fmean(values) for name, values in logged.items()}
        except Exception as error:
            if deadline.expired():
                return [Score(timed_out=True) for _ in scores]
            return [Score(error=_describe(error)) for _ in scores]
        return scores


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
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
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
