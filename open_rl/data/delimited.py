"""Reads CSV and TSV files. Cells stay text, so that an answer of 007 or 1.50 is not changed."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from open_rl.data.cells import MAX_ROW_CHARACTERS, text_cell
from open_rl.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS
from open_rl.errors import DataError

_HEADER_SEARCH_LINES = 20
_HEADER_COLUMNS = (*PROMPT_COLUMNS, "completion", "seed")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,\d+")
_THOUSANDS = re.compile(r"\d,\d{3}(?!\d)")
# Lines look like the rows of a real table if all cells of one column match one of these patterns: a
# number, or a few plain words.
_COLUMN_SHAPES = (re.compile(r"-?\d[\d./]*"), re.compile(r"[^\W\d]\w*(?: \w+){0,2}"))


@dataclass(frozen=True)
class _Header:
    """The header row of a file: its line number, its delimiter and the names of the columns."""

    line: int
    delimiter: str
    names: list[str]
    # The header has a space after its delimiters.
    padded: bool

    def split(self, line: str) -> list[str]:
        """Return the cells of a line, with any quotes in it taken as text."""
        return line.removesuffix("\n").split(self.delimiter)


def read_delimited(
    file: TextIO, name: str, renames: Mapping[str, str | None]
) -> Iterator[tuple[str, Any]]:
    """Yield the origin and the row of each record, with a DataError in place of a bad row.

    `name` names the file in messages, and `renames` is the source's `columns` setting.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    roles = {old.lower(): new.lower() for new, old in renames.items() if old}
    header = _find_header(file, name, [*_HEADER_COLUMNS, *roles])
    names = header.names
    read_as = [roles.get(column.lower(), column.lower()) for column in names]
    # A completion is never trimmed, since code starts with its indent and prose with a space.
    verbatim = [i for i, role in enumerate(read_as) if role == "completion"]
    answers = [i for i, role in enumerate(read_as) if role in ANSWER_COLUMNS]
    for number, cells in _records(file, name, header, skip_spaces=header.padded or not verbatim):
        origin = f"{name}, line {number}"
        if isinstance(cells, DataError):
            yield origin, cells
            continue
        cells = [cell if i in verbatim else text_cell(cell) for i, cell in enumerate(cells)]
        if any(cells[len(names) :]):
            problem = f"{len(cells)} cells under {len(names)} columns; quote {header.delimiter!r}"
            yield origin, DataError(problem)
        elif header.delimiter == ";" and (answer := _answer_with_comma(cells, answers)):
            problem = f"the comma in {answer} may mark decimals or thousands; write 1234.5"
            yield origin, DataError(problem)
        elif any(map(str.strip, cells)) and cells != names:
            yield origin, {key: cell for key, cell in zip(names, cells, strict=False) if key}


def _records(
    file: TextIO, name: str, header: _Header, skip_spaces: bool
) -> Iterator[tuple[int, list[str] | DataError]]:
    """Yield the first line number and the cells of each record.

    A stray quote at the start of a cell makes the parser run on to the next quote, swallowing any
    rows in between. Such rows are then split one line at a time. Many TSV files use no quoting, so
    in a TSV file the stray quote is text. In a CSV file, the row with the stray quote is a bad row.
    """
    taken: list[str] = []  # The lines that the parser has used for the current record.
    again: list[str] = []  # A line for the parser to read again, as the start of a record.

    def next_line() -> str:
        taken.append(again.pop() if again else file.readline())
        return taken[-1] or taken.pop()

    number = header.line + 1
    while True:
        taken.clear()
        lines = iter(next_line, "")
        options = {"delimiter": header.delimiter, "skipinitialspace": skip_spaces, "strict": True}
        try:
            for cells in csv.reader(lines, **options):  # type: ignore[arg-type]
                may_be_joined = len(taken) > 1 or 0 < len(cells) < len(header.names)
                is_complete = len(cells) == len(header.names)
                if may_be_joined and _are_swallowed_rows(taken, header, is_complete):
                    raise csv.Error("a quote opens here and closes in another cell")
                yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            problem = f"not valid CSV ({error}); check its quotes"
        if len(taken) > 1:
            again.append(taken.pop())
            if not _fit_the_header(taken, header):  # Nothing shows where the next row begins.
                raise DataError(f"{name}, line {number}: {problem}")
        for offset, line in enumerate(taken):
            is_bad = offset == 0 and header.delimiter != "\t"
            yield number + offset, DataError(problem) if is_bad else header.split(line)
        number += len(taken)


def _fit_the_header(lines: list[str], header: _Header) -> bool:
    """Return whether each line would be a row, if its quotes were text."""
    rows, width = [header.split(line) for line in lines if line.strip()], len(header.names)
    if header.delimiter == "\t":  # A row may lack its last cells, but code is indented by tabs.
        is_full = any(len(row) >= width for row in rows)
        return is_full and all(len(row) > 1 and row[0] for row in rows)
    return all(len(row) == width > 1 for row in rows)


def _are_swallowed_rows(lines: list[str], header: _Header, is_complete: bool) -> bool:
    """Return whether `lines` are separate rows that stray quotes have joined into one record.

    Otherwise they hold a quoted cell that really has several lines. `is_complete` says that the
    parser found one cell for each column in them.
    """
    if not _fit_the_header(lines, header):
        return False
    rows = [header.split(line) for line in lines if line.strip()]
    if header.delimiter == "\t":
        # If a quoted cell holds a table, its first or last line is too wide or too narrow.
        return len(rows[0]) == len(rows[-1]) == len(header.names) or not is_complete
    # Prose has commas too, but a space or three digits follow them, and they form no columns.
    text = "".join(lines)
    if _THOUSANDS.search(text) or (f"{header.delimiter} " in text and not header.padded):
        return False
    columns = zip(*rows, strict=True)
    return any(
        all(shape.fullmatch(cell.strip('" ')) for cell in column)
        for column in columns
        for shape in _COLUMN_SHAPES
    )


def _answer_with_comma(cells: list[str], answers: list[int]) -> str | None:
    """Return the first answer that is a number with a comma in it, if there is one.

    Spreadsheets separate cells by semicolons in locales where the comma is the decimal mark, so in
    such a file the number is ambiguous.
    """
    given = (cells[place] for place in answers if place < len(cells))
    return next(filter(_DECIMAL_COMMA.fullmatch, given), None)


def _find_header(file: TextIO, name: str, known: list[str]) -> _Header:
    """Read up to the first line that names a `known` column, and return it as the header."""
    for number, line in enumerate(islice(iter(file.readline, ""), _HEADER_SEARCH_LINES), 1):
        for delimiter in ",;\t|":
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error as error:
                raise DataError(f"{name}, line {number}: not valid CSV ({error})") from None
            names = [cell.strip() for cell in cells]
            if any(column.lower() in known for column in names):
                named = [column for column in names if column]
                if len(set(named)) < len(named):
                    raise DataError(f"{name}, line {number}: two columns have the same name")
                return _Header(number, delimiter, names, f"{delimiter} " in line)
    raise DataError(
        f"{name}: found no header that names one of {', '.join(known)}; the source's `columns` "
        "can give other names, as in {question: MY_COLUMN}"
    )
