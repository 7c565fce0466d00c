"""Renders conversations with a chat template, and refuses those that it would lose part of."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from open_rl.chat.codec import SIGIL, Codec, Escaper, require_unicode
from open_rl.chat.dialect import ANSWER, QUESTION, Dialect
from open_rl.episode import Conversation, Message
from open_rl.errors import DataError
from open_rl.reasoning import CLOSE, OPEN, split_reasoning, unclosed_reasoning

# Ends the text of each message while it is rendered, to show where the template has put it.
MARK = re.compile(rf"{SIGIL}mark(\d+)([a-z])Xv")
_TAG = re.compile(r"(<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.)", re.DOTALL)


def mark(index: int, kind: str = "c") -> str:
    """The kind is c for content and r for reasoning."""
    return f"{SIGIL}mark{index}{kind}Xv"


class Chat:
    """A tokenizer with its template. `options` are the template's, such as `enable_thinking`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.codec, self._options = tokenizer, Codec(tokenizer), dict(options or {})
        self._dialects: dict[str, Dialect] = {}
        added = tokenizer.added_tokens_decoder
        source, frame = str(tokenizer.chat_template), ""
        with suppress(DataError):
            frame = self.prompt_text(Conversation([QUESTION, ANSWER, QUESTION]), escape=False)
        frame = frame.replace(OPEN, "").replace(CLOSE, "")
        named = {t.content for t in added.values() if t.content.strip() and t.content in source}
        control = named | {token.content for token in added.values() if token.special}
        # What an assistant writes within its turn, and a system prompt may teach it to.
        markup = {token for token in named | {OPEN, CLOSE} if token not in frame}
        markup.discard(tokenizer.eos_token)
        self._escape_foreign, self._escape_own = Escaper(control), Escaper(control - markup)
        self._unspoken = {i for i, t in added.items() if t.special and t.content not in markup}

    def dialect(self, conversation: Conversation) -> Dialect:
        options = self._options | conversation.options
        if (key := repr(options)) not in self._dialects:
            self._dialects[key] = Dialect.probe(partial(self._apply, options=options))
        return self._dialects[key]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of sampled tokens, with their markup but no other control token."""
        spoken = [token for token in np.asarray(ids).tolist() if token not in self._unspoken]
        return self.tokenizer.decode(spoken)

    def prompt_text(self, conversation: Conversation, *, escape: bool = True) -> str:
        """What the model continues: a new assistant turn, or a final one that is begun."""
        *history, last = conversation.messages
        if last["role"] != "assistant":
            return MARK.sub("", self.marked_prompt(conversation, escape=escape))
        header = self.prompt_text(conversation.with_messages(history))
        begun = self._escape_own(last["content"])
        if OPEN in begun:  # The template may have opened the block too.
            header = header.removesuffix(unclosed_reasoning(header))
        return header + begun

    def marked_prompt(self, conversation: Conversation, *, escape: bool = True) -> str:
        """The context of the next assistant turn, with a mark after the text of each message."""
        text = self._render(conversation, prompt=True, escape=escape)
        for index, message in enumerate(conversation.messages):
            needed = message["role"] != "assistant" and _has_mark(message)
            if needed and mark(index) not in text:
                raise DataError(
                    f"the chat template leaves out message {index + 1} (role {message['role']})"
                )
        return text

    def last_turn(self, conversation: Conversation) -> tuple[str, str]:
        """The context of the final, assistant message at inference, and then that message."""
        *history, last = conversation.messages
        index = len(history)
        prompt = self.marked_prompt(conversation.with_messages(history))
        context, turn = _split(prompt, self._render(conversation, prompt=False), index)
        reasoning, content = split_reasoning(last)
        if reasoning.strip():
            if mark(index, "r") not in turn:
                # R1's template cuts the reasoning even from the turn in which the model writes it.
                text = self._render(conversation, prompt=False, hide_reasoning=True)
                context, turn = _split(prompt, text, index)
            before, found, _ = (context + turn).partition(mark(index, "r"))
            if not found or CLOSE in before.rpartition(mark(index - 1))[2]:
                raise DataError(
                    f"the chat template has no place for the reasoning of message {index + 1}; "
                    "an option such as enable_thinking may give it one"
                )
        names = [call["function"]["name"] for call in last.get("tool_calls") or ()]
        if content.strip() and mark(index) not in turn:
            raise DataError(f"the chat template leaves out the content of message {index + 1}")
        if any(turn.count(self._escape_own(name)) < names.count(name) for name in names):
            raise DataError(f"the chat template leaves out a tool call of message {index + 1}")
        return MARK.sub("", context), MARK.sub("", turn)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token with which the template ends an assistant's turn."""
        with suppress(DataError):
            _, turn = self.last_turn(Conversation([QUESTION, ANSWER]))
            (ids,) = self.codec.encode([turn.rpartition(ANSWER["content"])[2]])
            return next((token for token in ids.tolist() if token in self._unspoken), None)
        return None

    def _render(
        self,
        conversation: Conversation,
        *,
        prompt: bool,
        escape: bool = True,
        hide_reasoning: bool = False,
    ) -> str:
        dialect, tools, messages = self.dialect(conversation), conversation.tools or None, []
        if tools and not (dialect.shows_tools or dialect.writes_calls):
            raise DataError("the chat template has no place for tools; see chat.template")
        for index, message in enumerate(conversation.messages):
            if escape:
                foreign = message["role"] in ("user", "tool", "environment")
                message = (self._escape_foreign if foreign else self._escape_own)(message)
            hide = hide_reasoning and index == len(conversation.messages) - 1
            messages.append(_marked(message, index, dialect.reasoning_field, hide))
        options = self._options | conversation.options
        return self._apply(
            dialect.translate(messages), tools and self._escape_own(tools), prompt, options
        )

    def _apply(
        self, messages: list[Message], tools: Any, prompt: bool, options: dict[str, Any]
    ) -> str:
        if self.tokenizer.chat_template is None:
            raise DataError(
                "the model has no chat template: set chat.template, or give it a plain-text "
                "`prompt` column"
            )
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=prompt, **options
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise DataError(f"the chat template refuses it: {MARK.sub('', str(error))}") from None
        return require_unicode(text)


