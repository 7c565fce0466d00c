"""Loads a user's function or class, from a file or a pickle, and says where their code failed."""

import hashlib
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
    """A pickler that keeps each function's file name for tracebacks. cloudpickle drops it."""

    # This describes the code pickled so far, without the file names and line numbers.
    fingerprint = ""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.fingerprint += _fingerprint(value)
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _fingerprint(value: Any) -> str:
    if not isinstance(value, CodeType):
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
    return repr((value.co_code, value.co_names, *map(_fingerprint, value.co_consts)))


class PickledCode(str):
    """The name `object:NAME` of a function or class, which also carries the pickled object.

    Being a string, it passes wherever `FILE.py:NAME` does. Pickling it for a worker keeps the
    payload. Printing it or saving it gives only the name, since a closure may hold a secret.
    """

    payload: bytes
    # This changes with the code, but not with the values that the code has captured.
    digest: str
    # This is the `sys.path` of the user's process. An object from a module is pickled as a
    # reference to that module, which may lie beside the user's script, where no worker would look.
    search_path: list[str]

    @classmethod
    def of(cls, code: Any) -> Self:
        """Pickle `code`, with the present values of the variables that it uses."""
        inner = code.func if isinstance(code, partial) else code
        name = getattr(inner, "__name__", type(inner).__name__)
        pickled = cls(OBJECT_PREFIX + re.sub(r"\W", "", name))
        try:
            (pickler := _Pickler(buffer := io.BytesIO())).dump(code)
        except Exception as error:
            raise ValueError(
                f"{name} cannot be sent to a worker process: {error}. Create clients, locks and "
                "open files inside it, or import it from a module"
            ) from None
        pickled.payload = buffer.getvalue()
        pickled.digest = hashlib.sha256(pickler.fingerprint.encode()).hexdigest()
        pickled.search_path = [os.path.abspath(folder) for folder in sys.path]
        return pickled

    def numbered(self, number: int) -> Self:
        """Return the same object under the name `object:NAME_NUMBER`."""
        renamed = type(self)(f"{self}_{number}")
        vars(renamed).update(vars(self))
        return renamed


def load(name: str, key: str, builtins: Iterable[str], error: type[OpenRLError]) -> Any:
    """Return the function or class that `name` stands for: `FILE.py:NAME` or a PickledCode.

    A failure raises `error`. Its message starts with `key`, the setting that gave the name, and may
    suggest one of `builtins`, the other names that the setting takes.
    """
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
    # The file may import the user's other modules, from beside it or from the working directory.
    sys.path += [str(path.parent), str(Path.cwd())]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def describe(error: BaseException) -> str:
    """Return the error's type and message, with the line of the user's code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    # These names in angle brackets belong to Python's importer and to generated methods. Any other,
    # such as a notebook cell's, is the user's code.
    ours = (_PACKAGE, "<frozen ", "<string>", str(Path(traceback.__file__).parent))
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    where = f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{where}"
