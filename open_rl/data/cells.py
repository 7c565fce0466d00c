"""Interprets the cells of a table: missing values, and lists or objects that are stored as text."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

from open_rl.chat.codec import MAX_NESTING, require_shallow
from open_rl.errors import DataError

MAX_ROW_CHARACTERS = 64 * 1024 * 1024
# This limit bounds memory: Python's parser takes several hundred bytes for each value, bracket and
# comma.
MAX_LITERAL_TOKENS = 1_000_000

_STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_LIST_CELL = re.compile(
    rf"""\[\s*(?:(?:np\.\w+\()?["']|np\.\w+\(|{_NUMBER}(?:\s++(?:{_NUMBER}|\.\.\.))++\s*\]$)"""
)
_LITERAL_TOKEN = re.compile(
    r"(?P<keyword>,\s*+(?:dtype|shape)=(?:\([\d, ]*+\)|[^,()]++))"
    r"|(?P<open>(?:array|list|np\.\w++)\(|[\[{(])"
    r"|(?P<close>[\]})])"
    rf"|(?P<value>[bu]?(?:{_STRING})|{_NUMBER}|\w++)"
    r"|\S"
)
# This pattern finds brackets outside strings. It skips escaped quotes, since each would otherwise
# start a search to the end of the text.
_BRACKET = re.compile(rf"\\.|{_STRING}|([\[{{])|([\]}}])")


class ListCell(str):
    """A CSV cell that spells a list. It is still a string, which is what users' functions get."""


def text_cell(cell: str) -> str:
    """Trim a CSV cell, and return it as a ListCell if it spells a list.

    A list has quoted strings, or numbers separated by spaces as NumPy prints them. Numbers with
    commas between them stay plain text, since `[3, 4]` may be an interval.
    """
    cell = cell.strip()
    return ListCell(cell) if _LIST_CELL.match(cell) else cell


def is_shortened_list(value: Any) -> bool:
    """Return whether a cell is an array that NumPy abbreviated with "...".

    NumPy prints dots in place of the middle of an array that has over 1,000 items.
    """
    return isinstance(value, ListCell) and "..." in value.split() and decoded(value) is value


def is_blank(value: Any) -> bool:
    """Return whether a value is missing: None, NaN, an empty list or only white space."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value  # Only NaN differs from itself.


def column(row: Mapping[str, Any], *names: str) -> Any:
    """Return the first value in the columns `names` that is not blank, or else None.

    `names` must be in lower case, and match the row's keys in any letter case.
    """
    values = (value for name in names for key, value in row.items() if key.strip().lower() == name)
    return next((value for value in values if not is_blank(value)), None)


def decoded(value: Any) -> Any:
    """Return the list or dict that a string spells in JSON, Python or NumPy syntax.

    Any other value is returned unchanged.
    """
    if _may_spell_a_structure(value):
        for decode in (json.loads, lambda text: ast.literal_eval(" ".join(_python_tokens(text)))):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return decode(value.strip())
    return value


def require_shallow_cell(value: Any, name: str) -> None:
    """Raise a DataError if a value, or the structure that it spells, is nested too deeply."""
    if not isinstance(value, str):
        require_shallow(value, name)
    elif _may_spell_a_structure(value) and value.count("[") + value.count("{") > MAX_NESTING:
        steps = (bool(found[1]) - bool(found[2]) for found in _BRACKET.finditer(value))
        if any(depth > MAX_NESTING for depth in accumulate(steps)):
            raise DataError(f"{name} is nested deeper than {MAX_NESTING} levels")


def _may_spell_a_structure(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))


def _python_tokens(text: str) -> Iterator[str]:
    """Yield the tokens of a Python literal, for a text that may hold NumPy's arrays and scalars.

    NumPy prints no commas between items, and Python would read its `['3' '4']` as `['34']`.
    """
    brackets, after_item = [""], False
    for count, token in enumerate(_LITERAL_TOKEN.finditer(text)):
        kind, spelling = token.lastgroup, token[0]
        if count == MAX_LITERAL_TOKENS or spelling in (".", "'", '"') or not brackets:
            raise ValueError("the text is too long, abbreviated with dots, or not a literal")
        if kind in ("open", "value") and after_item and brackets[-1] == "[":
            yield ","
        after_item = kind in ("close", "value")
        if kind == "open":
            brackets.append(spelling[-1])
            yield spelling[-1]
        elif kind != "keyword":
            if kind == "close":
                brackets.pop()
            yield "None" if spelling == "nan" else spelling
