"""Copies exports to `checkpoint.copy_to`, which is a folder or a prefix in a bucket.

Only buckets go through `olmo_core.io`. In a folder it would make hard links instead of copies,
and importing it loads torch, which would slow the start of every process that copies.
"""

import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from open_rl.errors import OpenRLError, StorageError, writing
from open_rl.system.atomic import atomic_folder, remove_partial_folders

# An empty file, named with this prefix and a run's id, marks a destination as that run's.
_MARKER = ".open_rl-run-"
# transformers loads no folder without this file, so writing it last completes a copy.
_CONFIG = Path("config.json")


def claim(destination: str, run_id: str, newest_step: int) -> set[int]:
    """Mark the destination as this run's, and return the steps whose copies are complete."""
    with _open(destination, run_id) as store:
        steps = steps_among(store.names())
        if (last := max(steps, default=0)) > newest_step:
            raise StorageError(f"{destination} holds step{last}, which this run has not reached")
        return {step for step in steps if store.is_complete(f"step{step}")}


def copy(destination: str, run_id: str, source: Path, step: int) -> None:
    """Copy the folder `source` to `step<N>` in the destination, unless a complete copy is there."""
    with _open(destination, run_id) as store:
        if not store.is_complete(f"step{step}"):
            store.put(source, f"step{step}")


def steps_among(names: Iterable[str]) -> set[int]:
    """Return N for each name of the form `step<N>`."""
    return {int(match[1]) for name in names if (match := re.fullmatch(r"step(\d+)", name))}


@contextmanager
def writing_to(location: object) -> Iterator[None]:
    """Turn a failure to write a path or a URL into a StorageError.

    A bucket client's message can quote a header or a password, so only its type and code are kept.
    """
    with writing(location):
        try:
            yield
        except Exception as error:
            if isinstance(error, OpenRLError) or "://" not in str(location):
                raise
            raise StorageError(f"could not write {location}: {_kind_of(error)}") from None


def _kind_of(error: BaseException) -> str:
    kind = type(error).__name__
    if kind == "OLMoEnvironmentError":  # Its message only names a variable that is not set.
        return str(error)
    if isinstance(response := getattr(error, "response", None), dict):
        return f"{kind} {response.get('Error', {}).get('Code')}"
    cause = error.__cause__ or error.__context__
    return f"{kind}, from {_kind_of(cause)}" if cause else kind


class _Folder:
    def __init__(self, destination: str) -> None:
        self._path = Path(destination).expanduser()

    def names(self) -> set[str]:
        return {path.name for path in self._path.glob("*")}

    def prepare(self, marker: str) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        (self._path / marker).write_bytes(b"")
        remove_partial_folders(self._path, "step*")

    def is_complete(self, name: str) -> bool:
        return (self._path / name / _CONFIG).exists()

    def put(self, source: Path, name: str) -> None:
        def send(file: Path) -> None:
            (new / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, new / file)

        with atomic_folder(self._path / name) as new:
            _send_files(source, send)


class _Bucket:
    def __init__(self, destination: str) -> None:
        from olmo_core import io

        self._url, self._io = destination.rstrip("/"), io

    def names(self) -> set[str]:
        return {url.rpartition("/")[2] for url in self._io.list_directory(self._url)}

    def prepare(self, marker: str) -> None:
        with tempfile.NamedTemporaryFile() as empty:
            self._io.upload(empty.name, f"{self._url}/{marker}", save_overwrite=True)

    def is_complete(self, name: str) -> bool:
        return self._io.file_exists(f"{self._url}/{name}/{_CONFIG}")

    def put(self, source: Path, name: str) -> None:
        target = f"{self._url}/{name}"
        self._io.clear_directory(target, force=True)  # A failed attempt may have left other shards.
        _send_files(source, lambda file: self._io.upload(source / file, f"{target}/{file}", True))


def _send_files(source: Path, send: Callable[[Path], object]) -> None:
    files = {file.relative_to(source) for file in source.rglob("*") if file.is_file()}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(send, files - {_CONFIG}))
    send(_CONFIG)


@contextmanager
def _open(destination: str, run_id: str) -> Iterator[_Folder | _Bucket]:
    """Mark the destination as this run's, unless another run has it.

    Every copy checks again, since the destination may have been emptied or taken since the claim.
    """
    logging.disable()  # A client's log can quote a secret. This process does nothing but copy.
    try:
        with writing_to(destination):
            store = _Bucket(destination) if "://" in destination else _Folder(destination)
            names, ours = store.names(), _MARKER + run_id
            if steps_among(names) and ours not in names:
                raise StorageError(f"{destination} holds another run's exports")
            if other := next((name for name in names - {ours} if name.startswith(_MARKER)), None):
                raise StorageError(f"another run has claimed {destination} with the file {other}")
            store.prepare(ours)
            yield store
    finally:
        logging.disable(logging.NOTSET)
