"""Finds the tests in the forms of row that people have."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from open_rl.errors import DataError

# In order of preference.
TEST_COLUMNS = ("tests", "test_list", "test", "test_cases", "input_output", "ground_truth")

# APPS and LiveCodeBench name a function or a method of Solution. Their values have been through
# JSON, and APPS wraps some of the expected ones in a list.
_CALL_SETUP = """
import json as _json
def _returns(arguments, expected):
    try:
        function = {name}
    except NameError:
        function = Solution().{name}
    value = _json.loads(_json.dumps(function(*_json.loads(arguments))))
    return _json.loads(expected) in (value, [value] if {may_be_wrapped} else value)
"""


@dataclass(frozen=True)
class Asserts:
    tests: list[str]
    setup: str = ""
    # HumanEval's: the name under test, and the code in the prompt that leads up to its body.
    entry_point: str = ""
    preamble: str = ""


@dataclass(frozen=True)
class Pairs:
    """What a program reads, and what it must print."""

    cases: list[tuple[str, str]]


def find_tests(row: Mapping[str, Any]) -> Asserts | Pairs:
    """Raises a DataError that says why there are none."""
    columns = {name: row.get(name) for name in TEST_COLUMNS}
    if isinstance(row.get("reward_model"), dict):
        columns["reward_model.ground_truth"] = row["reward_model"].get("ground_truth")
    if row.get("inputs"):
        columns["inputs"] = {name: row.get(name) for name in ("inputs", "outputs", "fn_name")}
    for column, cell in columns.items():
        if value := _decoded(cell):
            try:
                return _tests(value, row)
            except DataError as error:
                raise DataError(f"no usable tests: {column} {error}") from None
    raise DataError(f"no tests: none of {', '.join(TEST_COLUMNS)} has a value")


def _decoded(cell: Any) -> Any:
    """A table holds a list as JSON or, when pandas wrote it, as a Python literal."""
    if isinstance(cell, float) and cell != cell:
        return None
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return decode(cell.strip())
    return cell if cell.strip() else None


def _tests(value: Any, row: Mapping[str, Any]) -> Asserts | Pairs:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = _decoded(value[0])  # open-instruct keeps a list with an entry for each verifier.
    if isinstance(value, str):
        value = [value]
    if isinstance(value, dict):
        return _from_columns(value)
    if isinstance(value, list) and all(isinstance(test, str) for test in value):
        return _asserts(value, row)
    if isinstance(value, list) and all(isinstance(case, dict) for case in value):
        return _pairs([(case.get("input"), case.get("output")) for case in value])
    raise DataError("is neither a list of asserts nor one of input/output pairs")


def _asserts(tests: list[str], row: Mapping[str, Any]) -> Asserts:
    tests = [test.strip() for test in tests if test.strip()]
    text = "\n".join(tests)
    if "assert" not in text and "raise" not in text:
        raise DataError("has no assert")
    if "unittest.main" in text or "TestCase)" in text:
        raise DataError("is a unittest suite, whose failures raise nothing; give plain asserts")
    setup = [_as_text(_decoded(row.get(name))) for name in ("test_imports", "test_setup_code")]
    found = Asserts(tests, "\n".join(filter(None, setup)))
    entry_point = _decoded(row.get("entry_point"))
    if not isinstance(entry_point, str):
        return found
    if re.search(r"^def check\(", text, re.M) and not re.search(r"^check\(", text, re.M):
        found = replace(found, tests=[f"{text}\ncheck({entry_point})"])
    return replace(found, entry_point=entry_point, preamble=_preamble(row.get("prompt")))


def _preamble(prompt: Any) -> str:
    """The code of a prompt, which may be a message, and may have instructions around a fence."""
    if isinstance(prompt, list):
        prompt = next((m["content"] for m in reversed(prompt) if m["role"] == "user"), None)
    if not isinstance(prompt, str):
        return ""
    starts = re.search(r"^(?:def|class|import|from) .*", prompt, re.M | re.S)
    fenced = re.findall(r"^```\w*\n(.*?)(?:^```|\Z)", prompt, re.M | re.S)
    for code in [prompt, *fenced, starts[0]] if starts else []:
        # A signature without a docstring needs a body.
        for ending in ("\n", "\n    pass\n"):
            with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                ast.parse(whole := code.rstrip() + ending)
                return whole
    return ""


def _from_columns(value: dict[str, Any]) -> Asserts | Pairs:
    if isinstance(value.get("input"), str):
        return _pairs([(value["input"], value.get("output"))])
    inputs, outputs = (_decoded(value.get(f"{n}s", value.get(n))) for n in ("input", "output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise DataError("needs a list of `inputs` and one of `outputs`")
    if not inputs or len(inputs) != len(outputs):
        raise DataError(f"has {len(inputs)} inputs and {len(outputs)} outputs")
    cases = list(zip(inputs, outputs, strict=True))
    name = _decoded(value.get("fn_name"))
    return _calls(name, cases) if name else _pairs(cases)


def _calls(name: Any, cases: list[tuple[Any, Any]]) -> Asserts:
    if not str(name).isidentifier():
        raise DataError(f"has the fn_name {name!r}, which is not a name")
    as_lines = isinstance(cases[0][0], str)  # LiveCodeBench has one JSON value on each line.
    tests = []
    for arguments, expected in cases:
        if as_lines:
            arguments = "[" + ",".join(str(arguments).strip().split("\n")) + "]"
        else:
            arguments, expected = json.dumps(arguments), json.dumps(expected)
        tests.append(f"assert _returns({arguments!r}, {expected!r})")
    return Asserts(tests, _CALL_SETUP.format(name=name, may_be_wrapped=not as_lines))


def _pairs(cases: list[tuple[Any, Any]]) -> Pairs:
    texts = []
    for number, case in enumerate(cases, 1):
        given, expected = map(_as_text, case)
        if given is None or expected is None:
            raise DataError(f"needs text as the `input` and `output` of pair {number}")
        texts.append((given, expected))
    if not any(expected.strip() for _, expected in texts):
        raise DataError("expects no output, so a program that does nothing would pass")
    return Pairs(texts)


def _as_text(value: Any) -> str | None:
    lines = value if isinstance(value, list) else [value]
    plain = all(isinstance(line, str | int | float) for line in lines)
    return "\n".join(map(str, lines)) if plain else None
