"""Finds the final answer of a reply, and compares it with the reference as mathematics.

Which answer counts never depends on the reference's value, so a reply gets one guess.
"""

import logging
import re
import string
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from open_rl.data.rows import reference_answers
from open_rl.episode import Prompt, Score
from open_rl.errors import RewardError
from open_rl.rewards.verifier import Reply, Row, Verifier

# Beyond these, a reply is wrong without a look, so junk cannot buy an abstention by timing out.
_MOST_ANSWERS = 20
_MOST_EXTRA_CHARACTERS = 150


class Math(Verifier):
    """1 if the reply gives one final answer, and that equals the reference."""

    def prepare(self) -> None:
        # It warns that its time limits are off. They would score a slow check as wrong.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        _same_expression("x + x", "2x")

    def judge(self, reply: Reply, row: Row) -> Score:
        text = _normalize(reply.answer)
        unreadable = None
        for reference in map(_reference, reference_answers(row)):
            try:
                if _passes(text, reference, reply.prompt):
                    return Score(1.0)
            except RewardError as error:
                unreadable = error  # Another accepted answer may yet match.
        if unreadable:
            raise unreadable
        return Score(0.0)


def _passes(text: str, reference: str, prompt: Prompt) -> bool:
    # In a reference, the letter of 5m is a variable.
    number = None if re.search(r"\d[a-z]$", reference) else _number(reference)
    if not number and _is_word(reference):
        return _final_words(text) == {_as_words(reference)}
    answers = _final_answers(text, numeric=number is not None)
    if number:
        answers = [value for answer in answers for value in _values(answer)]
    if not 0 < len(answers) <= _MOST_ANSWERS:
        return False
    if number is None:
        if all(_same_expression(answer, reference) for answer in answers):
            return True
        return len(answers) > 1 and _same_expression(", ".join(answers), reference)
    result = next((text for text in answers if _is_result(text, reference, number, prompt)), None)
    # "12 + 30, or 42" and "25%, or 1/4" say one thing twice.
    return result is not None and all(
        other == result or _same_value(other, reference) or _same_value(other, result)
        for other in answers
    )


# Spelling: many ways to write one thing become one.


def _nested(opening: str, inside: str, closing: str, depth: int) -> str:
    """A pattern for balanced brackets. It never backtracks, so junk costs linear time."""
    inner = f"|{_nested(opening, inside, closing, depth - 1)}" if depth else ""
    return f"{opening}(?:{inside}{inner})*+{closing}"


_BRACES = _nested(r"\{", r"\\.|[^{}\\]", r"\}", depth=8)
_BOX = re.compile(rf"\\boxed ?({_BRACES})", re.DOTALL)
_TEXT = re.compile(r"\\text ?\{([^{}]*+)\}")
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | dict.fromkeys("€£¥₹₩₽¢⟦⟧", "")
    | dict.fromkeys("\u00d7·⋅", r" \times ")
    | {"÷": r" \div ", "π": r"\pi ", "√": r"\sqrt", "∞": r"\infty ", "±": r"\pm ", "。": ". "}
    | {"≈": r"\approx ", "≠": r"\ne ", "≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup "}
)
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]*+>>", ""),  # GSM8K's calculator notes.
        (r"<answer>", "Answer: "),
        (r"</?[a-z_|]{2,20}>", " "),
        (r'\{(?=\s?\s?")|\.\.\.|__|\b(?:US\$|USD|Rs\b\.?)', " "),
        (r"[-=]>", " so "),
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"\*\*|`|\\\$|\\!|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])", ""),
        (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*+\}|&(?= ?=)", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\fbox", r"\\boxed"),
        (r"\\(?:text(?:bf|it|rm|normal)|math(?:rm|bf|it)|mbox)\b", r"\\text"),
        (r"\\text\{([ei])\}", r" \1"),
        (r"\\frac\{\\text\{([a-z ]++)\}\}\{\\text\{([a-z ]++)\}\}", r"\\text{\1/\2}"),
        (r"\\(?<!\\\\)(?:[,;: ]|q?quad)|~|[\t\r]", " "),
        (r"  +", " "),
        (r"\{,\}", ","),
        (r"(?<=\d):00(?= ?[ap]\.?m\b)", ""),
        (r"(?:\^ ?\\circ|\^\{\\circ\}|°|\\degree)(?: ?[CF]\b)?", ""),
        (r"\\%| ?(?:\\text\{ ?percent\}|percent\b|per cent\b)", "%"),
        (r"(?:[Nn]egative|(?<=is )minus) (?=\$?\d)", "-"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"(\\frac\{\d++\})(\d)", r"\1{\2}"),
        (r"\\sqrt ?(\d++(?:\.\d++)?)", r"\\sqrt{\1}"),
        (r"\\?sqrt ?\(([^()]*+)\)", r"\\sqrt{\1}"),
        (r"\\boxed (-?[\d.]*\d)", r"\\boxed{\1}"),
        (r"<= ?", r"\\le "),
        (r">= ?", r"\\ge "),
        (r"(?<!\d)!= ?", r"\\ne "),
        (r"(?<![^\s$])-\\boxed\{", r"\\boxed{-"),
    ]
]


