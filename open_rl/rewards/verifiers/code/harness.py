"""The two sandboxed programs that run a row's asserts: the solution's, and the tests'.

Each program reads its job from stdin, and the two talk through a `Link`.
"""

import ast
import builtins
import json
import os
import re
import sys
from types import CodeType, ModuleType
from typing import Any

from open_rl.rewards.verifiers.code.link import Link, LinkBroken


def serve_solution() -> None:
    """Run the solution's sources, and then serve the tests' requests until they end."""
    sources, is_leetcode = json.load(sys.stdin)
    # The module is not named __main__, so the solution does not run its own demonstration.
    solution = sys.modules["solution"] = ModuleType("solution")
    if is_leetcode:
        # The sandbox has this module only for LeetCode rows.
        from open_rl.rewards.verifiers.code.calls import leetcode_builtins

        vars(solution)["__builtins__"] = leetcode_builtins()
    link = Link(solution)
    for source in sources:
        exec(compile(source, "<solution>", "exec"), vars(solution))
    link.serve()
    os._exit(0)


def run_tests() -> None:
    """Run the tests and print the share that passed. Crash only if the tests are at fault."""
    job = json.load(sys.stdin)
    # Only the verdict may reach stdout, so whatever the tests print is discarded.
    verdict = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    names = _TestBuiltins(Link(), job["entry_point"], "\n".join([job["setup"], *job["tests"]]))
    trees = [_Rewriter(names).visit(ast.parse(text)) for text in (job["setup"], *job["tests"])]
    code = [compile(tree, "<test>", "exec") for tree in trees]
    share, error = _attempt(job, code, names)
    if names.failed_import and names.failed_import is error:
        raise names.failed_import
    if not names.link.used:
        if not isinstance(error, TypeError | AssertionError):
            raise error or ValueError("the tests pass without using the solution")
        # The tests failed without using the solution. They may ask for a function that has the name
        # of a builtin, as MBPP does with `sum`, so they run again with the solution's names first.
        names.solution_first = True
        share, error = _attempt(job, code, names)
    if not share and error is None:
        raise ValueError("the tests pass without running a check")
    os.write(verdict, str(share).encode())
    os._exit(0)


class _Rewriter(ast.NodeTransformer):
    """Rewrites the tests to record when they check something, and to import the solution lazily."""

    def __init__(self, names: "_TestBuiltins") -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            # A lazy import does not count as using the solution, and `*` cannot replace a builtin.
            self._names.imported |= {name.asname or name.name: name.name for name in node.names}
            return ast.copy_location(ast.Pass(), node)
        self.generic_visit(node)
        # An `if` or `try` that holds a `raise` is a check, even when the `raise` is not reached.
        if isinstance(node, ast.Assert | ast.If | ast.Try | ast.With | ast.Expr) and any(
            isinstance(part, ast.Assert | ast.Raise)
            or getattr(part, "attr", "").startswith("assert")
            for part in ast.walk(node)
        ):
            return [*ast.parse("__builtins__.checked = True").body, node]
        return node


class _TestBuiltins(dict[str, Any]):
    """The builtins of the tests, which fetch a name from the solution if nothing else has it."""

    def __init__(self, link: Link, entry_point: str, source: str) -> None:
        super().__init__(__import__=self._import, __build_class__=builtins.__build_class__)
        self.link, self._entry_point, self._source = link, entry_point, source
        self.checked = self.solution_first = False
        self.imported: dict[str, str] = {}
        self.failed_import: ImportError | None = None

    def __missing__(self, name: str) -> Any:
        if name in self.imported:
            return getattr(self.link.proxy(0), self.imported[name])
        if name in vars(builtins) and name != self._entry_point and not self.solution_first:
            return vars(builtins)[name]
        # Tests often rely on the solution's `import math`. They get the real module instead.
        if name in sys.stdlib_module_names and re.search(rf"\b{name}\.\w", self._source):
            return __import__(name)
        try:
            return getattr(self.link.proxy(0), name)
        except AttributeError:
            return vars(builtins)[name]

    def _import(self, name: str, *args: Any) -> Any:
        if name == "solution":
            return self.link.proxy(0)
        try:
            return __import__(name, *args)
        except ImportError as error:
            self.failed_import = error
            raise


def _attempt(
    job: dict[str, Any], code: list[CodeType], names: _TestBuiltins
) -> tuple[float, BaseException | None]:
    """Run the setup and the tests once. Return the share that passed, and the first error."""
    setup, *tests = code
    namespace = {"__name__": "__main__", "__builtins__": names}
    # The tests get their own copy of the prompt's helpers, which the solution cannot redefine.
    exec(job["preamble"], namespace)
    namespace.pop(job["entry_point"], None)
    if (error := _failure(setup, namespace)) is not None:
        return 0, error
    passed, total, first_error = 0, len(tests), None
    for test in tests:
        names.checked = False
        error = _failure(test, namespace)
        # A test with a bare `except` would otherwise pass after the solution's process has died.
        if names.link.broken:
            return passed / total, LinkBroken()
        passed += error is None and names.checked
        # A test that checks nothing, such as an import or a definition, is not counted.
        total -= error is None and not names.checked
        first_error = first_error or error
        if error is not None and not job["partial_credit"]:
            break
    return passed / max(total, 1), first_error


def _failure(code: CodeType, namespace: dict[str, Any]) -> BaseException | None:
    try:
        exec(code, namespace)
    except BaseException as error:
        return error
    return None
