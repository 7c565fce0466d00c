"""Renders conversations with a chat template, and refuses any that would lose a part.

Many templates silently drop what they have no place for, such as a system message or a tool call.
`Chat` detects this with sentinels, and raises a DataError that names the message.
"""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from open_rl.chat.codec import Codec, Escaper, require_unicode
from open_rl.chat.reasoning import CLOSE, OPEN, is_open, unclosed_reasoning
from open_rl.chat.sentinels import SENTINEL, prepare_message, sentinel, split_last_turn
from open_rl.chat.template_format import ANSWER, QUESTION, TemplateFormat
from open_rl.errors import DataError
from open_rl.types import Conversation, Message

_MAX_SHAPES = 4096


class Chat:
    """A tokenizer with its chat template, which renders prompts and turns and decodes replies.

    :param tokenizer: A Hugging Face fast tokenizer.
    :param options: Variables for the template, such as `enable_thinking`. A conversation's own
        options override them.
    :param vocab_size: The number of token ids for which the model has an embedding.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: Mapping[str, Any] | None = None,
        vocab_size: int | None = None,
    ) -> None:
        self.tokenizer, self._options = tokenizer, dict(options or {})
        self.codec = Codec(tokenizer, vocab_size)
        self._formats: dict[str, TemplateFormat] = {}
        self._checked_shapes: set[tuple[Any, ...]] = set()
        # Until the control tokens are known, the rendering of `frame` below escapes none of them.
        self._escape_untrusted = self._escape_trusted = Escaper(())
        source, frame = str(tokenizer.chat_template), ""
        with suppress(DataError):
            frame = self._render(Conversation([QUESTION, ANSWER, QUESTION]))
        frame = frame.replace(OPEN, "").replace(CLOSE, "")
        added = tokenizer.added_tokens_decoder
        named = {t.content for t in added.values() if t.content.strip() and t.content in source}
        control = named | {token.content for token in added.values() if token.special}
        # Markup tokens, such as <think> and <tool_call>, are absent from the frame of a plain
        # conversation. The assistant writes them inside its turn and a system prompt may teach
        # them, so they are escaped only in untrusted messages: those of users, tools and
        # environments.
        markup = {token for token in named | {OPEN, CLOSE} if token not in frame}
        markup.discard(tokenizer.eos_token)
        self._escape_untrusted, self._escape_trusted = Escaper(control), Escaper(control - markup)
        self._hidden_ids = {i for i, t in added.items() if t.special and t.content not in markup}

    def template_format(self, conversation: Conversation) -> TemplateFormat:
        """Return the format that the template expects under this conversation's options."""
        options = self._options | conversation.options
        # Only short options are in the cache key, since a switch may change the format. A longer
        # value is text for the template to print, and may differ in every row.
        key = repr({name: value for name, value in options.items() if len(str(value)) < 9})
        if key not in self._formats:
            self._formats[key] = TemplateFormat.probe(partial(self._apply, options=options))
        return self._formats[key]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Return the text of sampled ids, with markup tokens but no other special token."""
        visible = [token for token in np.asarray(ids).tolist() if token not in self._hidden_ids]
        return self.tokenizer.decode(visible)

    def prompt(self, conversation: Conversation, tracked: Container[int] = ()) -> tuple[str, str]:
        """Return the text for the model to continue, and the prefill with which that text ends.

        The prefill is the start of the model's turn that the prompt has already written: an opened
        reasoning block, a final assistant message, or "". The messages whose indices are in
        `tracked` keep their sentinels in the text.
        """
        *history, last = conversation.messages
        if last["role"] != "assistant":
            self._require_complete(conversation)
            text = self._render(conversation, tracked)
            return text, unclosed_reasoning(text)
        header, opening = self.prompt(conversation.with_messages(history))
        prefill = self._escape_trusted(last["content"])
        if is_open(prefill):  # The template would close the block, or open a second one.
            return header.removesuffix(opening) + prefill, prefill
        text = self._render(conversation, prompt=False, continue_final_message=True)
        return text, prefill if text.endswith(prefill) else prefill.strip()

    def last_turn(self, conversation: Conversation) -> tuple[str, str]:
        """Return the context and the text of the final message, which must be the assistant's.

        The context is the prompt that the model would see at inference. Raise a DataError if the
        template drops the message's reasoning, its content or a tool call.
        """
        *history, last = conversation.messages
        before, index = conversation.with_messages(history), len(history)
        self._require_complete(before)
        everything, reasoning_end = range(index + 1), sentinel(index, "r")
        prompt = self._render(before, everything)
        given = repr(prepare_message(last, self.template_format(conversation), index))
        # DeepSeek-R1's template strips the reasoning even from the final turn. If the reasoning is
        # missing, render again with the closing tag hidden from the template.
        for hide_close in (False, True):
            complete = self._render(conversation, everything, prompt=False, hide_close=hide_close)
            header, unused, turn = split_last_turn(prompt, complete, index)
            if reasoning_end in turn or reasoning_end not in given:
                break
        reasoning, is_shown, _ = turn.partition(reasoning_end)
        if reasoning_end in given and (not is_shown or CLOSE in header + reasoning):
            raise DataError(
                f"the chat template has no place for the reasoning of message {index + 1}; "
                "an option such as enable_thinking may give it one"
            )
        if sentinel(index) in given and sentinel(index) not in turn:
            raise DataError(f"the chat template leaves out the content of message {index + 1}")
        calls = [call["function"]["name"] for call in last.get("tool_calls") or ()]
        # OLMo 3's data has its calls as text, in `function_calls`.
        calls += [str(last["function_calls"])] if last.get("function_calls") else []
        if any(turn.count(self._escape_trusted(call)) < calls.count(call) for call in calls):
            raise DataError(f"the chat template leaves out a tool call of message {index + 1}")
        # The context is rendered again without sentinels, since a template may react to how a
        # message ends, as with a trailing /no_think.
        return self._render(before).removesuffix(SENTINEL.sub("", unused)), SENTINEL.sub("", turn)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The id of the special token with which the template ends an assistant turn, if any."""
        with suppress(DataError):
            _, turn = self.last_turn(Conversation([QUESTION, ANSWER]))
            (ids,) = self.codec.encode([turn.rpartition(ANSWER["content"])[2]])
            return next((token for token in ids.tolist() if token in self._hidden_ids), None)
        return None

    def _require_complete(self, conversation: Conversation) -> None:
        """Raise a DataError if the template drops a message that is not the assistant's.

        What a template drops depends on the messages' roles and fields, and not on their text. Each
        such shape of conversation is therefore checked only once.
        """
        messages = conversation.messages
        fields = ((message["role"], *message) for message in messages)
        shape = (self.template_format(conversation), bool(conversation.tools), hash(tuple(fields)))
        if shape in self._checked_shapes:
            return
        text = self._render(conversation, range(len(messages)))
        for index, message in enumerate(messages):
            if message["role"] != "assistant" and sentinel(index) not in text:
                raise DataError(
                    f"the chat template leaves out message {index + 1} (role {message['role']})"
                )
            # OLMo 3's data has its tool schemas as text, in a message's `functions`.
            if str(self._escape_trusted(message.get("functions", ""))) not in text:
                raise DataError(f"the chat template leaves out `functions` of message {index + 1}")
        if len(self._checked_shapes) < _MAX_SHAPES:
            self._checked_shapes.add(shape)

    def _render(
        self,
        conversation: Conversation,
        tracked: Container[int] = (),
        *,
        prompt: bool = True,
        hide_close: bool = False,
        **flags: bool,
    ) -> str:
        """Escape the conversation, convert it to the template's format, and render it.

        The messages whose indices are in `tracked` get sentinels. `prompt` adds the generation
        prompt, and `hide_close` applies to the last message only.
        """
        fmt, tools, messages = self.template_format(conversation), conversation.tools or None, []
        if tools and not (fmt.shows_tools or fmt.writes_calls):
            raise DataError("the chat template has no place for tools; see chat.template")
        for index, message in enumerate(conversation.messages):
            untrusted = message["role"] in ("user", "tool", "environment")
            message = (self._escape_untrusted if untrusted else self._escape_trusted)(message)
            hidden = hide_close and index == len(conversation.messages) - 1
            tracked_index = index if index in tracked else None
            messages.append(prepare_message(message, fmt, tracked_index, hidden))
        options = self._options | conversation.options | flags
        return self._apply(fmt.translate(messages), self._escape_trusted(tools), prompt, options)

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
            cause = SENTINEL.sub("", str(error))
            raise DataError(f"the chat template refuses it: {cause:.300}") from None
        return require_unicode(text)
