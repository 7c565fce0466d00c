"""Verifiers that compare a reply with the reference as text."""

import ast
import json
import re
import string
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any, Literal

from open_rl.data.rows import reference_answers
from open_rl.episode import Score
from open_rl.errors import DataError
from open_rl.rewards.verifier import Reply, Row, Verifier


class Exact(Verifier):
    """1 if the reply is an accepted answer, apart from white space at its ends."""

    def judge(self, reply: Reply, row: Row) -> Score:
        return Score(float(reply.answer.strip() in reference_answers(row)))


class Choice(Verifier):
    """1 if the reply picks the right letter and no other."""

    reference: Literal["auto", "letter", "index", "text"] = "auto"
    first_index: Literal[0, 1] = 0

    def problem(self, row: Row) -> str | None:
        try:
            self._right_letters(row, _options(row))
        except DataError as error:
            return str(error)
        return super().problem(row)

    def judge(self, reply: Reply, row: Row) -> Score:
        options = _options(row)
        right = self._right_letters(row, options)
        picked = _letters_of(reply.answer, options) if len(reply.answer.strip()) > 1 else set()
        # Where the options are unknown, a far letter is more likely a name or a variable.
        last = max(options or right | {"J"})
        picked = picked or {letter for letter in _picked_letters(reply.answer) if letter <= last}
        return Score(float(len(picked) == 1 and picked <= right))

    def _right_letters(self, row: Row, options: dict[str, str]) -> set[str]:
        return {self._right_letter(answer, options) for answer in _accepted_answers(row)}

    def _right_letter(self, answer: str, options: dict[str, str]) -> str:
        readings = {"text": _letters_of(answer, options), "letter": set(), "index": set()}
        if label := re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", answer, re.DOTALL):
            letter, text = label[1].upper(), label[2]
            # With options to check against, "E. coli" is not option E.
            if not options or letter in (_letters_of(text, options) if text else options):
                readings["letter"] = {letter}
        if re.fullmatch(r"\d{1,2}", answer):
            numbered = enumerate(options, self.first_index)
            readings["index"] = {letter for index, letter in numbered if index == int(answer)}
        kinds = [kind for kind in readings if self.reference in ("auto", kind)]
        letters = sorted({letter for kind in kinds for letter in readings[kind]})
        if len(letters) == 1:
            return letters[0]
        if letters:
            raise DataError(
                f"the answer {answer!r} is ambiguous: it could be option {' or '.join(letters)}; "
                "set the option `reference` to letter, index or text"
            )
        if not options:
            raise DataError(f"the answer {answer!r} needs a `choices` or `options` column")
        raise DataError(
            f"the answer {answer!r} is not the {' or '.join(kinds)} of one of the {len(options)} "
            f"options (`first_index` is {self.first_index})"
        )


class F1(Verifier):
    """SQuAD's token F1 with the accepted answer that the reply is closest to."""

    def problem(self, row: Row) -> str | None:
        if any(_tokens(answer) for answer in _accepted_answers(row)):
            return None
        return super().problem(row) or "the answer has no words to compare"

    def judge(self, reply: Reply, row: Row) -> Score:
        tokens = _tokens(reply.answer)
        return Score(max(_f1(tokens, _tokens(answer)) for answer in _accepted_answers(row)))


def _column(row: Row, *names: str) -> Any:
    values = (value for name in names for key, value in row.items() if key.strip().lower() == name)
    return next((value for value in values if value and value == value), None)  # A gap is NaN.