def _normalize(text: str) -> str:
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS).replace("\u2044", "/")
        text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


@lru_cache(maxsize=4096)
def _reference(answer: str) -> str:
    text = _normalize(answer)
    text = ", ".join(dict.fromkeys(_boxes(text))) or text.rpartition("answer is ")[2]
    return re.sub(r"\$|(?<!\\)\\[()\[\]]", "", text).strip().removesuffix(".")


def _boxes(text: str) -> list[str]:
    # An empty box only repeats the instruction to use one.
    return [content for box in _BOX.findall(text) if (content := _inside(box))]


def _inside(box: str) -> str:
    return box[1:-1].replace("\\boxed", "").replace("$", "").strip().removesuffix(".")


def _unwrapped(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).split())


def _squashed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", _unwrapped(text))


# Finding the final answer.

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES["trillion"] = 10**12
_SCALE = "|".join(_SCALES)
_DOUBT = r"or|maybe|perhaps|possibly|alternatively|actually|(?:could|might) (?:also )?be"
_DELIMITED = re.compile(
    r"\$\$([^$]++)\$\$|\\\[((?:[^\\]|\\[^\[\]])*+)\\\]|\\\(((?:[^\\]|\\[^()])*+)\\\)"
    # Between two prices there are words, or the second $ follows a space or precedes a digit.
    r"|\$(?! |[\d,.]++ [a-z]{3})([^$\n]++)(?<! )\$(?!\d)|\$ ([^$\n]++)(?<= )\$(?!\d)"
)
_BRACKETS = _nested(r"[(\[]", r"\\[a-zA-Z]++|(?![a-zA-Z]{2})[^()\[\]\n]", r"[)\]]", depth=3)
_OPERAND = (
    r"(?:\d{1,3}+(?: \d{3}(?!\d))++|\d++(?: \d++/\d++|[eE][-+]?\d++)?|[.,:]\d++|[!_]"
    rf"| ?%| (?:{_SCALE})\b|⟦[^⟧]*+⟧| ?\\(?!boxed|text)[a-zA-Z]++(?: (?=[\d\\]))?"
    rf"|(?<!boxed)(?<!text){_BRACES}|{_BRACKETS}|(?:pi|[a-zA-Z])(?![a-zA-Z']))"
)
_OPERATOR = r"(?: ?(?:[-+*/^=<>]|\\(?:times|cdot|div|approx|pm|[lgn]eq?)\b)| x(?= \d))"
_TOKEN = re.compile(
    rf"\\boxed ?(?P<box>{_BRACES})"
    # A word, with the power that a unit may have.
    r"|(?:\\text ?\{[a-zA-Z /]*+\}|\\text|(?!pi\b)[a-zA-Z]{2,}+|(?<=\d )m(?:/s)?(?=\^))"
    r"(?:\^?\d++(?![\d.,]\d)|\^\{\d\}|-(?=\w))?"
    # A dash that begins a line and is followed by a space is a bullet.
    rf"|(?P<run>(?:-|(?<=\w )- |[=<>] ?-?|(?<=[a-z] )[+*/] )?(?![ ,:!_%]|(?<=\w)\.){_OPERAND}"
    rf"(?:(?:{_OPERATOR}{{1,2}} ?)?{_OPERAND})*+)",
    re.DOTALL,
)
_STATES = re.compile(
    r"(?<!if the )(?<!whether the )(?<!suppose the )"
    r"(?:(?P<firm>answer (?:is|would be|must be|should be):?|final answer:?)|answer ?[:=])"
    r"\s*(?:(?:about|approximately|exactly|either|therefore|just|simply) )?\Z",
    re.IGNORECASE,
)
_DENIES = re.compile(r"(?:\bnot|n't|\bnever|\b(?:more|less) than)(?: be| equal(?: to)?)? \Z", re.I)
_HEDGES = re.compile(
    rf"(?:\W*+(?!so\b)\w++){{0,3}}?\W*+\b(?:{_DOUBT})\b"
    rf"(?:\W++(?:{_DOUBT}|it|is|s|the|answer|else|even|rather|also|just)\b)*+\W*+",
    re.IGNORECASE,
)
_LISTS = re.compile(r" ?(?:[,;|/&]|,? and|vs\.?)? ?")
_TRAILING_ASIDE = re.compile(
    rf"(\d[^\d.\n()]{{0,30}}) \((?!{_DOUBT})[^()]{{0,200}}\)[.\s]*+\Z", re.IGNORECASE
)


