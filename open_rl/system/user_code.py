"""Loads a user's `FILE.py:NAME`, and says where it failed."""

import importlib.util
import io
import marshal
import os
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

import cloudpickle

from open_rl.errors import OpenRLError, nearest

_PACKAGE = f"{Path(__file__).parents[1]}/"
# An object that was given from Python appears in a config as a name with this prefix.
OBJECT_PREFIX = "object:"
GIVEN_FROM_PYTHON = (
    "was given from Python, and a saved config keeps only its name. Run the script that gave it, "
    "or name a file in its place"
)


class _Pickler(cloudpickle.Pickler):
    """Keeps each function's file name, which cloudpickle drops but a traceback needs."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class PickledCode(str):
    """The name `object:NAME` of a function or class, which also carries the pickled object.

    Being a string, it passes wherever `FILE.py:NAME` does. Pickling it for a worker keeps the
    payload. Printing it or saving it gives only the name, since a closure may hold a secret.
    """

    payload: bytes
    # The giver's `sys.path`. An object from a module is pickled as a reference to that module,
    # which may lie beside the user's script, where a worker would not look.
    search_path: list[str]

    @classmethod
    def of(cls, code: Any) -> Self:
        """Pickle `code`, with the present values of the variables that it uses."""
        inner = code.func if isinstance(code, partial) else code
        name = getattr(inner, "__name__", type(inner).__name__)
        pickled = cls(OBJECT_PREFIX + re.sub(r"\W", "", name))
        try:
            _Pickler(buffer := io.BytesIO()).dump(code)
        except Exception as error:
            raise ValueError(
                f"{name} cannot be sent to a worker process: {error}. Create clients, locks and "
                "open files inside it, or import it from a module"
            ) from None
        pickled.payload = buffer.getvalue()
        pickled.search_path = [os.path.abspath(folder) for folder in sys.path]
        return pickled

    def numbered(self, number: int) -> Self:
        """Return the same object under the name `object:NAME_NUMBER`."""
        renamed = type(self)(f"{self}_{number}")
        renamed.payload, renamed.search_path = self.payload, self.search_path
        return renamed


def load(name: str, key: str, builtins: Iterable[str], error: type[OpenRLError]) -> Any:
    """`key` is the setting that gave the name, and `builtins` are the others that it takes."""
    if isinstance(name, PickledCode):
        sys.path += [folder for folder in name.search_path if folder not in sys.path]
        try:
            return cloudpickle.loads(name.payload)
        except (Exception, SystemExit) as failure:
            raise error(f"{key}: {name} failed to load: {describe(failure)}") from None
    if name.startswith(OBJECT_PREFIX):
        raise error(f"{key}: {name} {GIVEN_FROM_PYTHON}")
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
    # Python's importer and its generated methods have no file. Nor may a notebook's cell, which
    # has another name in angle brackets and is the user's.
    ours = (_PACKAGE, "<frozen ", "<string>", str(Path(traceback.__file__).parent))
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    where = f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{where}"
