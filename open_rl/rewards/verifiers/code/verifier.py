"""Runs the Python in a reply against its row's tests, in the sandbox."""

import json
import math
import re
import socket
import time
from dataclasses import asdict, replace
from decimal import Decimal
from typing import Annotated, ClassVar

from pydantic import Field

from open_rl.config.section import OneOrMore, Text
from open_rl.errors import DataError, RewardError
from open_rl.rewards.verifiers.base import Reply, Row, Verifier
from open_rl.rewards.verifiers.code import calls, harness, link, values
from open_rl.rewards.verifiers.code.blocks import script_in, solution_in
from open_rl.rewards.verifiers.code.imports import MISSING_IMPORTS, missing_imports
from open_rl.rewards.verifiers.code.rows import AssertTests, StdioTests, find_tests
from open_rl.sandbox.packages import find_packages
from open_rl.sandbox.programs import SandboxLimits, require_sandbox, run, started
from open_rl.types import Score

_MAX_SECONDS = 60
# These modules are sent into each sandbox, and loaded there in this order.
_HARNESS = (values, link, harness)
_SERVE_SOLUTION = f"from {harness.__name__} import serve_solution; serve_solution()"
_RUN_TESTS = f"from {harness.__name__} import run_tests; run_tests()"
# This matches a number that is written as a float, such as 1.5, .5 or 1e-3.
_REAL = re.compile(r"[-+]?(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d{1,4})?|[-+]?\d+[eE][-+]\d{1,4}")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,999}")


class Code(Verifier):
    """Gives 1 if the solution passes every test or, with `partial_credit`, the share passed."""

    # The sandbox enforces its own limits, so this one is reached only if the sandbox hangs.
    default_timeout: ClassVar[float] = SandboxLimits(_MAX_SECONDS).wall + 150

    # This is the CPU time for all the tests of a row together.
    seconds: Annotated[float, Field(gt=0, le=_MAX_SECONDS)] = 10.0
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    partial_credit: bool = False
    # The sandbox gets these installed packages in addition to NumPy and SymPy.
    packages: OneOrMore[Text] = []  # noqa: RUF012

    def prepare(self) -> None:
        require_sandbox(find_packages(self.packages))

    def problem(self, row: Row) -> str | None:
        try:
            find_tests(row)
        except DataError as error:
            return str(error)
        return None

    def judge(self, reply: Reply, row: Row) -> Score:
        tests = find_tests(row, reply.prompt)
        limits = SandboxLimits(self.seconds, self.memory_mb)
        if isinstance(tests, StdioTests):
            sources = [script_in(reply.answer, reply.cut_off)]
            share = self._run_pairs(sources[0], tests, limits)
        else:
            sources = solution_in(reply.answer, reply.cut_off, tests)
            if tests.is_leetcode:
                sources = _leetcode_imports("\n".join(sources)) + sources
            share = self._run_each_setup(sources, tests, limits)
        missing = missing_imports(sources, find_packages(self.packages).modules)
        extra = {MISSING_IMPORTS: " ".join(missing)} if missing else {}
        if share is None:
            return Score(reward=0.0, timed_out=True, extra=extra)
        return Score(reward=share if self.partial_credit else float(share == 1), extra=extra)

    def _run_each_setup(
        self, sources: list[str], asserts: AssertTests, limits: SandboxLimits
    ) -> float | None:
        """Run the tests with `setup` and, unless all pass, `other_setup`. Return the better share.

        Each run applies one setup to all the tests, with a fresh solution. If each test had two
        tries instead, a solution could answer True and then False.
        """
        deadline = time.monotonic() + limits.wall
        share = self._run_asserts(sources, asserts, limits)
        if share is None or share == 1 or not asserts.other_setup:
            return share
        left = replace(limits, wall_seconds=deadline - time.monotonic())
        other = self._run_asserts(sources, replace(asserts, setup=asserts.other_setup), left)
        return max(share, other or 0.0)

    def _run_asserts(
        self, sources: list[str], asserts: AssertTests, limits: SandboxLimits
    ) -> float | None:
        """Return the share of the asserts that pass, or None if time ran out."""
        job = json.dumps({**asdict(asserts), "partial_credit": self.partial_credit})
        solution_job = json.dumps([sources, asserts.is_leetcode])
        # An array can be sent either way, so each side also preloads what the other imports.
        both_sides = [*sources, asserts.setup, *asserts.tests]
        packages = find_packages(self.packages).preloaded_for(*both_sides)
        modules = (*_HARNESS, calls) if asserts.is_leetcode else _HARNESS
        one_end, other_end = socket.socketpair()
        with (
            one_end,
            other_end,
            started(_SERVE_SOLUTION, solution_job, limits, modules, one_end, packages) as solution,
            started(_RUN_TESTS, job, limits, modules, other_end, packages) as tests,
        ):
            verdict, ending = tests(), solution()
        if verdict.timed_out or ending.timed_out:
            return None
        if not verdict.ok:
            cause = verdict.stderr.strip().rpartition("\n")[2] or f"status {verdict.status}"
            raise RewardError(f"the tests of this row cannot run: {cause}")
        return float(verdict.stdout)

    def _run_pairs(self, script: str, pairs: StdioTests, limits: SandboxLimits) -> float | None:
        """Return the share of the cases with the right output, or None if time ran out."""
        deadline = time.monotonic() + limits.wall
        packages = find_packages(self.packages).preloaded_for(script)
        passed = 0
        for given, expected in pairs.cases:
            left = replace(limits, wall_seconds=deadline - time.monotonic())
            room = max(limits.output_bytes, 8 * len(expected))
            result = run(script, given, replace(left, output_bytes=room), packages=packages)
            if result.timed_out:
                return None
            if result.ok and _same_output(result.stdout, expected):
                passed += 1
            elif not self.partial_credit:
                break
            limits = replace(limits, seconds=limits.seconds - result.seconds)
        return passed / len(pairs.cases)


def _leetcode_imports(source: str) -> list[str]:
    """Return imports of the packages that APPS and LeetCode provide, if the solution uses them."""
    lines = ["import numpy as np"] if re.search(r"\bnp\.", source) else []
    if re.search(r"\bSorted(?:List|Dict|Set)\(", source) and "class Sorted" not in source:
        lines.append("from sortedcontainers import SortedDict, SortedList, SortedSet")
    return [f"try: {line}\nexcept ImportError: pass" for line in lines]


def _same_output(printed: str, expected: str) -> bool:
    """Compare outputs line by line and word by word, allowing a small error in floats."""
    if (printed := printed.strip()) == (expected := expected.strip()):
        return True
    lines, wanted = printed.splitlines(), expected.splitlines()
    return len(lines) == len(wanted) and all(map(_same_line, lines, wanted))


def _same_line(printed: str, expected: str) -> bool:
    words, wanted = printed.split(), expected.split()
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected:
        return True
    if _INTEGER.fullmatch(expected) and _REAL.fullmatch(printed):
        # A relative error would pass 1000000001.0 for 1000000000.
        return abs(Decimal(printed) - Decimal(expected)) < 1e-6
    try:
        close = math.isclose(float(printed), float(expected), rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False
    return close and bool(_REAL.fullmatch(expected))
