"""Reads the rows of a data file or Hub dataset, each with a name for error messages."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from open_rl.config import DataSource
from open_rl.data.cells import ListCell
from open_rl.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS
from open_rl.errors import DataError

Rows = Iterator[tuple[str, Any]]

MAX_ROW_CHARACTERS = 64 * 1024 * 1024
MAX_SEEDS = 10_000_000
_HEADER_SEARCH_LINES = 20
_HEADER_COLUMNS = (*PROMPT_COLUMNS, "completion", "seed")
_STRUCTURED_COLUMNS = {*PROMPT_COLUMNS, "completion", "tools", "chat_template_kwargs"}


def read_rows(source: DataSource, default_split: str) -> Rows:
    path = Path(source.path).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if source.path.startswith("seeds:"):
        rows = _count_seeds(source.path)
    elif not path.is_dir() and suffix in _READERS:
        if source.split or source.subset:
            raise DataError(f"{source.path}: `split` and `subset` are for Hub datasets, not files")
        rows = _read_file(path, _READERS[suffix])
    elif path.is_file():
        raise DataError(f"{source.path}: unknown file type; use {', '.join(_READERS)}")
    else:
        rows = _read_hub(source, source.split or default_split)
    return islice(rows, source.limit)


def expected_rows(source: DataSource) -> int | None:
    """For a progress bar: the lines of a plain file that has a row on each."""
    path = Path(source.path).expanduser()
    lined = path.is_file() and path.suffix.lower() in (".jsonl", ".ndjson", ".csv", ".tsv")
    if source.limit or not lined:
        return source.limit
    with suppress(OSError), path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
    return None


def _count_seeds(name: str) -> Rows:
    """Rows for an environment that makes up its problems."""
    ends = re.fullmatch(r"seeds:(\d{1,18})-(\d{1,18})", name)
    if not ends or int(ends[2]) - int(ends[1]) >= MAX_SEEDS:
        raise DataError(f"{name}: write seeds:FIRST-LAST, for at most {MAX_SEEDS:,} seeds")
    return ((f"seed {seed}", {"seed": seed}) for seed in range(int(ends[1]), int(ends[2]) + 1))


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
        header_line, delimiter, header, padded = _find_header(path, file)
        # Code begins with its indent, and a continuation with a space.
        verbatim = [i for i, name in enumerate(header) if name.lower() == "completion"]
        skip = padded or not verbatim
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=skip, strict=True)
        while True:
            origin = f"{path}, line {header_line + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise DataError(f"{origin}: not valid CSV ({error}); check its quotes") from None
            if cells is None:
                return
            cells = [cell if i in verbatim else _tidy(cell) for i, cell in enumerate(cells)]
            if any(cells[len(header) :]):
                problem = f"{len(cells)} cells under {len(header)} columns; quote {delimiter!r}"
                yield origin, DataError(problem)
            elif delimiter == ";" and (number := _answer_with_comma(header, cells)):
                problem = f"the comma in {number} may mark decimals or thousands; write 1234.5"
                yield origin, DataError(problem)
            elif any(map(str.strip, cells)) and cells != header:
                yield (
                    origin,
                    {name: cell for name, cell in zip(header, cells, strict=False) if name},
                )


def _tidy(cell: str) -> str:
    cell = cell.strip()
    return ListCell(cell) if re.match(r"""\[\s*["']""", cell) else cell


def _answer_with_comma(header: list[str], cells: list[str]) -> str | None:
    """Spreadsheets separate by semicolons where the comma is the decimal mark."""
    answers = (c for name, c in zip(header, cells, strict=False) if name.lower() in ANSWER_COLUMNS)
    return next((cell for cell in answers if re.fullmatch(r"-?\d[\d.\s]*,\d+", cell)), None)


def _find_header(path: Path, file: TextIO) -> tuple[int, str, list[str], bool]:
    """The first line that names a known column, its separator, and whether a space follows."""
    for number, line in enumerate(islice(file, _HEADER_SEARCH_LINES), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            if any(name.lower() in _HEADER_COLUMNS for name in header):
                names = [name for name in header if name]
                if len(set(names)) < len(names):
                    raise DataError(f"{path}, line {number}: two columns have the same name")
                return number, delimiter, header, f"{delimiter} " in line
    raise DataError(f"{path}: found no header that names one of {', '.join(_HEADER_COLUMNS)}")


def _read_parquet(path: Path) -> Rows:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"{path}, row {i}", _from_arrow(row)) for i, row in enumerate(rows, 1))


def _from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the fields of all others, as nulls, which a template would print."""
    return {k: _without_nulls(v) if k.lower() in _STRUCTURED_COLUMNS else v for k, v in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _read_hub(source: DataSource, split: str) -> Rows:
    from datasets import load_dataset

    try:
        dataset = load_dataset(source.path, source.subset, split=split)
    except Exception as error:  # The library has no common base class for its failures.
        raise DataError(
            f"{source.path}: not a data file, and split {split!r} could not be loaded from a "
            f"dataset of that name (the keys are `path`, `subset` and `split`): {error}"
        ) from None
    for number, row in enumerate(dataset, 1):
        yield f"{source.path}, {split} row {number}", _from_arrow(row)


_READERS = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
