"""Verifiers that compare a reply with the reference as text."""

import re
import string
import unicodedata
from collections import Counter

from open_rl.data.cells import column, decoded
from open_rl.data.rows import reference_answers
from open_rl.rewards.verifiers.base import Reply, Row, Verifier
from open_rl.types import Score


class Exact(Verifier):
    """1 if the reply is an accepted answer, apart from white space, and was not cut off."""

    def judge(self, reply: Reply, row: Row) -> Score:
        return Score(float(not reply.cut_off and reply.answer.strip() in reference_answers(row)))


class F1(Verifier):
    """SQuAD's token F1 with the accepted answer that the reply is closest to."""

    def problem(self, row: Row) -> str | None:
        if any(_tokens(answer) for answer in accepted_answers(row)):
            return None
        return super().problem(row) or "the answer has no words to compare"

    def judge(self, reply: Reply, row: Row) -> Score:
        # The whole reply is the answer, so one that was cut off has not given it yet.
        tokens = _tokens("" if reply.cut_off else reply.answer)
        return Score(max(_f1(tokens, _tokens(answer)) for answer in accepted_answers(row)))


def accepted_answers(row: Row) -> list[str]:
    answers = reference_answers(row)
    listed = decoded(answers[0] if len(answers) == 1 else answers or column(row, "answers"))
    if isinstance(listed, dict):  # As in SQuAD.
        listed = listed.get("text")
    return reference_answers({"answer": listed}) if isinstance(listed, list | str) else answers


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
