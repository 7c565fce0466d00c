"""Builds the context of each turn of an episode, without ever re-encoding sampled tokens.

Decoding and encoding a reply again can change its token ids. The template therefore renders a
placeholder for each sampled turn, and the sampled ids are spliced in where the placeholder appears.
"""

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

# The placeholder of a turn with reasoning has two parts. The rendered text then shows whether the
# template keeps that turn's reasoning.
_PLACEHOLDER = "SampledIds"
_WITH_REASONING = f"{OPEN}\n{_PLACEHOLDER}\n{CLOSE}\n\n{_PLACEHOLDER}"
_HEAD = f"{_PLACEHOLDER}{SENTINEL_PREFIX}mark"
# A slot is a rendered placeholder with its sentinels, which give the index of the message.
_SLOT = re.compile(
    rf"(?P<reasoning>(?:{OPEN}\s*)?{_HEAD}\d+rXv.*?)?{_HEAD}(?P<index>\d+)cXv", re.DOTALL
)


class _Reply(NamedTuple):
    """A sampled turn: the prefill that its prompt had already written, and the sampled ids."""

    prefill: str
    ids: np.ndarray


class Transcript:
    """A conversation in progress, whose sampled turns are kept as token ids."""

    def __init__(self, chat: Chat, conversation: Conversation) -> None:
        self._chat = chat
        self._conversation = conversation.with_messages(list(conversation.messages))
        # Each sampled turn is stored by message index, with and then without its reasoning.
        self._turns: dict[int, tuple[_Reply, _Reply]] = {}
        self._prefill = ""

    @property
    def opens_reasoning(self) -> bool:
        """Whether the turn that follows the latest `context()` begins inside a reasoning block."""
        return is_open(self._prefill)

    def context(self) -> np.ndarray:
        """Return the ids, of shape [tokens], from which the next turn is to be sampled."""
        text, self._prefill = self._chat.prompt(self._conversation, tracked=self._turns)
        segments, done = [], 0
        for slot in _SLOT.finditer(text):
            turn = self._turns[int(slot["index"])][not slot["reasoning"]]
            segments += [self._segment(text[done : slot.start()] + turn.prefill, done), turn.ids]
            done = slot.end()
        return np.concatenate([*segments, self._segment(text[done:], done)])

    def add_turn(self, ids: np.ndarray) -> None:
        """Append the turn that was sampled from the latest `context()`.

        `ids` must not include the stop token, since the template writes the end of a turn.
        """
        messages, full = self._conversation.messages, _Reply(self._prefill, ids)
        if messages[-1]["role"] == "assistant" and len(messages) - 1 not in self._turns:
            messages.pop()  # That message was this turn's prefill, which is stored with the turn.
        reasoning, answer = split_reasoning(self._prefill + self._chat.decode(ids))
        reasoned = reasoning.endswith(CLOSE)
        if CLOSE in self._prefill or not reasoned:
            short = _Reply(self._prefill[len(reasoning) :].lstrip(), ids) if reasoned else full
        else:
            short = _Reply("", self._suffix(ids, len(answer.lstrip())))
        self._turns[len(messages)] = full, short
        placeholder = _WITH_REASONING if reasoned else _PLACEHOLDER
        messages.append({"role": "assistant", "content": placeholder})

    def add_messages(self, messages: list[Message]) -> None:
        self._conversation.messages.extend(messages)

    def _segment(self, text: str, position: int) -> np.ndarray:
        """Encode the template's text that starts at `position`, without its sentinels."""
        return _encode(self._chat.codec, SENTINEL.sub("", text), first=not position)

    def _suffix(self, ids: np.ndarray, characters: int) -> np.ndarray:
        """Return the shortest suffix of `ids` that decodes to at least `characters` characters."""
        count = bisect_left(
            range(len(ids)), characters, key=lambda n: len(self._chat.decode(ids[len(ids) - n :]))
        )
        return ids[len(ids) - count :]


@lru_cache(maxsize=4096)
def _encode(codec: Codec, text: str, *, first: bool) -> np.ndarray:
    """Encode one segment. A group's prompt and each tool result recur, hence the cache."""
    return codec.encode_segments([text], first=first)[0]
