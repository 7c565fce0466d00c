"""Loads a user's `FILE.py:NAME`, and says where it failed."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from open_rl.errors import OpenRLError, nearest

_PACKAGE = f"{Path(__file__).parents[1]}/"


def load(name: str, key: str, builtins: Iterable[str], error: type[OpenRLError]) -> Any:
    """`key` is the setting that gave the name, and `builtins` are the others that it takes."""
    file, _, member = name.rpartition(":")
    if not file.endswith(".py"):
        raise error(f"{key}: {name!r} is unknown; {nearest(name, [*builtins, 'FILE.py:NAME'])}")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise error(f"{key}: {file}: no such file")
    try:
        module = _import(path)
    except (Exception, SystemExit) as failure:
        raise error(f"{key}: {file} failed to import: {describe(failure)}") from None
    members = {name: value for name, value in vars(module).items() if callable(value)}
    if member not in members:
        raise error(f"{key}: {file} has no {member!r}; {nearest(member, members)}")
    return members[member]


@cache
def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    sys.path += [str(path.parent), str(Path.cwd())]  # So that it can import the user's other code.
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def describe(error: BaseException) -> str:
    """The error, and the line of the user's code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = (_PACKAGE, "<", str(Path(traceback.__file__).parent))
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    where = f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{where}"
