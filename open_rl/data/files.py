"""Reads the rows of a data file or Hub dataset, each with a name for error messages."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from open_rl.config import DataSource
from open_rl.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS
from open_rl.errors import DataError

Rows = Iterator[tuple[str, Any]]

MAX_ROW_CHARACTERS = 64 * 1024 * 1024
_HEADER_SEARCH_LINES = 20


def read_rows(source: DataSource, default_split: str) -> Rows:
    path = Path(source.path).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.is_dir() and suffix in _READERS:
        if source.split or source.subset:
            raise DataError(f"{source.path}: `split` and `subset` are for Hub datasets, not files")
        rows = _read_file(path, _READERS[suffix])
    elif path.is_file():
        raise DataError(f"{source.path}: unknown file type; use {', '.join(_READERS)}")
    else:
        rows = _read_hub(source, source.split or default_split)
    return islice(rows, source.limit)


def _read_file(path: Path, reader: Callable[[Path], Rows]) -> Rows:
    try:
        yield from reader(path)
    except UnicodeDecodeError:
        raise DataError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _open_text(path: Path) -> TextIO:
    file = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(file, encoding="utf-8-sig")


def _parse_json(text: str) -> Any:
    """The value, or a DataError in its place, so that one pass reports every bad row."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        return DataError(f"not valid JSON: {error.msg} ({line}column {error.colno})")
    except RecursionError:
        return DataError("nested too deeply")


def _read_json(path: Path) -> Rows:
    """One object per line, or one array of objects: either is found under either suffix."""
    with _open_text(path) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1)
        first = True
        for number, line in lines:
            if first and line.lstrip().startswith("["):
                rows = _parse_json("\n" * (number - 1) + line + file.read())
                if isinstance(rows, DataError):
                    raise DataError(f"{path}: {rows}")
                yield from ((f"{path}, row {i}", row) for i, row in enumerate(rows, 1))
            elif first and line.strip() == "{":
                raise DataError(f"{path}: expected an array of rows, or one row per line")
            elif len(line) == MAX_ROW_CHARACTERS:
                raise DataError(f"{path}, line {number}: over {MAX_ROW_CHARACTERS:,} characters")
            elif line.strip():
                yield f"{path}, line {number}", _parse_json(line.rstrip())
            first = first and not line.strip()


def _read_csv(path: Path) -> Rows:
    """Cells stay text, so an answer of 007 or 1.50 is not changed."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open_text(path) as file:
        header_line, delimiter, header = _find_header(path, file)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            origin = f"{path}, line {header_line + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise DataError(f"{origin}: not valid CSV ({error}); check its quotes") from None
            if cells is None:
                return
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                problem = f"{len(cells)} cells under {len(header)} columns; quote {delimiter!r}"
                yield origin, DataError(problem)
            elif delimiter == ";" and (number := _answer_with_comma(header, cells)):
                problem = f"the comma in {number} may mark decimals or thousands; write 1234.5"
                yield origin, DataError(problem)
            elif any(cells) and cells != header:
                yield (
                    origin,
                    {name: cell for name, cell in zip(header, cells, strict=False) if name},
                )


def _answer_with_comma(header: list[str], cells: list[str]) -> str | None:
    """Spreadsheets separate by semicolons where the comma is the decimal mark."""
    answers = (c for name, c in zip(header, cells, strict=False) if name.lower() in ANSWER_COLUMNS)
    return next((cell for cell in answers if re.fullmatch(r"-?\d[\d.\s]*,\d+", cell)), None)


def _find_header(path: Path, file: TextIO) -> tuple[int, str, list[str]]:
    """The first line that names a prompt column, and the separator under which it does."""
    for number, line in enumerate(islice(file, _HEADER_SEARCH_LINES), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            if any(name.lower() in PROMPT_COLUMNS for name in header):
                names = [name for name in header if name]
                if len(set(names)) < len(names):
                    raise DataError(f"{path}, line {number}: two columns have the same name")
                return number, delimiter, header
    raise DataError(f"{path}: found no header that names one of {', '.join(PROMPT_COLUMNS)}")


def _read_parquet(path: Path) -> Rows:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"{path}, row {i}", row) for i, row in enumerate(rows, 1))


def _read_hub(source: DataSource, split: str) -> Rows:
    from datasets import load_dataset

    try:
        dataset = load_dataset(source.path, source.subset, split=split)
    except Exception as error:  # The library has no common base class for its failures.
        raise DataError(
            f"{source.path}: not a data file, and split {split!r} could not be loaded from a "
            f"dataset of that name (the keys are `path`, `subset` and `split`): {error}"
        ) from None
    yield from ((f"{source.path}, {split} row {i}", row) for i, row in enumerate(dataset, 1))


_READERS = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
