"""A Hugging Face Hub on loopback, with as much of its API as it takes to load a dataset."""

import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import datasets
from huggingface_hub import HfFileSystem, constants

from loopback import serve

REPOSITORY = "org/sums"


class MockHub:
    """Holds one dataset repository. `commits` maps each commit to its files."""

    def __init__(self):
        self.commits, self.branches = {}, {}

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def answer(self, method, url, body):
        pattern = rf"(?:/api)?/datasets/{REPOSITORY}(?:/([\w-]+)/([^/]+)/?(.*))?"
        if not (found := re.fullmatch(pattern, urlsplit(url).path)):
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        action, revision, path = found[1], unquote(found[2] or "main"), unquote(found[3] or "")
        if (sha := self.branches.get(revision, revision)) not in self.commits:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        files, headers = self.commits[sha], {"X-Repo-Commit": sha}
        if action in (None, "revision"):
            return 200, json.dumps({"id": REPOSITORY, "sha": sha}).encode(), headers
        if action == "resolve" and path in files:
            return 200, files[path], headers | {"ETag": hashlib.sha1(files[path]).hexdigest()}
        if action == "tree" and (entries := _tree(files, path, "recursive=true" in url.lower())):
            return 200, json.dumps(entries).encode(), headers
        return 404, b"", headers | {"X-Error-Code": "EntryNotFound"}


def _tree(files, folder, recursive):
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    prefix = f"{folder}/" if folder else ""
    return [
        {
            "type": "file" if name in files else "directory",
            "path": name,
            "size": len(files.get(name, b"")),
            "oid": hashlib.sha1(files.get(name, b"")).hexdigest(),
        }
        for name in sorted({*files, *folders})
        if name.startswith(prefix) and (recursive or "/" not in name.removeprefix(prefix))
    ]


@contextmanager
def mock_hub(monkeypatch, cache):
    """Points both libraries at a new MockHub, with empty caches. They read settings on import."""
    hub = MockHub()
    with serve(hub.answer) as url:
        files = "/{repo_id}/resolve/{revision}/{filename}"
        for module, name, value in [
            (constants, "ENDPOINT", url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + files),
            (constants, "HF_HUB_CACHE", str(cache / "hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
            (datasets.config, "HF_ENDPOINT", url),
            (datasets.config, "HF_DATASETS_CACHE", cache / "datasets"),
            (datasets.config, "HF_HUB_OFFLINE", False),
            # Each of these would call a host other than the endpoint.
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
            (datasets.config, "USE_PARQUET_EXPORT", False),
        ]:
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", cache / "assets")
        yield hub
    HfFileSystem.clear_instance_cache()
