"""Writes files and folders atomically, so that a reader never sees a partial one."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from open_rl.errors import writing


def sync(*paths: Path) -> None:
    """Flush files and folders to the disk, so that a machine's crash cannot leave them empty."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Write a file so that a reader, even after a crash, sees the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        try:
            partial.touch(mode)
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)  # On a full disk, this gives the space back.


def remove_partial_folders(parent: Path, pattern: str) -> None:
    """Remove the partial folders that a killed `atomic_folder` left, for names like `pattern`."""
    for scratch in parent.glob(f".{pattern}-*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic_folder(out: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill, which is renamed to `out` if the block succeeds.

    With `replace`, an existing `out` is moved aside just before the rename, and then deleted.
    """
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_folders(out.parent, glob.escape(out.name))
        with tempfile.TemporaryDirectory(".partial", f".{out.name}-", out.parent) as scratch:
            (new := Path(scratch, "new")).mkdir()
            yield new
            sync(*new.rglob("*"))
            if replace and out.exists():
                out.rename(Path(scratch, "old"))
            new.rename(out)