@dataclass(slots=True)
class _Mention:
    """A number, formula or box, and the prose that parts it from its neighbours."""

    text: str
    boxed: bool
    before: str
    after: str = ""


def _final_answers(text: str, numeric: bool) -> list[str]:
    """What the reply gives as its answer, along with any alternatives that it offers."""
    mentions = _mentions(text, numeric)
    boxed = [i for i, mention in enumerate(mentions) if mention.boxed]
    later = range(boxed[-1] + 1 if boxed else 0, len(mentions))
    chosen = boxed + [i for i in later if _is_stated(mentions, i)]
    last = [i for i in later if not _DENIES.search(mentions[i].before[-30:])][-1:]
    if not chosen or (last and mentions[last[0]].before.rstrip(" ").endswith("####")):
        closing = not chosen or not mentions[-1].after.strip()
        chosen += last if closing else []
    linked = set(chosen)
    for i in range(1, len(mentions)):
        if i - 1 in linked and _are_alternatives(mentions[i - 1], mentions[i]):
            linked.add(i)
    for i in reversed(range(1, len(mentions))):
        if i in linked and _are_alternatives(mentions[i - 1], mentions[i]):
            linked.add(i - 1)
    return list(dict.fromkeys(mentions[i].text for i in sorted(linked)))


def _mentions(text: str, numeric: bool) -> list[_Mention]:
    def bracket(formula: re.Match[str]) -> str:
        content = formula[formula.lastindex or 0].strip().rstrip(".")
        return content if "\\boxed" in content else f"⟦{content}⟧"

    text = _DELIMITED.sub(bracket, text).replace("$", "")
    if numeric and "\\boxed" not in text:
        text = _TRAILING_ASIDE.sub(r"\1", text)
    mentions: list[_Mention] = []
    end = 0
    for token in _TOKEN.finditer(text):
        if token["box"]:
            content = _inside(token["box"])
        elif token["run"] and re.search(r"\d" if numeric else r"[\d\\^+=]|⟦[^⟧]{2}", token["run"]):
            content = token["run"].removesuffix("!") if numeric else token["run"]
        else:
            continue
        if content := re.sub("[⟦⟧]", "", content).strip():
            before = _TEXT.sub(r"\1", text[end : token.start()])
            if mentions:
                mentions[-1].after = before
            mentions.append(_Mention(content, bool(token["box"]), before))
            end = token.end()
    if mentions:
        mentions[-1].after = text[end:]
    return mentions


