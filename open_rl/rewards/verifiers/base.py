"""The interface that every verifier implements."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.chat.reasoning import after_reasoning
from open_rl.config.section import Section
from open_rl.data.rows import ANSWER_COLUMNS, reference_answers
from open_rl.types import Prompt, Score

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Reply:
    """An episode's last turn. `text` begins with <think> if the prompt opened that block."""

    text: str
    prompt: Prompt = ""
    # These are the episode's length after its prompt and the limit on it, or None where unknown.
    tokens: int | None = None
    max_tokens: int | None = None
    # The turn ended at a limit on tokens, so the model had more to say.
    cut_off: bool = False

    @property
    def answer(self) -> str:
        """The text after the reasoning block. It is empty if that block was never closed."""
        return after_reasoning(self.text)


class Verifier(Section):
    """Judges one reply per call, in a worker process. Its fields are the reward's `options`."""

    # A call is killed after this many seconds, unless the config sets a `timeout`.
    default_timeout: ClassVar[float] = 5.0
    # This is true if 0 means a wrong answer, and false if the verifier grades only the form.
    judges_answer: ClassVar[bool] = True

    def prepare(self) -> None:
        """Do slow setup once per worker, outside any timeout. A RewardError refuses the run."""

    def problem(self, row: Row) -> str | None:
        """Return the reason why no reply to this row could be judged, or None.

        This is called on every row of the dataset, so it must be cheap.
        """
        if not self.judges_answer or reference_answers(row):
            return None
        cause = f"none of {', '.join(ANSWER_COLUMNS)} has text or a number"
        return f"no answer to check against: {cause}"

    def judge(self, reply: Reply, row: Row) -> Score | Awaitable[Score]:
        """Score one reply. This may be async. If it raises, the reply gets no reward."""
        raise NotImplementedError
