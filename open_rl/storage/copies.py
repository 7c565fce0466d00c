"""Copies exports to `checkpoint.copy_to`, which is a folder or a prefix in a bucket.

Only buckets go through `olmo_core.io`. In a folder it would make hard links instead of copies,
and importing it loads torch, which would slow the start of every process that copies.
"""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from open_rl.errors import OpenRLError, StorageError, writing
from open_rl.system.atomic import atomic_folder, remove_partial_folders

# An empty file, named with this prefix and a run's id, marks a destination as that run's.
_MARKER = ".open_rl-run-"
# transformers loads no folder without this file, so writing it last completes a copy.
_CONFIG = "config.json"


def claim(destination: str, run_id: str, newest_step: int) -> set[int]:
    """Mark the destination as this run's, and return the steps whose copies are complete."""
    with _claiming(destination, run_id) as root:
        steps = steps_among(_names(root))
        if (last := max(steps, default=0)) > newest_step:
            raise StorageError(f"{destination} holds step{last}, which this run has not reached")
        return {step for step in steps if _CONFIG in _names(f"{root}/step{step}")}


def copy(destination: str, run_id: str, source: Path, step: int) -> None:
    """Copy the folder `source` to `step<N>` in the destination, unless a complete copy is there."""
    files = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    with _claiming(destination, run_id) as root:
        if _CONFIG not in _names(f"{root}/step{step}"):
            with _staging(f"{root}/step{step}") as new, ThreadPoolExecutor(8) as threads:
                list(threads.map(lambda f: _send(source / f, f"{new}/{f}"), files - {_CONFIG}))
                _send(source / _CONFIG, f"{new}/{_CONFIG}")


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


@contextmanager
def _claiming(destination: str, run_id: str) -> Iterator[str]:
    """Mark the destination as this run's, unless another run has it, and yield its location.

    Every copy checks again, since the destination may have been emptied or taken in the meantime.
    """
    root = os.path.expanduser(destination).rstrip("/")
    logging.disable()  # A client's log can quote a secret. This process does nothing but copy.
    try:
        with writing_to(destination), tempfile.NamedTemporaryFile() as empty:
            names, ours = _names(root), _MARKER + run_id
            if steps_among(names) and ours not in names:
                raise StorageError(f"{destination} holds another run's exports")
            if other := next((name for name in names - {ours} if name.startswith(_MARKER)), None):
                raise StorageError(f"another run has claimed {destination} with the file {other}")
            _send(Path(empty.name), f"{root}/{ours}")
            if "://" not in root:
                remove_partial_folders(Path(root), "step*")
            yield root
    finally:
        logging.disable(logging.NOTSET)


def _names(location: str) -> set[str]:
    if "://" not in location:
        return {path.name for path in Path(location).glob("*")}
    from olmo_core.io import list_directory

    return {url.rpartition("/")[2] for url in list_directory(location)}


def _send(file: Path, target: str) -> None:
    if "://" in target:
        from olmo_core.io import upload

        upload(file, target, save_overwrite=True)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def _staging(target: str) -> AbstractContextManager[Path | str]:
    """Return a context that gives an empty location, whose files end up in `target`."""
    if "://" not in target:
        return atomic_folder(Path(target))
    from olmo_core.io import clear_directory

    clear_directory(target, force=True)  # A failed attempt may have left other shards.
    return nullcontext(target)
