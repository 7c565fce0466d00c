"""Writes what the user sees in the terminal. Libraries write to a log file instead."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console


class _Console(Console):
    """A console that survives the loss of its terminal or pipe, so that a run can still save."""

    lost = False

    def __exit__(self, *error: object) -> None:
        try:
            super().__exit__(*error)  # rich writes here.
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.lost = self.quiet = True
        discard_stdout()


def discard_stdout() -> None:
    """Send stdout to the null device, or Python would fail again as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


# Messages quote data and model output, which must not be read as markup.
console = _Console(
    markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=os.getenv("RANK", "0") != "0"
)

_ROWS_PER_UPDATE = 2000
_ROWS_PER_LINE = 100_000


def with_progress[T](rows: Iterable[T], name: str, total: int | None) -> Iterator[T]:
    """Yield the rows. If there are many, show a bar on stderr, or a few lines if it is a file."""
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    stderr = Console(stderr=True, markup=False, highlight=False, quiet=console.quiet)
    label = f"Checking {printable(name)}"
    columns = (TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn())
    bar = Progress(*columns, TimeRemainingColumn(), console=stderr, transient=True)
    job = bar.add_task(label, total=total)
    try:
        for count, row in enumerate(rows, 1):
            if stderr.is_terminal and count % _ROWS_PER_UPDATE == 0:
                bar.start()
                bar.update(job, completed=count)
            elif count % _ROWS_PER_LINE == 0:
                share = f" ({min(count / total, 1):.0%})" if total else ""
                stderr.print(f"{label}: {count:,} rows{share}", soft_wrap=True)
            yield row
    finally:
        if bar.live.is_started:
            bar.stop()


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey, and any that it cannot show."""
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def say(message: str) -> None:
    console.print(printable(message))


def report(error: Exception) -> None:
    console.show_cursor()  # A progress bar hides it.
    print(printable(f"open-rl: {type(error).__name__}: {error}"), file=sys.stderr, flush=True)


class _SayHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Send logs and warnings to `path`. Only this package's warnings also reach the terminal."""
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    routes = {logging.getLogger(): file, logging.getLogger("open_rl"): _SayHandler(logging.WARNING)}
    olmo_core = logging.getLogger("olmo_core")
    level, raised_exceptions = olmo_core.level, logging.raiseExceptions
    olmo_core.setLevel(logging.INFO)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # On a full disk, each line would print a traceback.
    for logger, handler in routes.items():
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, handler in routes.items():
            logger.removeHandler(handler)
            with suppress(OSError):
                handler.close()
        olmo_core.setLevel(level)
        logging.captureWarnings(False)
        logging.raiseExceptions = raised_exceptions