def _decode(value: Any) -> Any:
    """A table holds a list or a mapping as JSON or as a Python literal."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return decode(value.strip())
    return value


def _accepted_answers(row: Row) -> list[str]:
    answers = reference_answers(row)
    listed = _decode(answers[0] if len(answers) == 1 else answers or _column(row, "answers"))
    if isinstance(listed, dict):  # As in SQuAD.
        listed = listed.get("text")
    return reference_answers({"answer": listed}) if isinstance(listed, list | str) else answers


def _options(row: Row) -> dict[str, str]:
    """The text of each option by its letter, if the row has them."""
    value = _decode(_column(row, "choices", "options"))
    if value is None:
        return {}
    labels = string.ascii_uppercase
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):  # As in ARC.
            value = dict(zip(value.get("label") or labels, value["text"], strict=False))
        value = {str(key).upper(): text for key, text in value.items() if text is not None}
        if "".join(sorted(value)) != labels[: len(value)]:
            raise DataError("the options must be labelled A, B, C and so on")
        value = [value[label] for label in sorted(value)]
    if not (isinstance(value, list | tuple) and 2 <= len(value) <= len(labels)):
        raise DataError(f"the options must be a list of 2 to {len(labels)} entries")
    options = dict(zip(labels, map(str, value), strict=False))
    bare = {key: re.sub(rf"^\(?{key}[.):]", "", text) for key, text in options.items()}
    return bare if all(bare[key] != options[key] for key in options) else options


def _letters_of(text: str, options: dict[str, str]) -> set[str]:
    """The options that have this text. Case tells them apart if it can, as with Aa and AA."""
    text = text.strip().removesuffix(".")
    texts = {letter: option.strip().removesuffix(".") for letter, option in options.items()}
    same = {letter for letter in texts if texts[letter] == text}
    return same or {letter for letter in texts if texts[letter].casefold() == text.casefold()}


_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\[()\[\]]|</answer>|[*_`$\"{}]")
_IN_WORD = r"[0-9A-Za-z\u00c0-\u024f'\u2019]"
_LETTER = (
    rf"(?<!{_IN_WORD})(?<!\w[.-])(?<!°)"
    # Before a word, these two are the article and the pronoun.
    r"(?!A (?!(?:is|or|and|because|since|as|but|seems|would|was)\b)(?:\d|[A-Za-z]{2}))"
    r"(?!I (?!(?:is|or|and|because|since)\b)[a-z])"
    rf"([A-Z])(?!{_IN_WORD}|[-.]\w)"
)
_NOUN = r"(?:(?i:option|choice|letter) )?"
_LABEL = rf"{_NOUN}[(\[]?{_LETTER}[)\]]?"
_SMALL_LETTER = re.compile(
    r"(?:^|(?<=[:(])|(?<=: )|(?<=\bis )|(?<=\bor ))[a-z](?=\)|\.?$| or )", re.M
)
_STATEMENT = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best|final|my) (?:option|choice))"
    r"(?: (?:to|for) th\w+ question)?(?: is| (?:would|must|should) be| ?[:=-])"
    r"|\bI(?:'ll| will|'d| would)? (?:choose|pick|select|go with)):?"
    rf"\s{{0,3}}(?:(?:clearly|probably|therefore|likely|either) )?{_LABEL}"
)
_ENDORSEMENT = re.compile(
    r"(?<![(/])(?<!\bor )(?<![A-Z)] and )(?<![A-Z)], )"
    rf"{_LABEL} is (?:also )?(?:correct|right\b|the (?:\w+ )?answer)"
)
_ALTERNATIVE = re.compile(
    r"(?:[^\n.]{0,60}?|\. [^\n.]{0,60}?)[.\s(]{0,3}"
    r"\b(?i:or|maybe|perhaps|possibly|(?:could|might|may) (?:also )?be),? "
    rf"(?:(?:it|is|it's|maybe|perhaps|possibly|the|answer) ){{0,4}}{_LABEL}"
    rf"|[)\]]?(?:, and |, ?| and | ?[/&|;] ?| ){_LABEL}"
    r"(?! (?!and|or|are (?:both )?correct)\w|\. [a-z])"
)
_LINE_LABEL = re.compile(rf"^(?:- )?{_LABEL}(?:(?<=[)\]])|[.:,]| -| because| since|$)", re.M)
_LONE_LABEL = re.compile(rf"^(?:- )?{_LABEL}\.?$", re.M)
_MENTION = re.compile(
    rf"(\b(?i:not|neither|nor|except|out)\b |n't )?{_LABEL}"
    r"( (?:is|are) (?:wrong|incorrect|false|not)| isn't| can(?:not|'t))?"
)


def _picked_letters(answer: str) -> set[str]:
    """The letters that a reply puts forward. More than one is a hedge."""
    text = re.sub(r"\\boxed|<answer>", " Answer: ", unicodedata.normalize("NFKC", answer))
    lines = [" ".join(line.split()) for line in _MARKUP.sub("", text).splitlines()]
    lines = [line for line in lines if line]
    text = _SMALL_LETTER.sub(lambda letter: letter[0].upper(), "\n".join(lines))
    text = re.sub(r"(?m)^(\(?A[.)] .{1,200}?) (?=\(?B[.)] )", "\\1\n", text)  # Options in a row.
    labels = list(_LINE_LABEL.finditer(text))
    # A review of every option begins with a label too.
    reviewed = {label.start(1) for label in labels} if len({m[1] for m in labels}) > 1 else set()
    picks = [m for m in _STATEMENT.finditer(text) if m.start(1) not in reviewed]
    picks = picks or list(_ENDORSEMENT.finditer(text))
    picks = picks or list(_LONE_LABEL.finditer(text))
    picks = picks or [label for label in labels if reviewed or label.start() == 0]
    if not picks:
        return {m[2] for m in _MENTION.finditer(text) if not (m[1] or m[3])}
    alternatives = (_ALTERNATIVE.match(text, pick.end(1)) for pick in picks)
    return {pick[1] for pick in picks} | {m[1] or m[2] for m in alternatives if m}


_ARTICLES = {"a", "an", "the"}
# Thai, Lao, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]"
)
# A minus sign and a decimal point are part of their number.
_PUNCTUATION = re.compile(r"(?!(?<!\w)-\d|(?<=\d)\.\d)[\W_]")


def _tokens(text: str) -> Counter[str]:
    def drop(found: re.Match[str]) -> str:
        # Indic vowel signs are not \w, and must stay.
        is_punctuation = found[0] in string.punctuation or unicodedata.category(found[0])[0] == "P"
        return "" if is_punctuation else found[0]

    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    return Counter(_UNSPACED.sub(r" \g<0> ", _PUNCTUATION.sub(drop, text)).split())


def _f1(reply: Counter[str], reference: Counter[str]) -> float:
    if not reference.keys() <= _ARTICLES:  # Or nothing would be left of the answer "A".
        reply, reference = (
            Counter({word: n for word, n in tokens.items() if word not in _ARTICLES})
            for tokens in (reply, reference)
        )
    shared = (reply & reference).total()
    return 2 * shared / (reply.total() + reference.total()) if shared else 0.0
