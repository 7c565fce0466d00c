"""The `choice` reward: reads which option of a multiple-choice question a reply picks."""

import re
import unicodedata
from itertools import pairwise
from typing import Literal

from open_rl.data.cells import column
from open_rl.data.options import numeral_labels, options_of
from open_rl.episode import Score
from open_rl.errors import DataError
from open_rl.rewards.math.spelling import BRACES
from open_rl.rewards.text import accepted_answers
from open_rl.rewards.verifier import Reply, Row, Verifier


class Choice(Verifier):
    """1 if the reply picks the right letter and no other."""

    reference: Literal["auto", "letter", "index", "text"] = "auto"
    first_index: Literal[0, 1] = 0

    def problem(self, row: Row) -> str | None:
        try:
            return None if self._right_letters(row, options_of(row)) else super().problem(row)
        except DataError as error:
            return str(error)

    def judge(self, reply: Reply, row: Row) -> Score:
        options = options_of(row)
        right = self._right_letters(row, options)
        picked = _letters_of(reply.answer, options) if len(reply.answer.strip()) > 1 else set()
        text = _ENCLOSED.sub(lambda found: _as_letter(found, options), reply.answer)
        # Where the options are unknown, a far letter is more likely a name or a variable.
        last = max(options or right | {"J"})
        picked = picked or {letter for letter in _picked_letters(text) if letter <= last}
        if not picked and (numerals := numeral_labels(row)):
            picked = _picked_letters(_DIGIT.sub(lambda n: numerals.get(n[0], n[0]), text))
        return Score(float(len(picked) == 1 and picked <= right))

    def _right_letters(self, row: Row, options: dict[str, str]) -> set[str]:
        answers = accepted_answers(row) or accepted_answers({"answer": column(row, "answerkey")})
        numerals = numeral_labels(row)
        return {numerals.get(answer) or self._right_letter(answer, options) for answer in answers}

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


def _letters_of(text: str, options: dict[str, str]) -> set[str]:
    """The options that have this text. Case tells them apart if it can, as with Aa and AA."""
    text = text.strip().removesuffix(".")
    texts = {letter: option.strip().removesuffix(".") for letter, option in options.items()}
    same = {letter for letter in texts if texts[letter] == text}
    return same or {letter for letter in texts if texts[letter].casefold() == text.casefold()}


def _as_letter(enclosed: re.Match[str], options: dict[str, str]) -> str:
    """A box or an answer tag, with the text of an option replaced by its letter."""
    text = enclosed[1][1:-1] if enclosed[1] else enclosed[2]
    text = re.sub(r"\\text[a-z]*\{([^{}]*)\}", r"\1", text).strip("$* \n")
    bare = {letter: option.strip("$ ") for letter, option in options.items()}
    letters = set() if text.upper() in options else _letters_of(text, bare)
    return rf"\boxed{{{' or '.join(sorted(letters))}}}" if letters else enclosed[0]


