"""Reads rows that were given from Python, as a list of dicts or a `datasets.Dataset`."""

from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from open_rl.chat.codec import MAX_NESTING
from open_rl.config.data import DataSource, InMemoryRows
from open_rl.data.files import Rows, from_arrow
from open_rl.errors import DataError
from open_rl.system.user_code import GIVEN_FROM_PYTHON, OBJECT_PREFIX

# These are the values that a JSON or Parquet file can hold, besides lists and dicts.
_SCALARS = (str, int, float, type(None), bytes, Decimal, date, time, timedelta)


def read_in_memory(source: DataSource) -> Rows:
    """Yield each row of a source whose path is `object:KEY`, with the origin `KEY, row N`."""
    key = source.path.removeprefix(OBJECT_PREFIX)
    if not isinstance(source.path, InMemoryRows):
        raise DataError(f"{key} {GIVEN_FROM_PYTHON}")
    if source.split or source.subset or source.revision:
        raise DataError(f"{key}: `split`, `subset` and `revision` are not for rows from Python")
    is_list = isinstance(rows := source.path.rows, list | tuple)
    for number, row in enumerate(rows, 1):
        try:
            plain = _as_file_value(row)
            cleaned = plain if is_list else from_arrow(plain, source)
        except DataError as error:
            cleaned = error
        yield f"{key}, row {number}", cleaned


def _as_file_value(value: Any, depth: int = 0) -> Any:
    """Return `value` with lists for tuples and arrays, or refuse it if no file could hold it.

    Rows are pickled for workers, hashed and saved as JSON, which another object may not survive.
    """
    if depth > MAX_NESTING:
        raise DataError(f"it is nested deeper than {MAX_NESTING} levels")
    value = value.tolist() if hasattr(value, "tolist") else value
    # A worker cannot import a subclass, such as an enum, that the user's script defines.
    if isinstance(value, _SCALARS) and type(value).__module__ != "__main__":
        return value
    if isinstance(value, list | tuple):
        return [_as_file_value(item, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _as_file_value(item, depth + 1) for name, item in value.items()}
    raise DataError(
        f"it holds a value of type {type(value).__name__}; use text, numbers, lists, and dicts "
        "whose keys are text"
    )
