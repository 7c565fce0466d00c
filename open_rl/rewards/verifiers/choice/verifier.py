"""Compares the option that a reply picks with the right option of its row."""

import re
from typing import Literal

from open_rl.data.cells import column
from open_rl.data.options import numeral_labels, options_of
from open_rl.errors import DataError
from open_rl.rewards.verifiers.base import Reply, Row, Verifier
from open_rl.rewards.verifiers.choice.options import letters_of
from open_rl.rewards.verifiers.choice.picks import closed_part, picked_options
from open_rl.rewards.verifiers.text import accepted_answers
from open_rl.types import Score

# This matches a digit that stands alone: the 2 of "pick 2", but not of "2.5" or "2nd".
_DIGIT = re.compile(r"(?<![\w.])\d(?!\w|[.,]\d\d|\.\d)")


class Choice(Verifier):
    """Gives 1 if the reply picks the right option, by its letter or its text, and no other."""

    # This says how the row's reference names an option. With "auto", the ways must not disagree.
    reference: Literal["auto", "letter", "index", "text"] = "auto"
    # This is the index of option A.
    first_index: Literal[0, 1] = 0

    def problem(self, row: Row) -> str | None:
        try:
            return None if self._right_letters(row, options_of(row)) else super().problem(row)
        except DataError as error:
            return str(error)

    def judge(self, reply: Reply, row: Row) -> Score:
        options = options_of(row)
        right = self._right_letters(row, options)
        # If the row lists no options, a letter after J is more likely a name or a variable.
        last = max(options or right | {"J"})
        answer = closed_part(reply.answer) if reply.cut_off else reply.answer
        picked = picked_options(answer, reply.cut_off, options, last)
        # Some rows label their options 1, 2, 3. A reply with no letter may then use those labels.
        if not picked and (numerals := numeral_labels(row)):
            lettered = _DIGIT.sub(lambda n: numerals.get(n[0], n[0]), answer)
            picked = picked_options(lettered, reply.cut_off, options, last)
        return Score(float(len(picked) == 1 and picked <= right))

    def _right_letters(self, row: Row, options: dict[str, str]) -> set[str]:
        answers = accepted_answers(row) or accepted_answers({"answer": column(row, "answerkey")})
        numerals = numeral_labels(row)
        return {numerals.get(answer) or self._right_letter(answer, options) for answer in answers}

    def _right_letter(self, answer: str, options: dict[str, str]) -> str:
        """Return the letter of the option that a reference names, or raise DataError."""
        readings = {"text": letters_of(answer, options), "letter": set(), "index": set()}
        # This matches a letter and any text after it, as in "B", "(b)" or "B. Paris".
        if label := re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", answer, re.DOTALL):
            letter, text = label[1].upper(), label[2]
            # The text after the letter must be that option's, so "E. coli" is not option E.
            if not options or letter in (letters_of(text, options) if text else options):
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
