"""Reads plain numbers as fractions, which needs no sympy."""

import re
from dataclasses import dataclass
from fractions import Fraction

from open_rl.rewards.math.spelling import DOUBT, SCALE, SCALES, unwrapped

_DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    r"(?:(?P<minus>-) ?|\+)?(?:"
    r"(?:(?P<whole>\d+)(?: |(?=\\)))?"
    rf"(?:\\frac ?\{{ ?(?P<top>-?(?:{_DECIMAL})) ?\}} ?\{{ ?(?P<bottom>-?(?:{_DECIMAL})) ?\}}"
    rf"|(?P<over>{_DECIMAL}) ?/ ?(?P<under>-?(?:{_DECIMAL})))"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}})"
    r"| ?(?:\\times|\\cdot|[x*]) ?10\^[{(]?(?P<power>[-+]?\d{1,3})[})]?)?"
    rf")(?: (?P<scale>{SCALE})s?)? ?(?P<percent>%)?"
)
# Words that change the value before them, or leave it open.
NOT_A_UNIT = (
    rf"(?!(?:{DOUBT}|{SCALE}|not|no|to|than|least|most|plus|minus|times \w+|over|squared"
    r"|cubed|factorial|half|halves|thirds?|fourths?|fifths?|tenths?|pi|sqrt|sin|cos|tan|log|ln)s?\b)"
)
_NUMERAL = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen"
    "|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|infinity|itself"
)
# Some of them are harmless where no second number follows, as in "days to finish".
_IN_PHRASE = (
    rf"(?:(?<=[a-z] )(?:to|than)|times) (?!(?:{_NUMERAL})\b)(?=a |[A-Za-z]{{2}})|[a-z]++[ -]grade"
)
_SHORT_UNIT = r"(?:[ckm]?m|[km]?g|m?[lL]|ft|in|mi|yd|lbs?|oz|[ap]\.?m|hrs?|sq|st|nd|rd|th|[sh])"
_POWER = r"(?: ?\^\{?[23]\}?)?"
_UNIT = re.compile(
    rf"(?<=[\d}}%)a-z.])(?!(?<=times) (?:{_NUMERAL})\b)"
    rf"(?:(?<!\\)(?:[ /]{NOT_A_UNIT}[^\W\d_]{{3,}}|(?<=[a-z]{{2}}) (?:a|an|of))"
    rf"|(?:[ /]|(?<=\d)){_SHORT_UNIT}(?: (?:squared|cubed))?|(?<=s) (?:squared|cubed)"
    rf"| ?\\text ?\{{(?:[ ./()-]|{_IN_PHRASE}|{NOT_A_UNIT}[^\W\d_]++)*+\}}"
    rf"|[\u4e00-\u9fff]{{1,3}}){_POWER}\.?\Z"
)
CAPTION = re.compile(rf"\A(?:{NOT_A_UNIT}[^\W\d_]{{2,}}[:.]? )+")


@dataclass(frozen=True, slots=True)
class Number:
    value: Fraction
    percent: bool
    # Whether it has the six places with which 0.333333 stands for 1/3.
    rounded: bool
    reducible: bool


def without_units(text: str) -> str:
    text = " ".join(text.split())
    while unit := _UNIT.search(text):
        text = text[: unit.start()].rstrip()
    return text


def read_number(text: str) -> Number | None:
    if len(text) > 1000:
        return None
    found = _NUMBER.fullmatch(text)
    if not found:
        bare = without_units(unwrapped(without_units(text)))
        # Between brackets, a comma parts the members of a tuple or a set.
        found = _NUMBER.fullmatch(re.sub(r"^(?:[({]|\\\{)([^,]*?)(?:\\\}|[)}])$", r"\1", bare))
    if not found:
        return None
    top, bottom = (
        Fraction(re.sub("[, ]", "", digits))
        for digits in (
            found["decimal"] or found["top"] or found["over"],
            found["bottom"] or found["under"] or "1",
        )
    )
    if not bottom or (found["whole"] and not 0 < top < bottom):
        return None
    value = top / bottom
    reducible = not found["decimal"] and (bottom == 1 or value.denominator != abs(bottom))
    value += int(found["whole"] or 0)
    value *= Fraction(10) ** int(found["exponent"] or found["power"] or 0)
    value *= SCALES.get(found["scale"], 1) * (-1 if found["minus"] else 1)
    return Number(value, bool(found["percent"]), bool(re.search(r"\.\d{6}", text)), reducible)


def same_number(first: Number, second: Number) -> bool:
    pairs = [(first.value, second.value)]
    if first.percent != second.percent:  # 50% is both 50 and 0.5.
        pairs.append((first.value / 100**first.percent, second.value / 100**second.percent))
    if first.rounded or second.rounded:
        return any(abs(a - b) <= min(Fraction(1, 2 * 10**6), abs(b) / 10**4) for a, b in pairs)
    return any(a == b for a, b in pairs)
