"""Renders conversations with a chat template, and refuses those that it would lose part of."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from open_rl.chat.codec import Codec, Escaper, require_unicode
from open_rl.chat.reasoning import CLOSE, OPEN, is_open, unclosed_reasoning
from open_rl.chat.sentinels import MARK, cut_turn, mark, placed
from open_rl.chat.template_format import ANSWER, QUESTION, TemplateFormat
from open_rl.errors import DataError
from open_rl.types import Conversation, Message

_MOST_SHAPES = 4096


class Chat:
    """A tokenizer with its template. `options` are the template's, such as `enable_thinking`."""

    def __init__(
        self,
        tokenizer: Any,
        options: Mapping[str, Any] | None = None,
        vocab_size: int | None = None,
    ) -> None:
        self.tokenizer, self._options = tokenizer, dict(options or {})
        self.codec = Codec(tokenizer, vocab_size)
        self._dialects: dict[str, TemplateFormat] = {}
        self._whole_shapes: set[tuple[Any, ...]] = set()
        self._escape_foreign = self._escape_own = Escaper(())
        source, frame = str(tokenizer.chat_template), ""
        with suppress(DataError):
            frame = self._render(Conversation([QUESTION, ANSWER, QUESTION]))
        frame = frame.replace(OPEN, "").replace(CLOSE, "")
        added = tokenizer.added_tokens_decoder
        named = {t.content for t in added.values() if t.content.strip() and t.content in source}
        control = named | {token.content for token in added.values() if token.special}
        # What an assistant writes within its turn, and a system prompt may teach it to.
        markup = {token for token in named | {OPEN, CLOSE} if token not in frame}
        markup.discard(tokenizer.eos_token)
        self._escape_foreign, self._escape_own = Escaper(control), Escaper(control - markup)
        self._unspoken = {i for i, t in added.items() if t.special and t.content not in markup}

    def dialect(self, conversation: Conversation) -> TemplateFormat:
        options = self._options | conversation.options
        # A switch may change it. A longer value is text to show, and may differ in every row.
        key = repr({name: value for name, value in options.items() if len(str(value)) < 9})
        if key not in self._dialects:
            self._dialects[key] = TemplateFormat.probe(partial(self._apply, options=options))
        return self._dialects[key]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of sampled tokens, with their markup but no other control token."""
        spoken = [token for token in np.asarray(ids).tolist() if token not in self._unspoken]
        return self.tokenizer.decode(spoken)

    def prompt(self, conversation: Conversation, marked: Container[int] = ()) -> tuple[str, str]:
        """The text that the model continues, and the end of it that is already part of its turn:
        an opened reasoning block, or a final assistant message.
        """
        *history, last = conversation.messages
        if last["role"] != "assistant":
            self._require_whole(conversation)
            text = self._render(conversation, marked)
            return text, unclosed_reasoning(text)
        header, opening = self.prompt(conversation.with_messages(history))
        begun = self._escape_own(last["content"])
        if is_open(begun):  # A template would close the block, or open a second.
            return header.removesuffix(opening) + begun, begun
        text = self._render(conversation, prompt=False, continue_final_message=True)
        return text, begun if text.endswith(begun) else begun.strip()

    def last_turn(self, conversation: Conversation) -> tuple[str, str]:
        """The context of the final, assistant message at inference, and then that message."""
        *history, last = conversation.messages
        before, index = conversation.with_messages(history), len(history)
        self._require_whole(before)
        everything, pause = range(index + 1), mark(index, "r")
        prompt = self._render(before, everything)
        given = repr(placed(last, self.dialect(conversation), index))
        # R1's template cuts the reasoning even from the turn in which the model writes it.
        for hide in (False, True):
            whole = self._render(conversation, everything, prompt=False, hide=hide)
            header, unused, turn = cut_turn(prompt, whole, index)
            if pause in turn or pause not in given:
                break
        if pause in given and (pause not in turn or CLOSE in header + turn.partition(pause)[0]):
            raise DataError(
                f"the chat template has no place for the reasoning of message {index + 1}; "
                "an option such as enable_thinking may give it one"
            )
        if mark(index) in given and mark(index) not in turn:
            raise DataError(f"the chat template leaves out the content of message {index + 1}")
        calls = [call["function"]["name"] for call in last.get("tool_calls") or ()]
        calls += [str(last["function_calls"])] if last.get("function_calls") else []  # OLMo 3's.
        if any(turn.count(self._escape_own(call)) < calls.count(call) for call in calls):
            raise DataError(f"the chat template leaves out a tool call of message {index + 1}")
        # Without marks, since a template may react to how a message ends, as to /no_think.
        return self._render(before).removesuffix(MARK.sub("", unused)), MARK.sub("", turn)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token with which the template ends an assistant's turn."""
        with suppress(DataError):
            _, turn = self.last_turn(Conversation([QUESTION, ANSWER]))
            (ids,) = self.codec.encode([turn.rpartition(ANSWER["content"])[2]])
            return next((token for token in ids.tolist() if token in self._unspoken), None)
        return None

    def _require_whole(self, conversation: Conversation) -> None:
        """What a template leaves out depends on roles and fields, so each shape is tried once."""
        messages = conversation.messages
        fields = ((message["role"], *message) for message in messages)
        shape = (self.dialect(conversation), bool(conversation.tools), hash(tuple(fields)))
        if shape in self._whole_shapes:
            return
        text = self._render(conversation, range(len(messages)))
        for index, message in enumerate(messages):
            if message["role"] != "assistant" and mark(index) not in text:
                raise DataError(
                    f"the chat template leaves out message {index + 1} (role {message['role']})"
                )
            if str(self._escape_own(message.get("functions", ""))) not in text:  # OLMo 3's.
                raise DataError(f"the chat template leaves out `functions` of message {index + 1}")
        if len(self._whole_shapes) < _MOST_SHAPES:
            self._whole_shapes.add(shape)

    def _render(
        self,
        conversation: Conversation,
        marked: Container[int] = (),
        *,
        prompt: bool = True,
        hide: bool = False,
        **flags: bool,
    ) -> str:
        dialect, tools, messages = self.dialect(conversation), conversation.tools or None, []
        if tools and not (dialect.shows_tools or dialect.writes_calls):
            raise DataError("the chat template has no place for tools; see chat.template")
        for index, message in enumerate(conversation.messages):
            foreign = message["role"] in ("user", "tool", "environment")
            message = (self._escape_foreign if foreign else self._escape_own)(message)
            hidden = hide and index == len(conversation.messages) - 1
            messages.append(placed(message, dialect, index if index in marked else None, hidden))
        options = self._options | conversation.options | flags
        return self._apply(dialect.translate(messages), self._escape_own(tools), prompt, options)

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
            cause = MARK.sub("", str(error))
            raise DataError(f"the chat template refuses it: {cause:.300}") from None
        return require_unicode(text)
