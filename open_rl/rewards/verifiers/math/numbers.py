"""Reads plain numbers as exact fractions, without SymPy, and reads their units."""

import re
from fractions import Fraction
from functools import lru_cache
from itertools import takewhile

from open_rl.rewards.verifiers.math.spelling import unwrapped

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SCALE = "|".join(_SCALES)
# This matches a decimal with optional thousands separators, such as -1,200.5 or .5.
_DECIMAL = r"-?(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
# This matches a whole plain number, such as 3/4, 2 1/2, 3:00, 1e5, 2 \times 10^{5}, 1.8 million or
# 50%.
_NUMBER = re.compile(
    rf"(?P<sign>-?) ?\+?(?:(?P<whole>\d+) +(?=\d+ ?/))?(?P<top>{_DECIMAL})"
    rf"(?: ?/ ?(?P<bottom>{_DECIMAL})|:00|(?:[eE]| ?(?:\\times|\\cdot|[x*]) ?10\^[{{(]?)"
    rf"(?P<power>[-+]?\d{{1,3}})[}})]?)?(?: (?P<scale>{SCALE})s?)? ?%?"
)
# Commas separate different units, and spaces separate the names of one unit. "inche" is what is
# left of "inches" without its s.
_MEASURES = (
    "s sec second,min minute,h hr hour,day,week,month,yr year,mm millimeter,cm centimeter,m meter,"
    "km kilometer,in inch inche,ft foot feet,yd yard,mi mile,mg milligram,g gram,kg kilogram,ton,"
    "lb pound,oz ounce,mL ml milliliter,L l liter,gal gallon,dollar,cent,° deg degree,rad radian,"
    "dozen,cup,quart,pint,euro,"
    "C celsius,F fahrenheit,K kelvin,N newton,J joule,W,V,A,kJ,kW,eV,Pa,Hz,nm,ms,am a.m,pm p.m"
)
# This maps each name of a unit to its first name, such as "hour" to "h".
_MEASURE = {name: names.split()[0] for names in _MEASURES.split(",") for name in names.split()}
# This matches a short symbol that may follow a number, such as kg, MW or the "th" of 4th.
_SHORT_UNIT = "|".join(n for n in _MEASURE if len(n) < 4) + "|[kmMGdAP]?[A-Z]|sq|st|nd|rd|th"
# This matches the unit at the end of an answer: a run of words and symbols such as " km/h", "\text{
# cm}^2" or " dollars a day". A capital that touches a number, as in 2N, is a variable.
_UNIT = re.compile(
    r"(?:(?: ?/? ?\\text ?\{(?:[^\W\d_]|[ ./()'°-]|\^\d)*+\}|[\u4e00-\u9fff]{1,3}+| ?°[CF]?"
    rf"|[ /](?!{SCALE})[^\W\d_]{{3,}}+|(?<=[a-z]{{2}}) (?:a|an|of)\b|(?<=\d) ?\\(?:Omega|mu(?=.))"
    rf"|(?:[ /]|(?<=[a-zA-Z}}]) ?\\cdot |(?<=\d)(?![A-KM-Z]\b))(?:{_SHORT_UNIT})s??\b)"
    r"(?: ?\^(?:-?\d|\{-?\d\}))?+\.?)++\Z"
)
# These words offer an alternative, as in "3 or 4" or "it could be 4".
DOUBT = r"or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be"
# These words make a number a bound, as in "at least 3" or "fewer than 4".
BOUND = r"at (?:least|most)|up to|over|under|above|below|(?:no )?(?:more|less|\w+er) than"
# This matches words that change a value or leave it open, as in "3 million", "3 factorial" or "3
# maybe". Words that it matches are not dropped as a unit.
CHANGES_VALUE = re.compile(
    rf"\b(?:{DOUBT}|{SCALE}|(?:{BOUND})(?=\W*$)|not|no|plus|minus|over|factorial|half|pi|sqrt|sin"
    r"|cos|tan|log|ln|(?:third|fourth|fifth|tenth)(?!.grade)|^(?:squared|cubed|to)|(?:to|than|times"
    r") (?:[b-z]|one|two|three|four|five|six|seven|eight|nine|ten|[a-z]+teen|[a-z]{3,5}ty))s?\b"
)


@lru_cache(4096)
def read_number(text: str) -> Fraction | None:
    """Return the exact value of a plain number that has no unit, or None for any other text.

    A percent sign is ignored, and so are brackets around the number.
    """
    text = re.sub(r"\\frac ?\{ ?([-\d.,]+) ?\} ?\{ ?([-\d.,]+) ?\}", r" \1/\2", text)
    if not (found := _NUMBER.fullmatch(re.sub(r"^\\?[({]([^,]*?)\\?[)}]$", r"\1", text))):
        return None
    top, bottom = (Fraction(re.sub("[, ]", "", found[part] or "1")) for part in ("top", "bottom"))
    if not bottom or (found["whole"] and not 0 < top < bottom):
        return None
    power = int(found["power"] or 0) + _SCALES.get(found["scale"], 0)
    return (top / bottom + int(found["whole"] or 0)) * Fraction(f"{found['sign']}1e{power}")


def split_unit(text: str, reference: str) -> tuple[str, str]:
    """Split an answer into its value and its unit, which may be empty.

    A lone letter, as in "5 m", is a unit only if the reference is a plain number. Otherwise the
    letter is a variable.
    """
    # A reference that ends like 5m, 2 R or 3 m g is a formula, not a number with a unit.
    variables = r"\d[a-z]$| [A-KM-Z]$| [a-z] [a-z]$"
    plain = read_number(_UNIT.sub("", unwrapped(re.sub(variables, "?", reference)))) is not None
    for spelling in (text, unwrapped(text)):
        unit = _UNIT.search(spelling, 1)
        spelled = unit and (plain or re.match(r" ?(?:\\text|°|\w{3}|[ck]m|[apAP]\.?[mM])", unit[0]))
        if unit and spelled and not CHANGES_VALUE.search(unwrapped(unit[0])):
            return unwrapped(spelling[: unit.start()]), unit[0]
    return unwrapped(text), ""


def measures(unit: str) -> list[str]:
    """Return the known units with which a text begins, each under its first name.

    For example, "metres per second squared" gives m and s^2.
    """
    text = unwrapped(unit.partition("\n")[0].replace("tre", "ter").replace("mph", "mi/h"))
    text = re.sub(r"\b(?:sq\.?|square) (\w+)|\b(\w+) squared", r"\1\2^2", text)
    text = re.sub(r"cubic (\w+)", r"\1^3", re.sub(r"^[° ]*(?=[CF])", "° ", text))
    # This captures each word with any power. "in a" stays together, so it is not read as inches.
    words = re.findall(r"(?:per |\\cdot )?(in \w|[ap]\.m|\w+|[^\s/])(?: ?(\^)\{?-?(\d)\}?)?", text)
    names = (_MEASURE.get(w) or _MEASURE.get(w.lower().removesuffix("s")) for w, _, _ in words)
    return [f"{n}{w[1]}{w[2]}" for n, w in zip(takewhile(bool, names), words, strict=False)]
