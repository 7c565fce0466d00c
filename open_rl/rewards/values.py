"""Validates the rewards that users' functions and environments return."""

import math
import reprlib
from collections.abc import Mapping, Set, Sized
from typing import Any


def as_number(value: Any) -> float:
    """Convert a real scalar, even NumPy's or torch's, to a float. Unlike `float`, refuse text."""
    is_scalar = getattr(value, "ndim", 0) == 0
    number = value.item() if is_scalar and hasattr(value, "item") else value
    if not (is_scalar and hasattr(number, "__float__")):
        raise TypeError(f"a reward must be a number, not {_shown(value)}")
    return float(number)


def finite(value: Any) -> float:
    """Convert a reward to a float, and refuse NaN and infinity."""
    if not math.isfinite(number := as_number(value)):
        raise ValueError(f"a reward must be finite, not {number}")
    return number


def one_for_each(values: Any, replies: int) -> list[float | None]:
    """Return the reward of each reply, in order. As in TRL, None and NaN mean no reward."""
    # Iterating over one of these types would give keys, characters, or an arbitrary order.
    misleading = isinstance(values, Mapping | Set | str | bytes | bytearray)
    is_flat = isinstance(values, Sized) and getattr(values, "ndim", 1) == 1
    if misleading or not is_flat or len(values) != replies:
        raise TypeError(
            f"expected a list of {replies} rewards, one for each reply, not {_shown(values)}"
        )
    # A pandas Series that was sorted or grouped no longer has the order of the replies.
    if hasattr(values, "keys") and list(values.keys()) != list(range(replies)):
        raise TypeError(
            f"the index of the rewards is not 0 to {replies - 1} in order. Return a list in the "
            "order of the replies"
        )
    return [None if v is None or math.isnan(as_number(v)) else finite(v) for v in values]


def _shown(value: Any) -> str:
    return f"the {type(value).__name__} {reprlib.repr(value)}"
