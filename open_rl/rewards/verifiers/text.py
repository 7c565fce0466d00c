"""The `exact` and `f1` rewards, which compare a reply with the reference as text."""

import re
import string
import unicodedata
from collections import Counter

from open_rl.data.cells import column, decoded
from open_rl.data.rows import reference_answers
from open_rl.rewards.verifiers.base import Reply, Row, Verifier
from open_rl.types import Score


class Exact(Verifier):
    """Gives 1 if the stripped answer equals a reference, and the reply was not cut off."""

    def judge(self, reply: Reply, row: Row) -> Score:
        return Score(float(not reply.cut_off and reply.answer.strip() in reference_answers(row)))


class F1(Verifier):
    """Gives SQuAD's F1 between the words of the answer and those of the closest reference."""

    def problem(self, row: Row) -> str | None:
        if any(_tokens(answer) for answer in accepted_answers(row)):
            return None
        return super().problem(row) or "the answer has no words to compare"

    def judge(self, reply: Reply, row: Row) -> Score:
        # The whole reply is the answer, so a reply that was cut off has no complete answer.
        tokens = _tokens("" if reply.cut_off else reply.answer)
        return Score(max(_f1(tokens, _tokens(answer)) for answer in accepted_answers(row)))


def accepted_answers(row: Row) -> list[str]:
    """Return a row's references, also reading a list written as text and SQuAD's `answers`."""
    answers = reference_answers(row)
    listed = decoded(answers[0] if len(answers) == 1 else answers or column(row, "answers"))
    # SQuAD stores its answers as {"text": [...], "answer_start": [...]}.
    if isinstance(listed, dict):
        listed = listed.get("text")
    return reference_answers({"answer": listed}) if isinstance(listed, list | str) else answers


_ARTICLES = {"a", "an", "the"}
# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, so each character counts as a word.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]"
)
# This matches any non-alphanumeric character but a number's sign or decimal point, as in -1.5.
_PUNCTUATION = re.compile(r"(?!(?<!\w)-\d|(?<=\d)\.\d)[\W_]")


def _tokens(text: str) -> Counter[str]:
    """Count the words of a text, ignoring case and punctuation."""

    def drop(found: re.Match[str]) -> str:
        # The pattern also matches spaces and Indic vowel signs, which must stay.
        is_punctuation = found[0] in string.punctuation or unicodedata.category(found[0])[0] == "P"
        return "" if is_punctuation else found[0]

    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    return Counter(_UNSPACED.sub(r" \g<0> ", _PUNCTUATION.sub(drop, text)).split())


def _f1(reply: Counter[str], reference: Counter[str]) -> float:
    # Articles are dropped, unless that would leave nothing of a reference such as "A".
    if not reference.keys() <= _ARTICLES:
        reply, reference = (
            Counter({word: n for word, n in tokens.items() if word not in _ARTICLES})
            for tokens in (reply, reference)
        )
    shared = (reply & reference).total()
    return 2 * shared / (reply.total() + reference.total()) if shared else 0.0