def _is_stated(mentions: list[_Mention], i: int) -> bool:
    mention = mentions[i]
    states = _STATES.search(mention.before[-60:])
    if not states or (mention.before.endswith("\n") and re.match(r"[.)] \w", mention.after)):
        return False  # The second is the number of a step.
    following = mentions[i + 1].text if i + 1 < len(mentions) else ""
    if following.startswith(tuple("-+*/=")) and re.fullmatch("[a-z /]{0,30}", mention.after):
        return False  # As in "the answer is 15 gallons * 8 = 120".
    # A mere "Answer:" also heads whole solutions.
    alone = i == len(mentions) - 1 or re.match(r"[^.\n]{0,20}[.\n]", mention.after)
    return bool(states["firm"] or (alone and not _is_working(mention.text)))


def _is_working(text: str) -> bool:
    """Whether this is a step such as 2x = 6 or 1 + 2 = 3, and not a result such as x = 3."""
    return "=" in text and not re.fullmatch(r" ?[a-zA-Z](?:_\S+)? ?=[^=]*", text)


def _are_alternatives(first: _Mention, second: _Mention) -> bool:
    gap = second.before
    if len(gap) > 80 or _DENIES.search(first.before[-30:]):
        return False
    if _HEDGES.fullmatch(gap):
        return not (_is_working(first.text) and re.search(r"(?<![\\a-z])[a-z]\b", first.text))
    if first.boxed or second.boxed or _is_working(first.text) or _is_working(second.text):
        return False
    if _LISTS.fullmatch(gap) or (gap == " to " and first.before.endswith("is ")):
        # In "after day 3, 42 remain" the comma ends a clause.
        in_prose = re.search(r"[a-z] \Z", first.before[-2:]) and re.match(" [a-z]", second.after)
        return not ("," in gap and in_prose)
    # A list may also have a line or a sentence for each candidate.
    stands_alone = re.search(r"(?:\A|[\n.:])[-*#• ]*+\Z", first.before[-20:])
    return bool(stands_alone and re.fullmatch(r"[-*#•.,?\s]*", gap) and "=" not in first.text)


def _values(answer: str) -> list[str]:
    """The last side of each alternative in an answer, such as 3 and 4 in "x = 3 or x = 4"."""
    parts, depth, start = [], 0, 0
    answer = re.sub(r"\\text ?\{ ?(or|and) ?\}", r" \1 ", answer)
    for mark in re.finditer(r"[(\[{}\])]|,(?!\d{3}(?!\d))|;|\b(?:or|and)\b", answer):
        depth += (mark[0] in "([{") - (mark[0] in "}])")
        if depth == 0 and mark[0] not in "}])":
            part, start = answer[start : mark.start()], mark.end()
            if part.strip() and (mark[0] == "or" or not _is_working(part)):
                parts.append(part)
    return [part.rpartition("=")[2].strip() for part in [*parts, answer[start:]]]


# Answers that are words, which math-verify would read as products of letters.


def _is_word(reference: str) -> bool:
    text = _as_words(reference)
    if re.fullmatch(r"[\w ,]+", text) and re.search(r"\d", text):  # Such as March 5.
        words = re.findall(rf"(?<![a-z]){_NOT_A_UNIT}[a-z]{{4,}}", text)
        return any(word not in string.ascii_lowercase for word in words)
    if not re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ ,'.]|(?<=\w\w)-(?=\w\w))*", text):
        return False
    if len(text) == 1 or "\\text" in reference or text in ("no", "up"):
        return True
    # Products such as ab and xyz commute.
    runs = re.findall(r"\w{3,}", text)
    return any(run not in string.ascii_lowercase for run in runs) and "infinity" not in runs


