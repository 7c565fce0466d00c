"""Finds the files of the installed packages that a sandbox may see, and no other files."""

import csv
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from open_rl.errors import ConfigError

DEFAULT_PACKAGES = ("numpy", "sympy")
# Only these files of a dist-info folder are mounted. The others can say where the package came
# from, which may be a private URL.
_SHARED_METADATA = ("METADATA", "entry_points.txt")
_IMPORTED_NAME = re.compile(r"(?:import |from |,) *(\w+)")

# A tree maps each name in a folder to that entry's own tree. The tree of a file is empty.
_Tree = dict[str, Any]


@dataclass(frozen=True)
class Packages:
    """The installed packages that a sandbox has besides the standard library."""

    # Each file or folder to mount is given as its site-packages folder and its relative path.
    paths: tuple[tuple[str, str], ...]
    # These are the top-level modules that the paths provide.
    modules: frozenset[str]
    # These modules are imported before a program starts.
    preloaded: frozenset[str] = frozenset()

    def preloaded_for(self, *sources: str) -> "Packages":
        """Return a copy that preloads the modules which `sources` appear to import.

        A preloaded module does not count towards a program's limits on time and memory.
        """
        names = (name for source in sources for name in _IMPORTED_NAME.findall(source))
        return replace(self, preloaded=self.modules.intersection(names))


def find_packages(names: Sequence[str] = ()) -> Packages:
    """Return the default packages, the packages in `names`, and all of their dependencies."""
    return _find((*DEFAULT_PACKAGES, *names))


@cache
def _find(names: tuple[str, ...]) -> Packages:
    trees: dict[str, _Tree] = defaultdict(dict)
    for distribution in _with_dependencies(names):
        root = trees[str(distribution.locate_file(""))]
        for parts in _own_files(distribution):
            tree = root
            for part in parts:
                tree = tree.setdefault(part, {})
    paths = [
        (root, path)
        for root, tree in trees.items()
        for name, subtree in tree.items()
        for path in _covering(root, name, subtree)
    ]
    entries = (name for tree in trees.values() for name in tree)
    modules = (re.fullmatch(r"(\w+)(?:\.py|(?:\..+)?\.so)?", name) for name in entries)
    return Packages(tuple(paths), frozenset(module[1] for module in modules if module))


def _with_dependencies(names: Sequence[str]) -> list[metadata.Distribution]:
    try:
        waiting = [(Requirement(name), "") for name in names]
    except InvalidRequirement as error:
        raise ConfigError(f"sandbox packages: expected a name as pip takes it: {error}") from None
    found: dict[str, metadata.Distribution] = {}
    visited = set()
    while waiting:
        requirement, needed_by = waiting.pop()
        distribution = _installed(requirement.name, needed_by)
        about = distribution.metadata
        found[name := about["Name"]] = distribution
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                for needed in map(Requirement, about.get_all("Requires-Dist") or []):
                    if not needed.marker or needed.marker.evaluate({"extra": extra}):
                        waiting.append((needed, name))
    return list(found.values())


def _installed(name: str, needed_by: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        if needed_by:
            hint = f"{needed_by} depends on it"
        elif owners := metadata.packages_distributions().get(name):
            hint = f"that module is in the package {owners[0]}"
        else:
            hint = "install it beside open-rl, or correct its name"
        raise ConfigError(f"sandbox packages: {name} is not installed; {hint}") from None


def _own_files(distribution: metadata.Distribution) -> Iterator[list[str]]:
    """Yield the path components of each file that the package has put in site-packages."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    record = distribution.read_text("RECORD")
    if not record or origin.get("dir_info", {}).get("editable"):
        raise ConfigError(
            f"sandbox packages: {distribution.name} is an editable install or has no RECORD, so "
            "its files cannot be told from those around them; install it with plain `pip install`"
        )
    for path, *_ in filter(None, csv.reader(record.splitlines())):
        parts = path.split("/")
        private = parts[0].endswith(".dist-info") and parts[-1] not in _SHARED_METADATA
        if parts[0] and not (private or {"..", "__pycache__"} & set(parts)):
            yield parts


def _covering(root: str, path: str, tree: _Tree) -> list[str]:
    """Return the fewest paths to mount so that exactly the files of `tree` are visible.

    A folder can be mounted in one go only if it holds no other package's files.
    """
    if not os.path.exists(place := f"{root}/{path}"):
        return []
    if not tree:
        return [path]
    present = set(os.listdir(place)) - {"__pycache__"}
    own = present & tree.keys()
    inner = {part for name in own for part in _covering(root, f"{path}/{name}", tree[name])}
    return [path] if inner == {f"{path}/{name}" for name in present} else sorted(inner)
