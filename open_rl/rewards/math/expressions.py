"""Compares anything but plain numbers, by math-verify."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

from open_rl.errors import RewardError
from open_rl.rewards.math.final_answer import alternatives
from open_rl.rewards.math.numbers import read_number, same_number, without_units
from open_rl.rewards.math.spelling import squashed, unwrapped

# An answer this much longer than the reference is wrong, so junk cannot time out and abstain.
MOST_EXTRA_CHARACTERS = 150


def same_value(text: str, other: str) -> bool:
    first, second = read_number(text), read_number(other)
    return same_number(first, second) if first and second else same_expression(text, other)


def rounds_to(reference: str, text: str) -> bool:
    rounded, exact = read_number(text), read_number(reference)
    if not rounded:
        return False
    places = re.search(r"\.(\d+)", text)
    step = Fraction(1, 10 ** len(places[1] if places else ""))
    if exact:
        return abs(exact.value - rounded.value) < step
    parsed = _parse(reference)
    return _is_real(parsed) and bool(abs(parsed - rounded.value).evalf() < step)


def same_expression(answer: str, reference: str) -> bool:
    from math_verify import verify

    if not re.search(r"[=<>]|\\[lgn]eq?\b", reference) and len(values := alternatives(answer)) == 1:
        answer = values[0]
    if len(answer) > 2 * len(reference) + MOST_EXTRA_CHARACTERS:
        return False
    exact, approx, rounded = answer.partition("\\approx")
    if approx and rounds_to(reference, rounded.strip()):
        answer = exact
    if squashed(answer) == squashed(reference):
        return True
    if len(set(re.findall(r"\d_\{?(\d+)", f"{answer} {reference}"))) > 1:
        return False  # math-verify drops the base of a number, as in 52_8.
    wanted, given = _parse(reference), _parse(answer)
    if wanted is None:
        raise RewardError(f"the reference answer {reference[:80]!r} cannot be read as mathematics")
    if given is None or not verify(wanted, given, timeout_seconds=None):
        return False
    # It rounds to six places, which makes all small numbers equal.
    if "%" not in answer + reference and _is_real(wanted) and _is_real(given):
        a, b = wanted.evalf(30), given.evalf(30)
        return bool(abs(a - b) <= abs(a) / 10**4)
    return True


def _is_real(parsed: Any) -> bool:
    return bool(getattr(parsed, "is_number", False) and parsed.is_real)


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    # Its own removal of units also removes variables, as in 2t and 3ab.
    spelling = NormalizationConfig(units=False, malformed_operators=True, nits=True)
    number = read_number(latex)
    if number and not (number.rounded or re.search(r"\d ?[a-z]$", latex)):
        top, bottom = number.value.as_integer_ratio()
        latex = (f"\\frac{{{top}}}{{{bottom}}}" if bottom > 1 else str(top)) + "%" * number.percent
    elif not re.search(r"[\d ][a-z]{1,2}(?:\^\S+)?$", latex) or re.search(r" [ck]m\b", latex):
        latex = without_units(latex)
    latex = re.sub(r"(?<![\\a-z])pi\b", r"\\pi ", unwrapped(latex)).replace("%", "\\%")
    # It tells the i of 4i from the i of 4 i.
    latex = re.sub(r"(?<=\d)i\b", " i", latex)
    parsed = parse(
        f"\\boxed{{{latex}}}",
        [LatexExtractionConfig(boxed_match_priority=0, normalization_config=spelling)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return parsed[0] if parsed else None