def _as_words(text: str) -> str:
    text = re.sub(r"^\((.)\)$", r"\1", _unwrapped(text.replace("$", "")).strip(' .!"'))
    return text if len(text) == 1 else text.casefold()


def _final_words(text: str) -> set[str]:
    last_line = re.sub(r"\\[()\[\]]", "", text).strip().rpartition("\n")[2]
    sentence = last_line.rpartition(". ")[2]
    boxes = _boxes(text)
    if re.search(rf"\b(?:{_DOUBT})\b", _BOX.sub("", sentence), re.IGNORECASE):
        return set()
    answers = boxes or re.split(r"\b(?:is|are|was|were|be)\b:?|:|####", sentence)[-1:]
    return {_as_words(answer.rpartition("=")[2]) for answer in answers}


# Plain numbers, which need no sympy.

_DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    r"(?:(?P<minus>-) ?|\+)?(?:"
    r"(?:(?P<whole>\d+)(?: |(?=\\)))?"
    rf"(?:\\frac ?\{{ ?(?P<top>-?(?:{_DECIMAL})) ?\}} ?\{{ ?(?P<bottom>-?(?:{_DECIMAL})) ?\}}"
    rf"|(?P<over>{_DECIMAL}) ?/ ?(?P<under>-?(?:{_DECIMAL})))"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}})"
    r"| ?(?:\\times|\\cdot|[x*]) ?10\^[{(]?(?P<power>[-+]?\d{1,3})[})]?)?"
    rf")(?: (?P<scale>{_SCALE})s?)? ?(?P<percent>%)?"
)
# Words that change the value before them, or leave it open.
_NOT_A_UNIT = (
    rf"(?!(?:{_DOUBT}|{_SCALE}|not|no|to|than|least|most|plus|minus|times \w+|over|squared"
    r"|cubed|factorial|half|halves|thirds?|fourths?|fifths?|tenths?|pi|sqrt|sin|cos|tan|log|ln)s?\b)"
)
_SHORT_UNIT = r"(?:[ckm]?m|[km]?g|m?[lL]|ft|in|mi|yd|lbs?|oz|[ap]\.?m|hrs?|sq|st|nd|rd|th|[sh])"
_POWER = r"(?: ?\^\{?[23]\}?)?"
_UNIT = re.compile(
    rf"(?<=[\d}}%)a-z.])(?:(?<!\\)(?:[ /]{_NOT_A_UNIT}[^\W\d_]{{3,}}|(?<=[a-z]{{2}}) (?:a|an|of))"
    rf"|(?:[ /]|(?<=\d)){_SHORT_UNIT}(?: (?:squared|cubed))?|(?<=s) (?:squared|cubed)"
    rf"| ?\\text ?\{{(?:[ ./()-]|{_NOT_A_UNIT}[^\W\d_]++)*+\}}|[\u4e00-\u9fff]{{1,3}}){_POWER}\.?\Z"
)
_CAPTION = re.compile(rf"\A(?:{_NOT_A_UNIT}[^\W\d_]{{2,}}[:.]? )+")


@dataclass(frozen=True, slots=True)
class _Number:
    value: Fraction
    percent: bool
    # Whether it has the six places with which 0.333333 stands for 1/3.
    rounded: bool
    reducible: bool


def _without_units(text: str) -> str:
    text = " ".join(text.split())
    while unit := _UNIT.search(text):
        text = text[: unit.start()].rstrip()
    return text


def _number(text: str) -> _Number | None:
    if len(text) > 1000:
        return None
    found = _NUMBER.fullmatch(text)
    if not found:
        bare = _without_units(_unwrapped(_without_units(text)))
        found = _NUMBER.fullmatch(re.sub(r"^(?:[({]|\\\{)(.*?)(?:\\\}|[)}])$", r"\1", bare))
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
    value *= _SCALES.get(found["scale"], 1) * (-1 if found["minus"] else 1)
    return _Number(value, bool(found["percent"]), bool(re.search(r"\.\d{6}", text)), reducible)


