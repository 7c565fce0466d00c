"""Finds the form in which a chat template expects its messages, by rendering probe messages."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from open_rl.chat.reasoning import unclosed_reasoning
from open_rl.errors import DataError
from open_rl.types import Message

# Renders messages and tool schemas. The last argument says whether to add the generation prompt.
Render = Callable[[list[Message], list[dict[str, Any]] | None, bool], str]

# Templates and datasets keep an assistant's reasoning under one of these keys.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# No template writes these probe texts by itself, so finding one in the output shows that the
# template has rendered it.
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
FUNCTION = {"name": "probe_function", "arguments": {"probe_key": "ProbeValue"}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [{"function": FUNCTION}]}
RESULT: Message = {"role": "tool", "content": "ProbeResult"}
_PARAMETERS = {"probe_key": {"type": "string", "description": "A key."}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe_function",
            "description": "ProbeDescription",
            "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["probe_key"]},
        },
    }
]


@dataclass(frozen=True)
class TemplateFormat:
    """What a chat template can render, and the form in which it expects each part."""

    # The content must be a list of parts, as in [{"type": "text", "text": ...}].
    content_as_parts: bool = False
    # The message field that holds reasoning. None means that reasoning goes in the content.
    reasoning_field: str | None = None
    # The `<think>` with which the generation prompt ends, or "".
    opens_reasoning: str = ""
    # The template renders an assistant's `tool_calls`, and the results that follow them.
    writes_calls: bool = False
    # The arguments of a call must be JSON text, and not a dict.
    arguments_as_text: bool = False
    # The content to give a message that has calls but no text.
    content_beside_calls: str | None = ""
    # Each call needs an id, and each result needs the id and the name of its call.
    needs_call_ids: bool = False
    # The template prints the schemas of the tools in the prompt.
    shows_tools: bool = False

    @classmethod
    def probe(cls, render: Render) -> Self:
        """Return the format in which the probe messages show up in the output of `render`."""

        def shown(fmt: Self, messages: list[Message], tools: Any = None) -> str:
            with suppress(DataError):
                return render(fmt.translate(messages), tools, messages[-1] in prompts)
            return ""

        prompts, fmt = (QUESTION, RESULT), cls()
        if "ProbeAnswer" not in shown(fmt, [QUESTION, ANSWER]):
            fmt = cls(content_as_parts=True)
        for candidate in fmt._call_formats():
            call = shown(candidate, [QUESTION, CALL], TOOLS)
            # Given a dict, a template that expects JSON text prints Python's repr, or fails.
            written = "ProbeValue" in call and "{'probe_key': 'ProbeValue'}" not in call
            if written and "ProbeResult" in shown(candidate, [QUESTION, CALL, RESULT], TOOLS):
                fmt = candidate
                break
        for field, turn in product(REASONING_FIELDS, (ANSWER, CALL)):
            if "ProbeThought" in shown(fmt, [QUESTION, turn | {field: "ProbeThought"}]):
                fmt = replace(fmt, reasoning_field=field)
                break
        opening = unclosed_reasoning(shown(fmt, [QUESTION]))
        shows_tools = "ProbeDescription" in shown(fmt, [QUESTION], TOOLS)
        return replace(fmt, opens_reasoning=opening, shows_tools=shows_tools)

    def _call_formats(self) -> Iterator[Self]:
        """Yield this format with each way of passing tool calls, the most common way first."""
        for ids, as_text, content in product((False, True), (False, True), ("", None)):
            yield replace(
                self,
                writes_calls=True,
                needs_call_ids=ids,
                arguments_as_text=as_text,
                content_beside_calls=content,
            )

    def translate(self, messages: Sequence[Message]) -> list[Message]:
        """Return copies of standard messages in the form that the template expects."""
        translated: list[Message] = []
        unanswered: list[dict[str, Any]] = []
        for index, message in enumerate(messages):
            message = dict(message)
            if calls := message.pop("tool_calls", None):
                if not self.writes_calls:
                    raise DataError("the chat template cannot write tool calls")
                message["tool_calls"] = [self._call(c, index, i) for i, c in enumerate(calls)]
                message["content"] = message["content"] or self.content_beside_calls
                unanswered = message["tool_calls"][::-1]
            elif message["role"] == "tool" and self.needs_call_ids and unanswered:
                call = unanswered.pop()
                message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
            if self.content_as_parts and message["content"]:
                message["content"] = [{"type": "text", "text": message["content"]}]
            translated.append(message)
        return translated

    def _call(self, call: dict[str, Any], message: int, place: int) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str) and not self.arguments_as_text:
            arguments = json.loads(arguments)
        default_id = {"id": f"c{message:05d}{place:03d}"} if self.needs_call_ids else {}
        function = call["function"] | {"arguments": arguments}
        return {"type": "function", **default_id, **call, "function": function}
