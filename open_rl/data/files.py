"""Reads the rows of one JSON, CSV or Parquet file, each with its origin for error messages."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, TextIO

from open_rl.chat.codec import MAX_NESTING, require_shallow
from open_rl.config import DataSource
from open_rl.data.cells import MAX_ROW_CHARACTERS
from open_rl.data.delimited import read_delimited
from open_rl.data.rows import PROMPT_COLUMNS
from open_rl.errors import DataError

# Each item is an origin, such as "a.jsonl, line 3", and a row. A DataError takes the place of a row
# that cannot be read, so that one pass reports every bad row.
Rows = Iterator[tuple[str, Any]]

_JSON, _DELIMITED, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), ".parquet"
_STRUCTURED_COLUMNS = {*PROMPT_COLUMNS, "completion", "tools", "chat_template_kwargs"}


def is_text_file(name: str) -> bool:
    return _suffix(name) in (*_JSON, *_DELIMITED)


def is_data_file(name: str) -> bool:
    return is_text_file(name) or _suffix(name) == _PARQUET


def read_file(path: Path, name: str, source: DataSource) -> Rows:
    """Yield the rows of one file of `source`.

    Messages call the file `name`, since `path` may lie in a download cache.
    """
    try:
        if _suffix(name) == _PARQUET:
            yield from _read_parquet(path, name, source)
            return
        with _open_text(path) as file:
            if _suffix(name) in _JSON:
                yield from _read_json(file, name)
            elif _suffix(name) in _DELIMITED:
                yield from read_delimited(file, name, source.columns)
            else:
                known = ", ".join((*_JSON, *_DELIMITED, _PARQUET))
                raise DataError(f"{name}: unknown file type; use {known}")
    except UnicodeDecodeError:
        raise DataError(f"{name}: not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def from_arrow(row: dict[str, Any], source: DataSource) -> dict[str, Any] | DataError:
    """Return an Arrow row without the null fields in its messages, tools and template options.

    Arrow gives each object in a column the fields of all the others, as nulls, and a chat template
    would print them. A row that is nested too deeply is returned as a DataError.
    """
    renamed = [old for new, old in source.columns.items() if new.lower() in _STRUCTURED_COLUMNS]
    nested = (name for name, value in row.items() if type(value) in (dict, list))
    structured = (name for name in nested if name.lower() in _STRUCTURED_COLUMNS or name in renamed)
    try:
        return row | {name: _without_nulls(require_shallow(row[name], name)) for name in structured}
    except DataError as error:
        return error


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _suffix(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def _open_text(path: Path) -> TextIO:
    file = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(file, encoding="utf-8-sig")


def _parse_json(text: str) -> Any:
    """Return the value of a JSON text, or a DataError that says why it is invalid."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        return DataError(f"not valid JSON: {error.msg} ({line}column {error.colno})")
    except ValueError as error:  # Python refuses an integer with thousands of digits.
        return DataError(str(error))
    except RecursionError:
        return DataError(f"nested too deeply; the limit is {MAX_NESTING} levels")


def _read_json(file: TextIO, name: str) -> Rows:
    """Read one object per line, or a single document that is an array or an indented object."""
    first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
        if first and (line.lstrip().startswith("[") or line.strip() == "{"):
            document = _parse_json("\n" * (number - 1) + line + file.read())
            if isinstance(document, DataError):
                raise DataError(f"{name}: {document}; write an array of rows, or one row per line")
            rows = document if isinstance(document, list) else [document]
            yield from ((f"{name}, row {i}", row) for i, row in enumerate(rows, 1))
        elif len(line) == MAX_ROW_CHARACTERS:
            yield f"{name}, line {number}", DataError(f"over {MAX_ROW_CHARACTERS:,} characters")
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS)
        elif line.strip():
            yield f"{name}, line {number}", _parse_json(line.rstrip())
        first = first and not line.strip()


def _read_parquet(path: Path, name: str, source: DataSource) -> Rows:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"{name}, row {i}", from_arrow(row, source)) for i, row in enumerate(rows, 1))
