"""The `python` tool, which runs the model's code in the sandbox."""

import os
import signal
import threading
from collections.abc import Callable, Sequence

from open_rl.sandbox.packages import DEFAULT_PACKAGES, find_packages
from open_rl.sandbox.programs import Result, SandboxLimits, run

LIMITS = SandboxLimits(seconds=10, wall_seconds=60, output_bytes=1 << 20)

_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
# This limits how many programs one worker process runs at once.
_slots = threading.BoundedSemaphore(min(_cores, 32))

# This program runs in the sandbox. It executes the code on its stdin and, like a REPL, prints the
# value of a final expression. A traceback shows only the model's code.
_REPL = """
import _ast, sys
source = sys.stdin.read()
sys.stderr = sys.stdout
sys.stdout.reconfigure(line_buffering=True)  # This keeps the output if a limit ends the run.
main = sys.modules["__main__"] = type(sys)("__main__")
try:
    tree = compile(source, "<code>", "exec", _ast.PyCF_ONLY_AST)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), vars(main))
    if last:
        sys.displayhook(eval(compile(_ast.Expression(last.value), "<code>", "eval"), vars(main)))
except BaseException as error:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        raise
    import linecache, traceback
    linecache.cache["<code>"] = (len(source), None, source.splitlines(True), "<code>")
    traceback.print_exception(type(error), error, error.__traceback__.tb_next)
"""


# This text becomes the tool's docstring, which the model sees.
_DESCRIPTION = """Runs Python code and returns what it prints, and the value of its last expression.

Each call starts afresh, with no network. It has the standard library and these packages: {}.

Args:
    code: The Python code to run.
"""


def python_with(packages: Sequence[str]) -> Callable[[str], str]:
    """Return the tool for a sandbox that has `packages` in addition to the default ones."""

    def python(code: str) -> str:
        with _slots:
            result = run(_REPL, code, LIMITS, packages=find_packages(packages).preloaded_for(code))
        parts = [(result.stdout + result.stderr).rstrip(), _ending(result)]
        return "\n".join(filter(None, parts)) or "(no output)"

    python.__doc__ = _DESCRIPTION.format(", ".join(dict.fromkeys([*DEFAULT_PACKAGES, *packages])))
    return python


python = python_with(())


def _ending(result: Result) -> str:
    """Tell the model how its program ended. Return "" if the program ended normally."""
    if result.limit_met:
        limit = {
            "cpu": f"time limit of {LIMITS.seconds:g} s of CPU",
            "wall": f"time limit of {LIMITS.wall:g} s",
            "output": f"limit of {LIMITS.output_bytes:,} bytes on output and on each file",
            "scratch": "limit on files",
        }[result.limit_met]
        return f"Stopped at the {limit}."
    if result.status < 0:
        return f"Crashed: {signal.strsignal(-result.status)}."
    return f"Exited with status {result.status}." if result.status else ""
