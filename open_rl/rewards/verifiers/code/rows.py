"""Reads a row's tests, in the formats of HumanEval, MBPP, APPS, LiveCodeBench and others."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from open_rl.data.cells import decoded, is_blank
from open_rl.errors import DataError
from open_rl.types import Prompt

# The tests come from the first of these columns that has a value.
TEST_COLUMNS = ("tests", "test_list", "test", "test_cases", "input_output", "ground_truth")
_ONE_LINE_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")

# This matches a JSON object whose first key is an integer, such as {"1": 2}.
_INTEGER_KEY = re.compile(r'\{\s*"-?\d+"\s*:')
# This is the setup of the asserts that `_calls` writes.
_CALL_SETUP = """
import solution as _solution
from open_rl.rewards.verifiers.code.calls import CallChecker as _CallChecker
_returns = _CallChecker(_solution, {!r}, may_be_wrapped={}, integer_keys={})
"""


@dataclass(frozen=True)
class AssertTests:
    """Tests that are Python source. `setup` runs once before them."""

    tests: list[str]
    setup: str = ""
    # As in HumanEval, these are the name under test and the prompt's code up to that one's body.
    entry_point: str = ""
    preamble: str = ""
    # The solution is written for a site such as LeetCode, which imports common names for it.
    is_leetcode: bool = False
    # If the tests are ambiguous, the solution may pass them with this in place of `setup`.
    other_setup: str = ""


@dataclass(frozen=True)
class StdioTests:
    """Tests of a whole program. Each case is its stdin and the stdout that it must print."""

    cases: list[tuple[str, str]]


def find_tests(row: Mapping[str, Any], prompt: Prompt = "") -> AssertTests | StdioTests:
    """Return a row's tests, or raise a DataError that says why it has no usable ones."""
    row = {name.strip().lower(): cell for name, cell in row.items() if not is_blank(cell)}
    columns = {name: row.get(name) for name in TEST_COLUMNS}
    if isinstance(row.get("reward_model"), dict):
        columns["reward_model.ground_truth"] = row["reward_model"].get("ground_truth")
    if row.get("inputs"):
        columns["inputs"] = {name: row.get(name) for name in ("inputs", "outputs", "fn_name")}
    for column, cell in columns.items():
        if not is_blank(cell) and (value := decoded(cell)):
            try:
                return _tests(value, row, prompt)
            except DataError as error:
                raise DataError(f"no usable tests: {column} {error}") from None
    raise DataError(f"no tests: none of {', '.join(TEST_COLUMNS)} has a value")


def parsed(source: str) -> ast.Module | None:
    """Return the syntax tree of untrusted source, or None if it does not parse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _tests(value: Any, row: Mapping[str, Any], prompt: Prompt) -> AssertTests | StdioTests:
    """Read the decoded cell that holds the tests, telling its format from its shape."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
        # open-instruct wraps the tests in a list that has one entry for each verifier.
        value = decoded(value[0])
    if isinstance(value, str):
        value = [value]
    if isinstance(value, dict):
        return _from_columns(value)
    if isinstance(value, list) and all(isinstance(test, str) for test in value):
        return _asserts(value, row, prompt)
    if isinstance(value, list) and all(isinstance(case, dict) for case in value):
        cases = [(case.get("input"), case.get("output")) for case in value]
        if not any(case.get("testtype") == "functional" for case in value):
            return _pairs(cases)
        metadata = decoded(value[0].get("metadata") or row.get("metadata"))
        if not (isinstance(metadata, dict) and metadata.get("func_name")):
            raise DataError("has functional tests, but no `metadata.func_name`")
        return _calls(metadata["func_name"], cases)
    raise DataError("is neither a list of asserts nor one of input/output pairs")


def _asserts(tests: list[str], row: Mapping[str, Any], prompt: Prompt) -> AssertTests:
    """Read tests that are source code, and refuse those that need unittest or pytest to run."""
    tests = [test.strip() for test in tests if test.strip()]
    text = "\n".join(tests)
    if "assert" not in text and "raise" not in text:
        raise DataError("has no assert")
    # Strings are blanked, so that an argument such as 'pytest.ini' is not taken for using pytest.
    code = _ONE_LINE_STRING.sub("''", text)
    if "unittest.main" in code or "TestCase)" in code:
        raise DataError("is a unittest suite, whose failures raise nothing; give plain asserts")
    if re.search(r"^[^#\n]*(?:\bpytest\.\w|from pytest )|^[ \t]+def test\w*\(self", code, re.M):
        raise DataError("needs pytest, or has a class of tests; give plain asserts or functions")
    if "def test" in text or "import pytest" in text:
        tests = _without_pytest(tests)
        text = "\n".join(tests)
    setup = [_as_text(decoded(row.get(name))) for name in ("test_imports", "test_setup_code")]
    found = AssertTests(tests, "\n".join(filter(None, setup)), is_leetcode="Solution()" in code)
    entry_point = row.get("entry_point")
    if not isinstance(entry_point, str):
        return found
    # HumanEval defines `check(candidate)`, and leaves it to the harness to call it.
    if re.search(r"^def check\(", text, re.M) and not re.search(r"^check\(", text, re.M):
        found = replace(found, tests=[f"{text}\ncheck({entry_point})"])
    preamble = _preamble(str(row.get("prompt"))) or _preamble(prompt)
    is_leetcode = found.is_leetcode or "Solution()" in entry_point
    return replace(found, entry_point=entry_point, preamble=preamble, is_leetcode=is_leetcode)