def _same_number(first: _Number, second: _Number) -> bool:
    pairs = [(first.value, second.value)]
    if first.percent != second.percent:  # 50% is both 50 and 0.5.
        pairs.append((first.value / 100**first.percent, second.value / 100**second.percent))
    if first.rounded or second.rounded:
        return any(abs(a - b) <= min(Fraction(1, 2 * 10**6), abs(b) / 10**4) for a, b in pairs)
    return any(a == b for a, b in pairs)


def _same_value(text: str, other: str) -> bool:
    first, second = _number(text), _number(other)
    return _same_number(first, second) if first and second else _same_expression(text, other)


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


def _is_result(value: str, reference: str, wanted: _Number, prompt: Prompt) -> bool:
    """Whether `value` equals a plain number, and is not just the problem again."""
    if len(value) > len(reference) + _MOST_EXTRA_CHARACTERS:
        return False
    exact, approx, value = (side.strip() for side in value.rpartition("\\approx"))
    if approx and _rounds_to(reference, value) and _is_result(exact, reference, wanted, prompt):
        return True
    number = _number(value) or _number(_CAPTION.sub("", _unwrapped(value)))
    if number and not number.reducible:
        return _same_number(number, wanted)
    bare = _squashed(_without_units(value))
    if bare != _squashed(reference) and _is_in_prompt(bare, prompt):
        return False
    if number:
        return _same_number(number, wanted)
    simple = wanted.rounded or _FRACTION_ROOT_OR_POWER.fullmatch(bare)
    return bool(simple) and _same_expression(value, reference)


def _is_in_prompt(formula: str, prompt: Prompt) -> bool:
    def flattened(text: str) -> str:
        return re.sub(r"\\frac|[{}]", "", re.sub(r"\}\{|\\div", "/", _squashed(text)))

    if not isinstance(prompt, str):
        prompt = "\n".join(str(m.get("content")) for m in prompt if m.get("role") == "user")
    pattern = rf"(?<![\d.]){re.escape(flattened(formula))}(?!\.?\d)"
    return bool(re.search(pattern, flattened(_normalize(prompt))))


def _rounds_to(reference: str, text: str) -> bool:
    rounded, exact = _number(text), _number(reference)
    if not rounded:
        return False
    places = re.search(r"\.(\d+)", text)
    step = Fraction(1, 10 ** len(places[1] if places else ""))
    if exact:
        return abs(exact.value - rounded.value) < step
    parsed = _parse(reference)
    return _is_real(parsed) and bool(abs(parsed - rounded.value).evalf() < step)


# Everything else, by math-verify.


def _same_expression(answer: str, reference: str) -> bool:
    from math_verify import verify

    if not re.search(r"[=<>]|\\[lgn]eq?\b", reference) and len(values := _values(answer)) == 1:
        answer = values[0]
    if len(answer) > 2 * len(reference) + _MOST_EXTRA_CHARACTERS:
        return False
    exact, approx, rounded = answer.partition("\\approx")
    if approx and _rounds_to(reference, rounded.strip()):
        answer = exact
    if _squashed(answer) == _squashed(reference):
        return True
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
    number = _number(latex)
    if number and not (number.rounded or re.search(r"\d ?[a-z]$", latex)):
        top, bottom = number.value.as_integer_ratio()
        latex = (f"\\frac{{{top}}}{{{bottom}}}" if bottom > 1 else str(top)) + "%" * number.percent
    elif not re.search(r"[\d ][a-z]{1,2}(?:\^\S+)?$", latex) or re.search(r" [ck]m\b", latex):
        latex = _without_units(latex)
    latex = re.sub(r"(?<![\\a-z])pi\b", r"\\pi ", _unwrapped(latex)).replace("%", "\\%")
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
