"""The built-in verifiers. Each judges one reply against the accepted answers."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

# GSM8K's closing answer line. Elsewhere in a reply, #### is a Markdown heading.
_MARKED_NUMBER = re.compile(r"####[ \t]*(-?\$?-?\.?\d[\d,./]*)\s*\Z")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(\s\d{3})+(\.\d+)?")
_SCIENTIFIC = re.compile(r"^(-?[\d.]+)[eE]\+?(-?\d+)$")


def exact(completion: str, answers: list[str]) -> float:
    """1 if the reply is an answer, apart from white space at its ends."""
    return float(_after_reasoning(completion).strip() in answers)


def math(completion: str, answers: list[str]) -> float | None:
    """1 if the reply's final answer equals an answer as mathematics."""
    # math-verify's own time limits score a slow check as wrong. Ours kills it and abstains.
    from math_verify import parse, verify

    references = [parsed for answer in answers for parsed in _parse_reference(answer)]
    if not references:
        return None
    reply = _after_reasoning(completion)
    if "\\boxed" not in reply and (marked := _MARKED_NUMBER.search(reply)):
        reply = _boxed(marked[1].replace("$", "").rstrip(".,"))
    return float(verify(references, parse(reply, parsing_timeout=None), timeout_seconds=None))


def _after_reasoning(completion: str) -> str:
    """The text after the reasoning block. A block that never closes leaves none."""
    return completion.rpartition("</think>")[2].partition("<think>")[0]


def _boxed(answer: str) -> str:
    return f"\\boxed{{{answer}}}"


@lru_cache(maxsize=1024)
def _parse_reference(answer: str) -> list[Any]:
    from math_verify import parse

    # Numbers as spreadsheets and keyboards write them, which LaTeX would read as products.
    answer = re.sub(r"\d", lambda digit: str(int(digit[0])), answer).removesuffix(".")
    if _SPACED_THOUSANDS.fullmatch(answer):
        answer = "".join(answer.split())
    answer = _SCIENTIFIC.sub(r"\1 \\times 10^{\2}", answer)
    return parse(answer if "\\boxed" in answer else _boxed(answer.strip("$")), parsing_timeout=None)


BUILTIN_REWARDS: dict[str, Callable[[str, list[str]], float | None]] = {
    "math": math,
    "exact": exact,
}
