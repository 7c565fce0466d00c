"""A conversation in progress, whose assistant turns are sampled ids and never text."""

import re
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from open_rl.chat.codec import SENTINEL_PREFIX, Codec
from open_rl.chat.reasoning import CLOSE, OPEN, is_open, split_reasoning
from open_rl.chat.sentinels import SENTINEL
from open_rl.chat.template import Chat
from open_rl.types import Conversation, Message

# The template sees a stand-in for each sampled turn, and so shows what it would keep of it.
_PLACEHOLDER = "SampledIds"
_WITH_REASONING = f"{OPEN}\n{_PLACEHOLDER}\n{CLOSE}\n\n{_PLACEHOLDER}"
_HEAD = f"{_PLACEHOLDER}{SENTINEL_PREFIX}mark"
_SLOT = re.compile(
    rf"(?P<reasoning>(?:{OPEN}\s*)?{_HEAD}\d+rXv.*?)?{_HEAD}(?P<index>\d+)cXv", re.DOTALL
)


class _Reply(NamedTuple):
    # What its prompt had already written of it.
    prefill: str
    ids: np.ndarray


class Transcript:
    def __init__(self, chat: Chat, conversation: Conversation) -> None:
        self._chat = chat
        self._conversation = conversation.with_messages(list(conversation.messages))
        # By place in the conversation: each turn whole, and without its reasoning.
        self._turns: dict[int, tuple[_Reply, _Reply]] = {}
        self._prefill = ""

    @property
    def opens_reasoning(self) -> bool:
        """Whether the turn that follows the latest `context()` begins inside a reasoning block."""
        return is_open(self._prefill)

    def context(self) -> np.ndarray:
        """The ids from which the next turn is sampled: the template's text around sampled ids."""
        text, self._prefill = self._chat.prompt(self._conversation, tracked=self._turns)
        segments, done = [], 0
        for slot in _SLOT.finditer(text):
            turn = self._turns[int(slot["index"])][not slot["reasoning"]]
            segments += [self._segment(text[done : slot.start()] + turn.prefill, done), turn.ids]
            done = slot.end()
        return np.concatenate([*segments, self._segment(text[done:], done)])

    def add_turn(self, ids: np.ndarray) -> None:
        """`ids` are without their stop token, since the template writes the end of a turn."""
        messages, full = self._conversation.messages, _Reply(self._prefill, ids)
        if messages[-1]["role"] == "assistant" and len(messages) - 1 not in self._turns:
            messages.pop()  # It only began this turn, and lives on in the lead.
        reasoning, answer = split_reasoning(self._prefill + self._chat.decode(ids))
        reasoned = reasoning.endswith(CLOSE)
        if CLOSE in self._prefill or not reasoned:
            short = _Reply(self._prefill[len(reasoning) :].lstrip(), ids) if reasoned else full
        else:
            short = _Reply("", self._suffix(ids, len(answer.lstrip())))
        self._turns[len(messages)] = full, short
        messages.append(
            {"role": "assistant", "content": _WITH_REASONING if reasoned else _PLACEHOLDER}
        )

    def add_messages(self, messages: list[Message]) -> None:
        self._conversation.messages.extend(messages)

    def _segment(self, text: str, position: int) -> np.ndarray:
        return _encode(self._chat.codec, SENTINEL.sub("", text), first=not position)

    def _suffix(self, ids: np.ndarray, characters: int) -> np.ndarray:
        """The fewest last ids that spell so many characters."""
        count = bisect_left(
            range(len(ids)), characters, key=lambda n: len(self._chat.decode(ids[len(ids) - n :]))
        )
        return ids[len(ids) - count :]


@lru_cache(maxsize=4096)
def _encode(codec: Codec, text: str, *, first: bool) -> np.ndarray:
    """A group's prompt, and each tool result, recur in many contexts."""
    return codec.encode_segments([text], first=first)[0]
