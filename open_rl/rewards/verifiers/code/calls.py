"""Calls a solution with JSON arguments and checks its result, as APPS and LiveCodeBench do.

`leetcode_builtins` runs in the solution's sandbox, and the rest runs in the tests' sandbox.
"""

import builtins
import json
import math
import re
import sys
from collections import deque
from numbers import Number
from typing import Any

from open_rl.rewards.verifiers.code.link import local_value

# Those benchmarks import each of these modules and all its public names. A later name wins.
_STAR_IMPORTED = (
    "typing string re datetime collections heapq bisect copy math random statistics itertools "
    "functools operator io sys json"
)
_IMPORTED = "fractions time"
# LeetCode's expected values are rounded to five places, so a tighter bound would fail exact ones.
_ABSOLUTE_ERROR = 1e-5
_RELATIVE_ERROR = 1e-6
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


def leetcode_builtins() -> dict[str, Any]:
    """Return Python's builtins, plus the names that LeetCode provides without an import.

    The names are builtins so that they are not attributes of the solution. Otherwise an empty reply
    would solve a problem that asks for `gcd`.
    """
    names: dict[str, Any] = {}
    for module in map(__import__, _STAR_IMPORTED.split()):
        members = vars(module)
        public = members.get("__all__") or [name for name in members if not name.startswith("_")]
        names |= {name: members[name] for name in public if name in members}
    names |= {name: __import__(name) for name in f"{_STAR_IMPORTED} {_IMPORTED}".split()}
    sys.setrecursionlimit(500_000)
    return names | vars(builtins)


class CallChecker:
    """Calls the method `name` of the solution's class `Solution`, or else its function `name`.

    :param may_be_wrapped: Whether an expected value may be wrapped in a list, as some are in APPS.
    :param integer_keys: Whether to pass a JSON object such as {"1": 2} as the dict {1: 2}.
    """

    def __init__(self, solution: Any, name: str, may_be_wrapped: bool, integer_keys: bool) -> None:
        self._solution, self._name = solution, name
        self._may_be_wrapped = may_be_wrapped
        self._object_hook = _with_integer_keys if integer_keys else None

    def __call__(self, arguments: str, expected: str) -> bool:
        """Return whether the call gives the expected value. Both parameters are JSON text."""
        is_method = hasattr(getattr(self._solution, "Solution", None), self._name)
        function = getattr(self._solution.Solution() if is_method else self._solution, self._name)
        value = _as_json(function(*json.loads(arguments, object_hook=self._object_hook)))
        wanted = json.loads(expected)
        return _same(value, wanted) or (self._may_be_wrapped and _same([value], wanted))


def _with_integer_keys(mapping: dict[str, Any]) -> dict[Any, Any]:
    if all(map(_INTEGER.fullmatch, mapping)):
        return {int(key): value for key, value in mapping.items()}
    return mapping


def _as_json(value: Any) -> Any:
    """Convert a result as a trip through JSON would, since the expected value has made one."""
    value = local_value(value)
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, list | tuple | deque):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        keys = (key if isinstance(key, str) else json.dumps(key) for key in map(_as_json, value))
        return dict(zip(keys, map(_as_json, value.values()), strict=True))
    return value


def _same(value: Any, expected: Any) -> bool:
    if value == expected:
        return True
    if isinstance(value, dict) and isinstance(expected, dict):
        return value.keys() == expected.keys() and all(_same(value[k], expected[k]) for k in value)
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_same, value, expected))
    numbers = isinstance(value, Number) and isinstance(expected, Number)
    return numbers and bool not in (type(value), type(expected)) and _close(value, expected)


def _close(value: Any, expected: Any) -> bool:
    if isinstance(expected, int):
        # Only rounding noise is allowed, because a relative error would pass 10**9 + 1 for 10**9.
        return abs(value - round(value)) < 1e-9 and round(value) == expected
    if math.isnan(expected):
        return math.isnan(value)
    relative = 0 if isinstance(value, int) else _RELATIVE_ERROR
    return math.isclose(value, expected, rel_tol=relative, abs_tol=_ABSOLUTE_ERROR)
