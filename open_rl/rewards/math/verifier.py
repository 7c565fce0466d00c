"""Finds the final answer of a reply, and compares it with the reference as mathematics.

Which answer counts never depends on the reference's value, so a reply gets one guess.
"""

import logging
import re

from open_rl.data.rows import reference_answers
from open_rl.episode import Prompt, Score
from open_rl.errors import RewardError
from open_rl.rewards.math.expressions import same_expression, same_value
from open_rl.rewards.math.final_answer import alternatives, final_answers
from open_rl.rewards.math.numbers import read_number
from open_rl.rewards.math.results import is_result
from open_rl.rewards.math.spelling import normalise, read_reference
from open_rl.rewards.math.words import as_words, final_words, is_word
from open_rl.rewards.verifier import Reply, Row, Verifier

# Beyond this, a reply is wrong without a look, so junk cannot buy an abstention by timing out.
_MOST_ANSWERS = 20


class Math(Verifier):
    """1 if the reply gives one final answer, and that equals the reference."""

    def prepare(self) -> None:
        # It warns that its time limits are off. They would score a slow check as wrong.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        same_expression("x + x", "2x")

    def judge(self, reply: Reply, row: Row) -> Score:
        text = normalise(reply.answer)
        unreadable = None
        for reference in map(read_reference, reference_answers(row)):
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
    number = None if re.search(r"\d[a-z]$", reference) else read_number(reference)
    if not number and is_word(reference):
        return final_words(text) == {as_words(reference)}
    answers = final_answers(text, numeric=number is not None)
    if number:
        answers = [value for answer in answers for value in alternatives(answer)]
    if not 0 < len(answers) <= _MOST_ANSWERS:
        return False
    if number is None:
        if all(same_expression(answer, reference) for answer in answers):
            return True
        return len(answers) > 1 and same_expression(", ".join(answers), reference)
    result = next((text for text in answers if is_result(text, reference, number, prompt)), None)
    # "12 + 30, or 42" and "25%, or 1/4" say one thing twice.
    return result is not None and all(
        other == result or same_value(other, reference) or same_value(other, result)
        for other in answers
    )
