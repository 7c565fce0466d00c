"""Tells a worked-out result from the problem written again."""

import re

from open_rl.episode import Prompt
from open_rl.rewards.math.expressions import MOST_EXTRA_CHARACTERS, rounds_to, same_expression
from open_rl.rewards.math.numbers import CAPTION, Number, read_number, same_number, without_units
from open_rl.rewards.math.spelling import normalise, squashed, unwrapped

_DIGITS = r"\d+(?:\.\d+)?"
_ROOT = rf"\d*\\sqrt(?:\[\d+\])?\{{{_DIGITS}\}}"
_BASE = rf"(?:{_DIGITS}|\(-?{_DIGITS}(?:/\d+)?\)|\(\\frac\{{\d+\}}\{{\d+\}}\))"
_EXPONENT = r"(?:\^[{(]?-?(?:\d+(?:[./]\d+)?|\\frac\{\d+\}\{\d+\}))+[})]*"
_TERM = rf"(?:{_ROOT}|{_BASE}(?:{_EXPONENT})?)"
# Dividing by a negative power or a fraction would smuggle in a product.
_DIVISOR = rf"(?:{_ROOT}|{_DIGITS}(?:\^\{{?\d+\}}?)?)"
_FRACTION_ROOT_OR_POWER = re.compile(
    rf"-?(?:{_TERM}(?:/{_DIVISOR})?|\\frac\{{-?{_TERM}\}}\{{{_DIVISOR}\}}"
    r"|\\sqrt\{\\frac\{\d+\}\{\d+\}\})"
)


def is_result(value: str, reference: str, wanted: Number, prompt: Prompt) -> bool:
    """Whether `value` equals a plain number, and is not just the problem again."""
    if len(value) > len(reference) + MOST_EXTRA_CHARACTERS:
        return False
    exact, approx, value = (side.strip() for side in value.rpartition("\\approx"))
    if approx and rounds_to(reference, value) and is_result(exact, reference, wanted, prompt):
        return True
    number = read_number(value) or read_number(CAPTION.sub("", unwrapped(value)))
    if number and not number.reducible:
        return same_number(number, wanted)
    bare = squashed(without_units(value))
    if bare != squashed(reference) and _is_in_prompt(bare, prompt):
        return False
    if number:
        return same_number(number, wanted)
    simple = wanted.rounded or _FRACTION_ROOT_OR_POWER.fullmatch(bare)
    return bool(simple) and same_expression(value, reference)


def _is_in_prompt(formula: str, prompt: Prompt) -> bool:
    def flattened(text: str) -> str:
        return re.sub(r"\\frac|[{}]", "", re.sub(r"\}\{|\\div", "/", squashed(text)))

    if not isinstance(prompt, str):
        prompt = "\n".join(str(m.get("content")) for m in prompt if m.get("role") == "user")
    pattern = rf"(?<![\d.]){re.escape(flattened(formula))}(?!\.?\d)"
    return bool(re.search(pattern, flattened(normalise(prompt))))
