"""The `format` and `overlong` rewards, which grade a reply's form and ignore its meaning."""

import re

from pydantic import PositiveInt, field_validator

from open_rl.chat.reasoning import CLOSE, OPEN
from open_rl.errors import RewardError
from open_rl.rewards.verifiers.base import Reply, Row, Verifier
from open_rl.types import Score


class Format(Verifier):
    """Gives 1 if the reply is one closed reasoning block followed by an answer."""

    judges_answer = False

    # If this regular expression is set, the whole answer must match it.
    pattern: str | None = None
    # If this is false, a reply with no reasoning block passes too.
    require_reasoning: bool = True

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    def judge(self, reply: Reply, row: Row) -> Score:
        text, answer = reply.text.lstrip(), reply.answer.strip()
        tags = (text.count(OPEN), text.count(CLOSE))
        one_block = text.startswith(OPEN) and tags == (1, 1)
        well_formed = one_block or (tags == (0, 0) and not self.require_reasoning)
        if not (well_formed and answer):
            return Score(0.0)
        return Score(float(not self.pattern or bool(re.fullmatch(self.pattern, answer, re.DOTALL))))


class Overlong(Verifier):
    """Gives DAPO's length penalty, which falls from 0 to -1 over the last `buffer` tokens."""

    judges_answer = False

    # By default, the buffer is a fifth of the limit, and the limit is the rollout's own.
    buffer: PositiveInt | None = None
    max_tokens: PositiveInt | None = None

    def judge(self, reply: Reply, row: Row) -> Score:
        limit = self.max_tokens or reply.max_tokens
        if reply.tokens is None:
            raise RewardError("overlong needs the length of the reply in tokens, which is unknown")
        if not limit:
            raise RewardError("overlong does not know the limit on tokens: set its `max_tokens`")
        buffer = min(self.buffer or limit / 5, limit)
        return Score(max(-1.0, min(0.0, (limit - buffer - reply.tokens) / buffer)))
