"""Marks in the text of messages, which show where a template has put each one."""

import re

from open_rl.chat.codec import SENTINEL_PREFIX
from open_rl.chat.reasoning import CLOSE, OPEN
from open_rl.chat.template_format import TemplateFormat
from open_rl.errors import DataError
from open_rl.types import Message

SENTINEL = re.compile(rf"{SENTINEL_PREFIX}mark(\d+)[cr]Xv")
_TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


def sentinel(index: int, kind: str = "c") -> str:
    """The kind is c for the end of the content, and r for the end of the reasoning."""
    return f"{SENTINEL_PREFIX}mark{index}{kind}Xv"


def prepare_message(
    message: Message, fmt: TemplateFormat, index: int | None, hide_close: bool = False
) -> Message:
    """With its reasoning where the template looks for it and, given an index, with its marks.

    `hide` keeps the template from finding the end of the reasoning.
    """
    end, reasoning_end = ("", "") if index is None else (sentinel(index), sentinel(index, "r"))
    content = message["content"]
    if message["role"] != "assistant":
        return message | {"content": _end_with(content, end) if content.strip() else content + end}
    message = dict(message)
    reasoning = message.pop("reasoning_content", "").strip("\n")
    head, closed, rest = content.partition(CLOSE)
    if field := fmt.reasoning_field:
        if closed and not reasoning and OPEN not in (head := head.lstrip().removeprefix(OPEN)):
            reasoning, content = head.strip("\n"), rest.lstrip("\n")
        message |= {field: _end_with(reasoning, reasoning_end)} if reasoning or closed else {}
        return message | {"content": _end_with(content, end)}
    if reasoning.strip():
        head, rest = f"{OPEN}\n{reasoning}\n", "\n\n" + content.lstrip("\n")
    elif not closed:
        return message | {"content": _end_with(content, end)}
    elif fmt.opens_reasoning and OPEN not in head:  # As such a model's replies are saved.
        head = fmt.opens_reasoning + head.lstrip()
    close = CLOSE.replace("/", "/" + reasoning_end) if hide_close else CLOSE
    return message | {"content": _end_with(head, reasoning_end) + close + _end_with(rest, end)}


def _end_with(text: str, ending: str) -> str:
    """White space stays last, where a template may trim it."""
    body = text.rstrip()
    return body + ending + text[len(body) :] if body else text


def split_last_turn(prompt: str, complete: str, index: int) -> tuple[str, str, str]:
    """What `prompt` and `whole` share after the last message, and the rest of each.

    They may differ before that, as where a template moves the system prompt.
    """
    shared = [found[0] for found in SENTINEL.finditer(prompt) if found[0] in complete]
    if sentinel(index - 1) not in shared:
        raise DataError(f"the chat template does not show where message {index + 1} begins")
    header, rest = (text.rpartition(shared[-1])[2] for text in (prompt, complete))
    length = len(header)
    if not rest.startswith(header):
        # By whole tags: <think> and <tool_call> share a character, and nothing else.
        pairs = zip(_TAG.finditer(header), _TAG.finditer(rest), strict=False)
        length = next((ours.start() for ours, theirs in pairs if ours[0] != theirs[0]), len(rest))
    turn = rest[length:]
    if not turn or any(int(found[1]) != index for found in SENTINEL.finditer(turn)):
        raise DataError(f"the chat template does not keep message {index + 1} apart")
    return header[:length], header[length:], turn
