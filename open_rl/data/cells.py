"""Values as tables hold them."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


class ListCell(str):
    """A CSV cell that spells a list of quoted texts. It stays text for the user's functions."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value  # Tables store a gap as NaN.


def column(row: Mapping[str, Any], *names: str) -> Any:
    """Return the value of the first of these columns that has one, in any letter case."""
    values = (value for name in names for key, value in row.items() if key.strip().lower() == name)
    return next((value for value in values if not is_blank(value)), None)


def decoded(value: Any) -> Any:
    """The list or object that a text spells, as JSON or as pandas writes it; else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return decode(value.strip())
    return value
