"""Finds the modules that a solution imports but the sandbox lacks, so users can be told."""

import ast
import sys
from collections.abc import Collection, Iterator, Sequence

from open_rl.rewards.verifiers.code.rows import parsed

# `Score.extra` holds the missing names under this key, separated by spaces.
MISSING_IMPORTS = "missing_imports"
# The names come from a model, so their number and their length are bounded.
MAX_NAMES = 5
MAX_NAME_LEN = 40
# One launch, or one summary of `open-rl score`, shows at most this many names.
MAX_SHOWN = 20
_ALWAYS_THERE = sys.stdlib_module_names | {"__main__", "solution"}


def missing_imports(sources: Sequence[str], installed: Collection[str]) -> list[str]:
    """Return the top-level modules that the sources import and that are not installed.

    This reads the syntax tree, so it includes imports that never run or whose failure is caught.
    """
    names = (name.partition(".")[0] for source in sources for name in _imported(source))
    missing = {
        name[:MAX_NAME_LEN]
        for name in names
        if name.isidentifier() and name not in _ALWAYS_THERE and name not in installed
    }
    return sorted(missing)[:MAX_NAMES]


def _imported(source: str) -> Iterator[str]:
    tree = parsed(source) if "import" in source else None
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=str(module), level=0):
                yield module
            case ast.Call(func=function, args=[ast.Constant(value=str(text)), *_]):
                called = getattr(function, "id", None) or getattr(function, "attr", None)
                if called in ("__import__", "import_module"):
                    yield text
                # `blocks` wraps the imports of earlier blocks in calls of `exec`.
                elif called == "exec":
                    yield from _imported(text)
