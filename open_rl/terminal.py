"""What the user sees. Libraries write to a log file instead."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

# Messages quote data and model output, which must not be read as markup.
console = Console(
    markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=os.getenv("RANK", "0") != "0"
)


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey, and any that it cannot show."""
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def say(message: str) -> None:
    console.print(printable(message))


class _SayHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Sends logs and warnings to `path`. Only this package's warnings also reach the terminal."""
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    routes = {logging.getLogger(): file, logging.getLogger("open_rl"): _SayHandler(logging.WARNING)}
    logging.getLogger("olmo_core").setLevel(logging.INFO)
    logging.captureWarnings(True)
    for logger, handler in routes.items():
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, handler in routes.items():
            logger.removeHandler(handler)
            handler.close()