_ENCLOSED = re.compile(rf"\\boxed ?({BRACES})|<answer>([^<]*+)</answer>")
_DIGIT = re.compile(r"(?<![\w.])\d(?!\w|[.,]\d\d|\.\d)")
_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\[()\[\]]|</answer>|[*_`$\"{}]")
_IN_WORD = r"[0-9A-Za-z\u00c0-\u024f'\u2019]"
_LETTER = (
    rf"(?<!{_IN_WORD})(?<!\w[.-])(?<!°)"
    # Before a word, these two are the article and the pronoun, unless they are called options.
    r"(?:(?<=[Oo]ption )|(?<=[Cc]hoice )|"
    r"(?!A (?!(?:is|or|and|because|since|as|but|seems|would|was)\b)(?:\d|[A-Za-z]{2}))"
    r"(?!I (?!(?:is|or|and|because|since)\b)[a-z]))"
    rf"([A-Z])(?!{_IN_WORD}|[-.]\w)"
)
_NOUN = r"(?:(?i:option|choice|letter) )?"
_LABEL = rf"{_NOUN}[(\[]?{_LETTER}[)\]]?"
_SMALL_LETTER = re.compile(
    r"(?:^|(?<=[:(])|(?<=: )|(?<=\bis )|(?<=\bor ))[a-z](?=\)|\.?$| or )", re.M
)
# Letters that are ruled out together, called wrong, or part of a name.
_NO_PICK = re.compile(
    rf"(?:(?<!if )\b(?:not|cannot|neither)|n't)(?: be)? {_LABEL}(?:, {_LABEL}){{0,8}} n?or {_LABEL}"
    rf"|\b(?i:(?:incorrect|wrong) (?:answer|option|choice)(?: is:?|:))\s{{1,2}}{_LABEL}"
    r"|\b(?P<name>(?i:vitamin|hepatitis|type|group)) [A-Z] or [A-Z]\b(?!\)|\. (?P=name))"
)
_STATEMENT = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best|final|my) (?:option|choice))"
    r"(?: (?:to|for) th\w+ question)?(?: is| (?:would|must|should) be| ?[:=-])"
    r"|\bI(?:'ll| will|'d| would)? (?:choose|pick|select|go with)):?"
    rf"\s{{0,4}}(?:(?:clearly|probably|therefore|likely|either) )?{_LABEL}"
)
_ENDORSEMENT = re.compile(
    r"(?<![(/])(?<!\bor )(?<![A-Z)] and )(?<![A-Z)], )"
    rf"{_LABEL} is (?:also )?(?:correct|right\b|the (?:\w+ )?answer)"
)
_ALTERNATIVE = re.compile(
    r"(?:[^\n.]{0,60}?|\. [^\n.]{0,60}?)[.\s(]{0,4}"
    r"\b(?i:or|maybe|perhaps|possibly|(?:could|might|may) (?:also )?be),? "
    rf"(?:(?:it|is|it's|maybe|perhaps|possibly|the|answer) ){{0,4}}{_LABEL}"
    rf"|[)\]]?(?:, and |, ?| and | ?[/&|;] ?| ){_LABEL}"
    r"(?! (?!and|or|are (?:both )?correct)\w|\. [a-z])"
)
_LINE_LABEL = re.compile(rf"^(?:- )?{_LABEL}(?:(?<=[)\]])|[.:,]| -| because| since|$)", re.M)
_LONE_LABEL = re.compile(rf"^(?:- )?{_LABEL}\.?$", re.M)
_MENTION = re.compile(
    rf"(\b(?i:not|neither|nor|except|out)\b |n't )?{_LABEL}"
    r"( (?:is|are) (?:wrong|incorrect|false|not)| (?:is|does)n't| does not| can(?:not|'t))?"
)


def _picked_letters(answer: str) -> set[str]:
    """The letters that a reply puts forward. More than one is a hedge."""
    text = re.sub(r"\\boxed|<answer>", " Answer: ", unicodedata.normalize("NFKC", answer))
    lines = [" ".join(line.split()) for line in _MARKUP.sub("", text).splitlines()]
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines).strip())
    text = _NO_PICK.sub("that", _SMALL_LETTER.sub(lambda letter: letter[0].upper(), text))
    text = re.sub(r"(?m)^(\(?A[.)] .{1,200}?) (?=\(?B[.)] )", "\\1\n", text)  # Options in a row.
    labels = list(_LINE_LABEL.finditer(text))
    # "Answer:" may head a list of options, which goes on in its paragraph or with the next letter.
    listed = {
        one.start(1)
        for one, other in pairwise(labels)
        if (step := ord(other[1]) - ord(one[1])) == 1
        or (step and "\n\n" not in text[one.end() : other.start()])
    }
    picks = [m for m in _STATEMENT.finditer(text) if m.start(1) not in listed]
    picks = picks or list(_ENDORSEMENT.finditer(text))
    picks = picks or list(_LONE_LABEL.finditer(text))
    several = len({label[1] for label in labels}) > 1
    picks = picks or [label for label in labels if several or label.start() == 0]
    if not picks:
        return {m[2] for m in _MENTION.finditer(text) if not (m[1] or m[3])}
    alternatives = (_ALTERNATIVE.match(text, pick.end(1)) for pick in picks)
    return {pick[1] for pick in picks} | {m[1] or m[2] for m in alternatives if m}
