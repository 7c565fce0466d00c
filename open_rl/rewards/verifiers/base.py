"""What every built-in verifier has in common."""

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
    """The last turn of an episode. Where the prompt opened a reasoning block, `text` does too."""

    text: str
    prompt: Prompt = ""
    # The length of the whole episode after its prompt, and the limit on that, where known.
    tokens: int | None = None
    max_tokens: int | None = None
    # Whether `text` ends at a limit on tokens, so that the model had more to say.
    cut_off: bool = False

    @property
    def answer(self) -> str:
        return after_reasoning(self.text)


class Verifier(Section):
    """Its fields are the reward's `options`. It judges one reply per call, in a worker process."""

    # Seconds until a call is killed, unless the config sets a `timeout`.
    default_timeout: ClassVar[float] = 5.0
    # Whether a reward of 0 means a wrong answer.
    judges_answer: ClassVar[bool] = True

    def prepare(self) -> None:
        """Runs once in each worker, outside any time limit. A RewardError refuses the run."""

    def problem(self, row: Row) -> str | None:
        """Why no reply to this row could be judged. It sees every row, so it must be cheap."""
        if not self.judges_answer or reference_answers(row):
            return None
        cause = f"none of {', '.join(ANSWER_COLUMNS)} has text or a number"
        return f"no answer to check against: {cause}"

    def judge(self, reply: Reply, row: Row) -> Score | Awaitable[Score]:
        """May be async. An exception counts as a failure of the verifier, and abstains."""
        raise NotImplementedError
