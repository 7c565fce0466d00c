"""The two programs of a row with asserts: one holds the solution, the other forms the verdict.

Runs in the sandbox.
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
    sources, is_leetcode = json.load(sys.stdin)
    # Under another name than __main__, it does not run its own demonstration.
    solution = sys.modules["solution"] = ModuleType("solution")
    if is_leetcode:
        # Other rows do not load it.
        from open_rl.rewards.verifiers.code.calls import leetcode_builtins

        vars(solution)["__builtins__"] = leetcode_builtins()
    link = Link(solution)
    for source in sources:
        exec(compile(source, "<solution>", "exec"), vars(solution))
    link.serve()
    os._exit(0)


def run_tests() -> None:
    """Prints the share that passed. It crashes only for a fault of the tests."""
    job = json.load(sys.stdin)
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
        # They ask for a function with the name of a builtin, as MBPP does with `sum`.
        names.solution_first = True
        share, error = _attempt(job, code, names)
    if not share and error is None:
        raise ValueError("the tests pass without running a check")
    os.write(verdict, str(share).encode())
    os._exit(0)


class _Rewriter(ast.NodeTransformer):
    """Makes the tests tell when they check something, and defers their imports of the solution."""

    def __init__(self, names: "_TestBuiltins") -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            # So an import is no use of the solution, and `*` cannot replace a builtin.
            self._names.imported |= {name.asname or name.name: name.name for name in node.names}
            return ast.copy_location(ast.Pass(), node)
        self.generic_visit(node)
        # An `if` or `try` checks something also when the `raise` within it is not reached.
        if isinstance(node, ast.Assert | ast.If | ast.Try | ast.With | ast.Expr) and any(
            isinstance(part, ast.Assert | ast.Raise)
            or getattr(part, "attr", "").startswith("assert")
            for part in ast.walk(node)
        ):
            return [*ast.parse("__builtins__.checked = True").body, node]
        return node


class _TestBuiltins(dict[str, Any]):
    """The builtins of the tests. The solution supplies only names that nothing else does."""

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
        # Tests often count on the solution's `import math`. They get the real one.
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
    setup, *tests = code
    namespace = {"__name__": "__main__", "__builtins__": names}
    # The helpers that the tests use are the prompt's, whatever the solution did to its copies.
    exec(job["preamble"], namespace)
    namespace.pop(job["entry_point"], None)
    if (error := _failure(setup, namespace)) is not None:
        return 0, error
    passed, total, first_error = 0, len(tests), None
    for test in tests:
        names.checked = False
        error = _failure(test, namespace)
        # A bare `except` in a test also catches the death of the solution.
        if names.link.broken:
            return passed / total, LinkBroken()
        passed += error is None and names.checked
        total -= error is None and not names.checked  # An import or a definition earns nothing.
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