def _without_pytest(tests: list[str]) -> list[str]:
    """Remove `import pytest`, and add a call of each test function that nothing else calls."""
    trees = [parsed(test) or ast.Module([], []) for test in tests]
    used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    complete = []
    for test, tree in zip(tests, trees, strict=True):
        lines = [re.sub(r"(?m)^import pytest\b(?=\s*(?:#|$))", "", test)]
        for node in tree.body:
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            if node.name.startswith("test") and node.name not in used:
                fixtures = len(node.args.args) > len(node.args.defaults)
                if fixtures or isinstance(node, ast.AsyncFunctionDef):
                    raise DataError(f"needs pytest to call {node.name}")
                lines.append(f"{node.name}()")
        complete.append("\n".join(lines))
    return complete


def _preamble(prompt: Prompt) -> str:
    """Return the code in a prompt or its last user message, without the instructions around it."""
    if not isinstance(prompt, str):
        return _preamble(next((m["content"] for m in reversed(prompt) if m["role"] == "user"), ""))
    starts = re.search(r"^(?:def|class|import|from) .*", prompt, re.M | re.S)
    fenced = re.findall(r"^```\w*\n(.*?)(?:^```|\Z)", prompt, re.M | re.S)
    for code in [prompt, *fenced, starts[0]] if starts else []:
        # A signature without a docstring needs a body.
        for ending in ("\n", "\n    pass\n"):
            if parsed(complete := code.rstrip() + ending):
                return complete
    return ""


def _from_columns(value: dict[str, Any]) -> AssertTests | StdioTests:
    """Read tests in the form of APPS: a dict of `inputs`, `outputs` and perhaps `fn_name`."""
    if isinstance(value.get("input"), str):
        return _pairs([(value["input"], value.get("output"))])
    inputs, outputs = (decoded(value.get(f"{n}s", value.get(n))) for n in ("input", "output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise DataError("needs a list of `inputs` and one of `outputs`")
    if not inputs or len(inputs) != len(outputs):
        raise DataError(f"has {len(inputs)} inputs and {len(outputs)} outputs")
    cases = list(zip(inputs, outputs, strict=True))
    name = value.get("fn_name")
    return _pairs(cases) if is_blank(name) else _calls(name, cases)


def _calls(name: Any, cases: list[tuple[Any, Any]]) -> AssertTests:
    """Write an assert for each case of arguments and expected result of the function `name`."""
    if not str(name).isidentifier():
        raise DataError(f"has the fn_name {name!r}, which is not a name")
    as_lines = isinstance(cases[0][0], str)  # LiveCodeBench has one JSON value on each line.
    tests, has_integer_keys = [], False
    for arguments, expected in cases:
        if as_lines:
            arguments = "[" + ",".join(str(arguments).strip().split("\n")) + "]"
            expected = expected if isinstance(expected, str) else json.dumps(expected)
        else:
            arguments, expected = json.dumps(arguments), json.dumps(expected)
        tests.append(f"assert _returns({arguments!r}, {expected!r})")
        has_integer_keys |= bool(_INTEGER_KEY.search(arguments))
    # APPS wraps some expected values in a list. JSON also writes the keys 1 and "1" alike, so there
    # is a setup for each meaning.
    setup, with_text_keys = (_CALL_SETUP.format(name, not as_lines, keys) for keys in (True, False))
    other_setup = with_text_keys if has_integer_keys else ""
    return AssertTests(tests, setup, name, is_leetcode=True, other_setup=other_setup)


def _pairs(cases: list[tuple[Any, Any]]) -> StdioTests:
    texts = []
    for number, case in enumerate(cases, 1):
        given, expected = map(_as_text, case)
        if given is None or expected is None:
            raise DataError(f"needs text as the `input` and `output` of pair {number}")
        texts.append((given, expected))
    if not any(expected.strip() for _, expected in texts):
        raise DataError("expects no output, so a program that does nothing would pass")
    return StdioTests(texts)


def _as_text(value: Any) -> str | None:
    """Return a scalar as text, or a list of scalars as lines. Return None for anything else."""
    lines = value if isinstance(value, list) else [value]
    plain = all(isinstance(line, str | int | float) for line in lines)
    return "\n".join(map(str, lines)) if plain else None
