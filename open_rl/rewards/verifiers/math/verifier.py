"""The `math` reward. Which answer counts never depends on its value, so a reply gets one guess."""

import re
from fractions import Fraction
from functools import lru_cache

from open_rl.data.rows import reference_answers
from open_rl.errors import RewardError
from open_rl.rewards.verifiers.base import Reply, Row, Verifier
from open_rl.rewards.verifiers.math.final_answer import (
    boxes,
    final_answers,
    final_words,
    last_sides,
)
from open_rl.rewards.verifiers.math.numbers import measures, read_number, split_unit
from open_rl.rewards.verifiers.math.spelling import as_words, is_word, normalise, without_spaces
from open_rl.types import Prompt, Score

# A number counts as worked out if it is one root, power or fraction, spelled as by `_flattened`.
_RESULT = r"-?(?:\d*\\sqrt(?:\[\d+\])?)?(?:[\d.]+|\(-?[\d./]+\))(?:\^\(?-?[\d.]+\)?)*(?:/[\d.^]+)?"


class Math(Verifier):
    """1 if the reply gives one final answer, and that equals the reference."""

    def prepare(self) -> None:
        _same("x + x", "2x")

    def judge(self, reply: Reply, row: Row) -> Score:
        text, answers = normalise(reply.answer), reference_answers(row)
        passed = any(_passes(text, _read_reference(answer), reply) for answer in answers)
        if not passed and all(re.fullmatch(r"[^$]*[+/] ?\*.*", answer) for answer in answers):
            raise RewardError(f"the reference {answers!r:.80} cannot be read as mathematics")
        return Score(float(passed))


@lru_cache(4096)
def _read_reference(answer: str) -> str:
    text = normalise(re.sub(r"^\\\$(.*\d)$", r"\1 dollars", answer))
    text = ", ".join(boxes(text)) or text.rpartition("answer is ")[2]
    return re.sub(r"\$|(?<!\\)\\[()\[\]]", "", text).strip().removesuffix(".")


def _passes(text: str, reference: str, reply: Reply) -> bool:
    numeric = read_number(split_unit(reference, reference)[0]) is not None
    if not numeric and is_word(reference):
        return set(map(as_words, final_words(text, reply.cut_off))) == {as_words(reference)}
    answers = final_answers(text, numeric, reply.cut_off)
    if numeric:
        answers = [value for answer in answers for value in last_sides(answer)]
    elif "=" not in reference:  # Of a calculation, only the last side counts.
        answers = [re.sub(r"^(?!.*(?:[,;]|\b(?:or|and)\b).*=).*= ?", "", a) for a in answers]
    # Far too much is wrong without a look, so that junk cannot time out and abstain.
    if not 0 < len("".join(answers)) <= (most := 2 * len(reference) + 150):
        return False
    if numeric:  # "12 + 30, or 42" and "25%, or 1/4" say one thing twice.
        result = next((a for a in answers if _is_result(a, reference, reply.prompt)), None)
        return result is not None and all(_same(a, reference) or _same(a, result) for a in answers)
    # The members of a list may each have a box of their own, anywhere in the reply.
    too_few = ",".join(answers).count(",") < reference.count(",")
    lists = [", ".join(members)[:most] for members in (answers, boxes(text) if too_few else [])]
    return all(_same(a, reference) for a in answers) or any(_same(a, reference) for a in lists)


def _is_result(answer: str, reference: str, prompt: Prompt) -> bool:
    """Whether `answer` equals a plain number, and is not just the problem written again."""
    number, flat = read_number(value := split_unit(answer, reference)[0]), _flattened(value)
    if number is None and not re.fullmatch(rf"{_RESULT}|.*\\approx.*", flat):
        return bool(re.search(r"\.\d{6}", reference)) and _same(answer, reference)
    if (number is None or "/" in flat) and flat not in (str(number), _flattened(reference)):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        asked = "\n".join(str(turn.get("content")) for turn in turns if turn["role"] == "user")
        if re.search(rf"(?<![\d.]){re.escape(flat)}(?!\.?\d)", _flattened(normalise(asked))):
            return False
    return _same(answer, reference)


def _flattened(text: str) -> str:
    """Spell a number in plain characters, with a slash for a fraction."""
    text = re.sub(r"\}\{|\\div", "/", re.sub(r"(?<=\d)\\frac", "+", without_spaces(text)))
    return re.sub(r"\\frac|[{}]", "", text)


def _same(answer: str, reference: str, tolerance: Fraction | None = None) -> bool:
    """Compare the units, and then the values: as a time, as numbers, or else as formulas."""
    (given, unit), (wanted, wanted_unit) = (split_unit(t, reference) for t in (answer, reference))
    if unit and any(a != b for a, b in zip(measures(unit), measures(wanted_unit), strict=False)):
        return False
    if without_spaces(given) == without_spaces(wanted):
        return True
    exact, approx, rounded = (part.strip() for part in given.rpartition("\\approx"))
    if approx and "\\approx" not in wanted:
        step = Fraction(1, 10 ** len(rounded.partition(".")[2]))
        return _same(rounded, wanted, step if _same(exact, wanted) else None)
    if re.fullmatch(r"[012]?\d:(?!00)[0-5]\d|\d+(?::\d+){2,}", wanted):  # A time is not reduced.
        return re.sub(r"\b0", "", _flattened(given)).replace("/", ":") == re.sub(r"\b0", "", wanted)
    if len(set(re.findall(r"\d_\{?(\d+)", f"{given} {wanted}"))) > 1:
        return False  # The parser drops the base of a number, as in 52_8.
    # A decimal of six places or more may be rounded in its last one.
    places = min(map(len, re.findall(r"\.(\d{6,12})", f"{given} {wanted}")), default=0)
    tolerance = tolerance or Fraction(places > 0, max(2 * 10**6, 10**places))
    if (a := read_number(given)) is not None and (b := read_number(wanted)) is not None:
        shares = a / 100 ** ("%" in given), b / 100 ** ("%" in wanted)  # 50% is both 50 and 0.5.
        return any(x == y or abs(x - y) < tolerance for x, y in [(a, b), shares])
    # Sympy takes seconds to load.
    from open_rl.rewards.verifiers.math.expressions import equal, parse

    return equal(parse(given), parse(wanted), tolerance)
