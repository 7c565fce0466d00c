"""The two programs of a row with asserts: one holds the solution, the other forms the verdict.

Runs in the sandbox.
"""

import builtins
import json
import os
import re
import sys
from types import CodeType, ModuleType
from typing import Any

from open_rl.rewards.code.link import Hangup, Link


def serve_solution() -> None:
    pieces = json.load(sys.stdin)
    # Under another name than __main__, it does not run its own demonstration.
    solution = sys.modules["solution"] = ModuleType("solution")
    link = Link(solution)
    for piece in pieces:
        exec(compile(piece, "<solution>", "exec"), vars(solution))
    link.serve()
    os._exit(0)


def run_tests() -> None:
    """Prints how many passed. It crashes only for a fault of the tests."""
    job = json.load(sys.stdin)
    verdict = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    names = _Names(Link(), job["entry_point"], "\n".join([job["setup"], *job["tests"]]))
    code = [compile(text, "<test>", "exec") for text in (job["setup"], *job["tests"])]
    passed, error = _attempt(job, code, names)
    if names.failed_import and names.failed_import is error:
        raise names.failed_import
    if not names.asked_solution:
        if not isinstance(error, TypeError | AssertionError):
            raise error or ValueError("the tests pass without using the solution")
        # They ask for a function with the name of a builtin, as MBPP does with `sum`.
        names.solution_first = True
        passed, _ = _attempt(job, code, names)
    os.write(verdict, b"%d" % passed)
    os._exit(0)


class _Names(dict[str, Any]):
    """The builtins of the tests. The solution supplies only names that nothing else does."""

    def __init__(self, link: Link, entry_point: str, source: str) -> None:
        super().__init__(__import__=self._import, __build_class__=builtins.__build_class__)
        self.link, self._entry_point, self._source = link, entry_point, source
        self.asked_solution = self.solution_first = False
        self.failed_import: ImportError | None = None

    def __missing__(self, name: str) -> Any:
        if name in vars(builtins) and name != self._entry_point and not self.solution_first:
            return vars(builtins)[name]
        # Tests often count on the solution's `import math`. They get the real one.
        if name in sys.stdlib_module_names and re.search(rf"\b{name}\.\w", self._source):
            return __import__(name)
        self.asked_solution = True
        try:
            return getattr(self.link.remote(0), name)
        except AttributeError:
            return vars(builtins)[name]

    def _import(self, name: str, *args: Any) -> Any:
        if name == "solution":
            self.asked_solution = True
            return self.link.remote(0)
        try:
            return __import__(name, *args)
        except ImportError as error:
            self.failed_import = error
            raise


def _attempt(
    job: dict[str, Any], code: list[CodeType], names: _Names
) -> tuple[int, BaseException | None]:
    setup, *tests = code
    namespace = {"__name__": "__main__", "__builtins__": names}
    # The helpers that the tests use are the prompt's, whatever the solution did to its copies.
    exec(job["preamble"], namespace)
    namespace.pop(job["entry_point"], None)
    if (error := _failure(setup, namespace)) is not None:
        return 0, error
    passed, first_error = 0, None
    for test in tests:
        error = _failure(test, namespace)
        # A bare `except` in a test also catches the death of the solution.
        if names.link.broken:
            return passed, Hangup()
        passed += error is None
        first_error = first_error or error
        if error is not None and not job["partial_credit"]:
            break
    return passed, first_error


def _failure(code: CodeType, namespace: dict[str, Any]) -> BaseException | None:
    try:
        exec(code, namespace)
    except BaseException as error:
        return error
    return None
