"""A conversation in progress, whose assistant turns are sampled ids and never text."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from open_rl.chat.codec import SIGIL, Codec
from open_rl.chat.template import MARK, Chat
from open_rl.episode import Conversation, Message
from open_rl.reasoning import CLOSE, OPEN, unclosed_reasoning

# The template sees a stand-in for each sampled turn, and so shows what it would keep of it.
_STAND_IN = "SampledIds"
_WITH_REASONING = f"{OPEN}\n{_STAND_IN}\n{CLOSE}\n\n{_STAND_IN}"
_MARKED = f"{_STAND_IN}{SIGIL}mark"
_SLOT = re.compile(
    rf"(?P<reasoning>(?:{OPEN}\s*)?{_MARKED}\d+rXv.*?)?{_MARKED}(?P<index>\d+)cXv", re.DOTALL
)


@dataclass(frozen=True)
class _Turn:
    # What its prompt had already written of it: an opened reasoning block, or a beginning.
    lead: str
    ids: np.ndarray


class Transcript:
    def __init__(self, chat: Chat, conversation: Conversation) -> None:
        self._chat = chat
        self._conversation = conversation.with_messages(list(conversation.messages))
        self._turns: dict[int, _Turn] = {}
        self._lead = ""

    @property
    def opens_reasoning(self) -> bool:
        """Whether the turn that follows the latest `context()` begins inside a reasoning block."""
        return self._lead.rfind(OPEN) > self._lead.rfind(CLOSE)

    def context(self) -> np.ndarray:
        """The ids from which the next turn is sampled: the template's text around sampled ids."""
        messages = self._conversation.messages
        if not self._turns:
            text = self._chat.prompt_text(self._conversation)
            self._lead = unclosed_reasoning(text)
            if messages[-1]["role"] == "assistant":
                header = self._chat.prompt_text(self._conversation.with_messages(messages[:-1]))
                self._lead = text[len(header) - len(unclosed_reasoning(header)) :]
            return _encode(self._chat.codec, text, first=True)
        text, pieces, done = self._chat.marked_prompt(self._conversation), [], 0
        for slot in _SLOT.finditer(text):
            if turn := self._turns.get(int(slot["index"])):
                turn = turn if slot["reasoning"] else self._without_reasoning(turn)
                pieces += [self._piece(text[done : slot.start()] + turn.lead, done), turn.ids]
                done = slot.end()
        self._lead = unclosed_reasoning(text)
        return np.concatenate([*pieces, self._piece(text[done:], done)])

    def add_turn(self, ids: np.ndarray) -> None:
        """`ids` are without their stop token, since the template writes the end of a turn."""
        messages = self._conversation.messages
        if not self._turns and messages[-1]["role"] == "assistant":
            messages.pop()
        reasoned = CLOSE in self._lead + self._chat.decode(ids)
        self._turns[len(messages)] = _Turn(self._lead, ids)
        messages.append(
            {"role": "assistant", "content": _WITH_REASONING if reasoned else _STAND_IN}
        )

    def add_messages(self, messages: list[Message]) -> None:
        self._conversation.messages.extend(messages)

    def _piece(self, text: str, position: int) -> np.ndarray:
        return _encode(self._chat.codec, MARK.sub("", text), first=not position)

    def _without_reasoning(self, turn: _Turn) -> _Turn:
        _, closed, answer = self._chat.decode(turn.ids).rpartition(CLOSE)
        if not closed:
            return _Turn(turn.lead.rpartition(CLOSE)[2].lstrip(), turn.ids)
        kept = bisect_left(
            range(len(turn.ids)),
            len(answer.lstrip()),
            key=lambda count: len(self._chat.decode(turn.ids[len(turn.ids) - count :])),
        )
        return _Turn("", turn.ids[len(turn.ids) - kept :])


@lru_cache(maxsize=4096)
def _encode(codec: Codec, text: str, *, first: bool) -> np.ndarray:
    """A group's prompt, and each tool result, recur in many contexts."""
    return codec.encode_pieces([text], first=first)[0]
