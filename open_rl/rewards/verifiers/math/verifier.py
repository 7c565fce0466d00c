"""Compares a reply's final answer with the reference.

Which answer counts never depends on the reference's value, so a reply gets only one guess.
"""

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

# This matches a value that counts as worked out: one root, power or fraction, as `_flattened`
# spells it. 2\sqrt3, 2^10 and 84/2 match, but 12+30 does not.
_RESULT = r"-?(?:\d*\\sqrt(?:\[\d+\])?)?(?:[\d.]+|\(-?[\d./]+\))(?:\^\(?-?[\d.]+\)?)*(?:/[\d.^]+)?"


class Math(Verifier):
    """Gives 1 if the reply has one final answer, and that answer equals the reference."""

    def prepare(self) -> None:
        """Load SymPy and the parser, which would otherwise use up the first call's timeout."""
        _same("x + x", "2x")

    def judge(self, reply: Reply, row: Row) -> Score:
        text, answers = normalise(reply.answer), reference_answers(row)
        passed = any(_passes(text, _read_reference(answer), reply) for answer in answers)
        # A broken reference, such as "3 +* 4", must not count against the reply.
        if not passed and all(re.fullmatch(r"[^$]*[+/] ?\*.*", answer) for answer in answers):
            raise RewardError(f"the reference {answers!r:.80} cannot be read as mathematics")
        return Score(float(passed))


@lru_cache(4096)
def _read_reference(answer: str) -> str:
    """Return the bare answer in a reference, which may be a whole solution with a box."""
    text = normalise(re.sub(r"^\\\$(.*\d)$", r"\1 dollars", answer))
    text = ", ".join(boxes(text)) or text.rpartition("answer is ")[2]
    return re.sub(r"\$|(?<!\\)\\[()\[\]]", "", text).strip().removesuffix(".")


def _passes(text: str, reference: str, reply: Reply) -> bool:
    """Return whether the normalised `text` of a reply gives this reference as its answer."""
    numeric = read_number(split_unit(reference, reference)[0]) is not None
    if not numeric and is_word(reference):
        return set(map(as_words, final_words(text, reply.cut_off))) == {as_words(reference)}
    answers = final_answers(text, numeric, reply.cut_off)
    if numeric:
        answers = [value for answer in answers for value in last_sides(answer)]
    elif "=" not in reference:
        # Only the last side of a calculation counts, unless the answer lists several equations.
        answers = [re.sub(r"^(?!.*(?:[,;]|\b(?:or|and)\b).*=).*= ?", "", a) for a in answers]
    # An answer far longer than the reference is wrong unread. Otherwise junk could make the
    # verifier time out, and so escape its reward of 0.
    if not 0 < len("".join(answers)) <= (most := 2 * len(reference) + 150):
        return False
    if numeric:
        # One answer must be worked out, and the others may restate it, as in "12 + 30, or 42".
        result = next((a for a in answers if _is_result(a, reference, reply.prompt)), None)
        return result is not None and all(_same(a, reference) or _same(a, result) for a in answers)
    # The members of a list may each have a box of their own, anywhere in the reply.
    too_few = ",".join(answers).count(",") < reference.count(",")
    lists = [", ".join(members)[:most] for members in (answers, boxes(text) if too_few else [])]
    return all(_same(a, reference) for a in answers) or any(_same(a, reference) for a in lists)


def _is_result(answer: str, reference: str, prompt: Prompt) -> bool:
    """Return whether `answer` equals a numeric reference, and is worked out.

    An unfinished calculation fails, and so does a power, root or reducible fraction that was copied
    from the prompt.
    """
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
    r"""Spell a value without braces or spaces, so that \frac{1}{2} becomes 1/2."""
    text = re.sub(r"\}\{|\\div", "/", re.sub(r"(?<=\d)\\frac", "+", without_spaces(text)))
    return re.sub(r"\\frac|[{}]", "", text)


def _same(answer: str, reference: str, tolerance: Fraction | None = None) -> bool:
    """Compare two answers: their units, and then their values as times, numbers or formulas."""
    (given, unit), (wanted, wanted_unit) = (split_unit(t, reference) for t in (answer, reference))
    if unit and any(a != b for a, b in zip(measures(unit), measures(wanted_unit), strict=False)):
        return False
    if without_spaces(given) == without_spaces(wanted):
        return True
    # In \frac13 \approx 0.33, the rounded value may be imprecise if the exact value is right.
    exact, approx, rounded = (part.strip() for part in given.rpartition("\\approx"))
    if approx and "\\approx" not in wanted:
        step = Fraction(1, 10 ** len(rounded.partition(".")[2]))
        return _same(rounded, wanted, step if _same(exact, wanted) else None)
    # A time such as 3:30 is compared as text, because it must not be reduced like a ratio.
    if re.fullmatch(r"[012]?\d:(?!00)[0-5]\d|\d+(?::\d+){2,}", wanted):
        return re.sub(r"\b0", "", _flattened(given)).replace("/", ":") == re.sub(r"\b0", "", wanted)
    # The parser drops a number's base, as in 52_8, so different bases are refused here.
    if len(set(re.findall(r"\d_\{?(\d+)", f"{given} {wanted}"))) > 1:
        return False
    # A decimal with six places or more may be rounded in its last place.
    places = min(map(len, re.findall(r"\.(\d{6,12})", f"{given} {wanted}")), default=0)
    tolerance = tolerance or Fraction(places > 0, max(2 * 10**6, 10**places))
    if (a := read_number(given)) is not None and (b := read_number(wanted)) is not None:
        # A percentage has two values, so 50% equals both 50 and 0.5.
        shares = a / 100 ** ("%" in given), b / 100 ** ("%" in wanted)
        return any(x == y or abs(x - y) < tolerance for x, y in [(a, b), shares])
    # SymPy takes seconds to import, and plain numbers do not need it.
    from open_rl.rewards.verifiers.math.expressions import equal, parse

    return equal(parse(given), parse(wanted), tolerance)
