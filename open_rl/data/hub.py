"""Finds a data source on the Hugging Face Hub, pins its commit, and downloads its files."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from open_rl.config import DataSource
from open_rl.data.files import is_data_file
from open_rl.errors import DataError

_DATASET_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class HubLocation:
    """A dataset repository, with a file, folder or glob inside it if `path` is not empty."""

    repository: str
    revision: str | None
    path: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that name this repository to a function of `huggingface_hub`."""
        return {"repo_id": self.repository, "repo_type": "dataset", "revision": self.revision}


def hub_location(source: DataSource) -> HubLocation | None:
    """Return where on the Hub the source is, or None if it is local."""
    if source.path.startswith("hf://"):
        with hub_errors(source):
            uri = huggingface_hub.parse_hf_uri(source.path)
        if uri.type != "dataset":
            raise DataError(f"{source.path}: write hf://datasets/ORG/NAME/FILE")
        repository, revision, path = uri.id, uri.revision, uri.path_in_repo
    elif name := _DATASET_NAME.fullmatch(source.path):
        if is_data_file(source.path) or Path(source.path).exists():
            return None
        repository, revision, path = name[1], name[2], ""
    else:
        return None
    # A pinned source keeps the branch in its path, and has the commit as its `revision`.
    if revision and source.revision not in (None, revision) and not is_commit(source.revision):
        raise DataError(f"{source.path}: its `revision` is {source.revision}; give only one")
    return HubLocation(repository, source.revision or revision, path)


def is_commit(revision: str | None) -> bool:
    """Return whether a revision is a full commit hash, rather than a branch or a tag."""
    return bool(revision and _COMMIT.fullmatch(revision))


def pin_revision(source: DataSource) -> DataSource:
    """Return the source with `revision` set to the commit that the source names now.

    When the Hub cannot be reached, the commit that the cache last saw is used. The source is
    returned unchanged if it is local, or if neither the Hub nor the cache knows the commit.
    """
    if (location := hub_location(source)) is None:
        return source
    from huggingface_hub.errors import RevisionResolutionError

    with hub_errors(source), suppress(RevisionResolutionError):
        found = huggingface_hub.HfApi().resolve_revision(**location.arguments)
        return source.model_copy(update={"revision": found.resolved})
    return source


def download_file(location: HubLocation, name: str) -> Path:
    """Download the repository's file `name` unless it is cached, and return its local path."""
    return Path(huggingface_hub.hf_hub_download(filename=name, **location.arguments))


def download_matches(location: HubLocation) -> dict[str, Path]:
    """Download the files that the location's path or glob names, and return each by its name."""
    if not glob.has_magic(location.path):
        return {location.path: download_file(location, location.path)}
    # In huggingface_hub's patterns `*` also crosses folders, so this downloads a superset of the
    # glob's matches. The glob itself is applied afterwards.
    superset = location.path.replace("**/", "*")
    root = huggingface_hub.snapshot_download(allow_patterns=superset, **location.arguments)
    names = sorted(glob.glob(location.path, root_dir=root, recursive=True))
    return {name: Path(root, name) for name in names}


@contextmanager
def hub_errors(source: DataSource) -> Iterator[None]:
    """Turn any failure of `huggingface_hub` or `datasets` into a DataError that names `source`."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # The libraries have no common base class for their failures.
        if Path(source.path).expanduser().is_dir():
            raise DataError(f"{source.path}: could not be loaded as a dataset: {error}") from None
        revision = f" at revision {source.revision}" if source.revision else ""
        raise DataError(
            f"{source.path}: not a local file or folder, and it could not be loaded from the "
            f"Hub{revision}: {error}"
        ) from None
