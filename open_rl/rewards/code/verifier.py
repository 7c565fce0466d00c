"""Runs the Python in a reply against its row's tests, in the sandbox."""

import json
import math
import socket
import time
from dataclasses import asdict, replace
from typing import Annotated, ClassVar

from pydantic import Field

from open_rl.episode import Score
from open_rl.errors import DataError, RewardError
from open_rl.rewards.code import harness, link, values
from open_rl.rewards.code.blocks import script_in, solution_in
from open_rl.rewards.code.rows import Asserts, Pairs, find_tests
from open_rl.rewards.verifier import Reply, Row, Verifier
from open_rl.sandbox import Limits, require_sandbox, run, started

_MOST_SECONDS = 60
_HARNESS = (values, link, harness)
_SERVE_SOLUTION = f"from {harness.__name__} import serve_solution; serve_solution()"
_RUN_TESTS = f"from {harness.__name__} import run_tests; run_tests()"


class Code(Verifier):
    # The sandbox keeps its own limits, so this one is met only when the sandbox itself hangs.
    default_timeout: ClassVar[float] = Limits(_MOST_SECONDS).wall + 150

    # CPU time for all the tests of a row together.
    seconds: Annotated[float, Field(gt=0, le=_MOST_SECONDS)] = 10.0
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    partial_credit: bool = False

    def prepare(self) -> None:
        require_sandbox()

    def problem(self, row: Row) -> str | None:
        try:
            find_tests(row)
        except DataError as error:
            return str(error)
        return None

    def judge(self, reply: Reply, row: Row) -> Score:
        tests = find_tests(row, reply.prompt)
        limits = Limits(self.seconds, self.memory_mb)
        if isinstance(tests, Pairs):
            share = self._run_pairs(script_in(reply.answer), tests, limits)
        else:
            share = self._run_asserts(solution_in(reply.answer, tests), tests, limits)
        if share is None:
            return Score(reward=0.0, timed_out=True)
        return Score(reward=share if self.partial_credit else float(share == 1))

    def _run_asserts(self, pieces: list[str], asserts: Asserts, limits: Limits) -> float | None:
        """The share of tests passed, or None when time ran out."""
        job = json.dumps({**asdict(asserts), "partial_credit": self.partial_credit})
        one_end, other_end = socket.socketpair()
        with (
            one_end,
            other_end,
            started(_SERVE_SOLUTION, json.dumps(pieces), limits, _HARNESS, one_end) as solution,
            started(_RUN_TESTS, job, limits, _HARNESS, other_end) as tests,
        ):
            verdict, ending = tests(), solution()
        if verdict.timed_out or ending.timed_out:
            return None
        if not verdict.ok:
            cause = verdict.stderr.strip().rpartition("\n")[2] or f"status {verdict.status}"
            raise RewardError(f"the tests of this row cannot run: {cause}")
        return float(verdict.stdout)

    def _run_pairs(self, script: str, pairs: Pairs, limits: Limits) -> float | None:
        deadline = time.monotonic() + limits.wall
        passed = 0
        for given, expected in pairs.cases:
            left = replace(limits, wall_seconds=deadline - time.monotonic())
            room = max(limits.output_bytes, 8 * len(expected))
            result = run(script, given, replace(left, output_bytes=room))
            if result.timed_out:
                return None
            if result.ok and _same_output(result.stdout, expected):
                passed += 1
            elif not self.partial_credit:
                break
            limits = replace(limits, seconds=limits.seconds - result.seconds)
        return passed / len(pairs.cases)


def _same_output(printed: str, expected: str) -> bool:
    if (printed := printed.strip()) == (expected := expected.strip()):
        return True
    lines, wanted = printed.splitlines(), expected.splitlines()
    return len(lines) == len(wanted) and all(map(_same_line, lines, wanted))


def _same_line(printed: str, expected: str) -> bool:
    words, wanted = printed.split(), expected.split()
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected or "." not in expected:
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False