def _has_mark(message: Message) -> bool:
    """Templates test whether a system prompt is empty, so a mark must not fill one."""
    return message["role"] not in ("system", "developer") or bool(message["content"].strip())


def _end_with(text: str, ending: str) -> str:
    """White space stays last, where a template may trim it."""
    body = text.rstrip()
    return body + ending + text[len(body) :] if body else text


def _marked(message: Message, index: int, field: str | None, hide_reasoning: bool) -> Message:
    """The message with its marks, and with its reasoning where the template looks for it."""
    if message["role"] != "assistant":
        content = message["content"]
        if _has_mark(message):
            content = _end_with(content, mark(index)) if content.strip() else content + mark(index)
        return message | {"content": content}
    reasoning, content = split_reasoning(message)
    reasoning = _end_with(reasoning, mark(index, "r"))
    content = _end_with(content, mark(index))
    inline = "reasoning_content" not in message
    message = {key: value for key, value in message.items() if key != "reasoning_content"}
    if inline and CLOSE not in message["content"]:
        return message | {"content": content}
    if field:
        return message | {field: reasoning.strip("\n"), "content": content.lstrip("\n")}
    if not inline:
        if not reasoning.strip():
            return message | {"content": content}
        reasoning, content = f"\n{reasoning.strip()}\n", f"\n\n{content.lstrip()}"
    close = CLOSE.replace("/", "/" + mark(index, "r")) if hide_reasoning else CLOSE
    return message | {"content": OPEN + reasoning + close + content}


def _split(prompt: str, whole: str, index: int) -> tuple[str, str]:
    """Cuts message `index` from `whole`, and gives it the context that `prompt` has.

    The two may differ in their history, so they are compared only from the last message on.
    """
    shared = [found[0] for found in MARK.finditer(prompt) if found[0] in whole]
    if mark(index - 1) not in shared:
        raise DataError(f"the chat template does not show where message {index + 1} begins")
    history, _, header = prompt.rpartition(shared[-1])
    rest = whole.rpartition(shared[-1])[2]
    if not rest.startswith(header):
        # By whole tags: <think> and <tool_call> share a character, and nothing else.
        length = 0
        for ours, theirs in zip(_TAG.finditer(header), _TAG.finditer(rest), strict=False):
            if ours[0] != theirs[0]:
                break
            length = ours.end()
        header = header[:length]
    turn = rest[len(header) :]
    if not turn or any(int(found[1]) != index for found in MARK.finditer(turn)):
        raise DataError(f"the chat template does not keep message {index + 1} apart")
    return history + shared[-1] + header, turn
