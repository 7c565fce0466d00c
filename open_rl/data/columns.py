"""Applies a source's `columns` setting, which maps a dataset's column names to ours."""

from collections.abc import Mapping
from typing import Any

from open_rl.data.cells import decoded, is_blank
from open_rl.data.rows import ANSWER_COLUMNS, DEMONSTRATION_COLUMNS, PROMPT_COLUMNS
from open_rl.errors import DataError

# Within each of these groups, only the first column that has a value is read.
_ALTERNATIVES = (PROMPT_COLUMNS, DEMONSTRATION_COLUMNS, ANSWER_COLUMNS, ("choices", "options"))


def rename_columns(row: Any, renames: Mapping[str, str | None]) -> Any:
    """Return the row with each new name in `renames` set to the value of its old column.

    The old column stays, for the user's own functions. A column is removed if its entry is None, or
    if it would be read in place of a column that the user has chosen. If the row lacks an old
    column, a DataError is returned, not raised, so that the row is reported with the other bad
    rows.
    """
    if not isinstance(row, dict):
        return row
    try:
        chosen = {new: _look_up(row, old, new) for new, old in renames.items() if old}
    except DataError as error:
        return error
    hidden = {new.lower() for new in renames}
    for new, value in chosen.items():
        for group in (group for group in _ALTERNATIVES if new.lower() in group):
            hidden.update(group if is_blank(value) else group[: group.index(new.lower())])
    return {key: value for key, value in row.items() if key.strip().lower() not in hidden} | chosen


def _look_up(row: dict[str, Any], old: str, new: str) -> Any:
    """Return a column, or a field inside one if `old` is a dotted path such as `extra.answer`."""
    value: Any = row
    for key in [old] if old in row else old.split("."):
        if not isinstance(value := decoded(value), dict) or key not in value:
            raise DataError(
                f"`columns` reads {new} from {old}, which this row lacks "
                f"(its columns are {', '.join(row)})"
            )
        value = value[key]
    return value
