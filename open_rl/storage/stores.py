"""The two kinds of place that an export is copied to: a folder, and a prefix in a bucket."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from open_rl.errors import OpenRLError, StorageError, writing
from open_rl.system.atomic import atomic_folder, remove_partial_folders

# Written last, since transformers loads no folder without it.
_CONFIG = Path("config.json")


def _transfer(source: Path, send: Callable[[Path], object]) -> None:
    files = {file.relative_to(source) for file in source.rglob("*") if file.is_file()}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(send, files - {_CONFIG}))
    send(_CONFIG)


class Folder:
    def __init__(self, place: str) -> None:
        self.place = Path(place).expanduser()

    def names(self) -> set[str]:
        return {path.name for path in self.place.glob("*")}

    def prepare(self, marker: str) -> None:
        self.place.mkdir(parents=True, exist_ok=True)
        (self.place / marker).write_bytes(b"")
        remove_partial_folders(self.place, "step*")

    def is_whole(self, name: str) -> bool:
        return (self.place / name / _CONFIG).exists()

    def put(self, source: Path, name: str) -> None:
        def send(file: Path) -> None:
            (new / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, new / file)

        with atomic_folder(self.place / name) as new:
            _transfer(source, send)


class Bucket:
    def __init__(self, place: str) -> None:
        from olmo_core import io  # It imports torch, which a copy to a folder does without.

        self.place, self._io = place.rstrip("/"), io

    def names(self) -> set[str]:
        return {url.rpartition("/")[2] for url in self._io.list_directory(self.place)}

    def prepare(self, marker: str) -> None:
        with tempfile.NamedTemporaryFile() as empty:
            self._io.upload(empty.name, f"{self.place}/{marker}", save_overwrite=True)

    def is_whole(self, name: str) -> bool:
        return self._io.file_exists(f"{self.place}/{name}/{_CONFIG}")

    def put(self, source: Path, name: str) -> None:
        target = f"{self.place}/{name}"
        # An earlier attempt may have had other shards.
        self._io.clear_directory(target, force=True)
        _transfer(source, lambda f: self._io.upload(source / f, f"{target}/{f}", True))


Store = Folder | Bucket


@contextmanager
def open_store(place: str) -> Iterator[Store]:
    """A client's messages can quote a header or an endpoint's password, so none gets out."""
    if "://" not in place:
        with writing(place):
            yield Folder(place)
        return
    logging.disable()
    try:
        yield Bucket(place)
    except OpenRLError:
        raise
    except Exception as error:
        raise StorageError(f"could not write {place}: {_kind_of(error)}") from None
    finally:
        logging.disable(logging.NOTSET)


def _kind_of(error: BaseException) -> str:
    kind = type(error).__name__
    if kind == "OLMoEnvironmentError":  # It names a variable that is not set.
        return str(error)
    if isinstance(response := getattr(error, "response", None), dict):
        return f"{kind} {response.get('Error', {}).get('Code')}"
    cause = error.__cause__ or error.__context__
    return f"{kind}, from {_kind_of(cause)}" if cause else kind
