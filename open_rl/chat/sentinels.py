"""Finds where a chat template puts each message, by planting sentinels in the messages.

A sentinel is a unique string that is appended to a message's content or reasoning before rendering.
Its position in the rendered text shows where that part ends, and its absence shows that the
template dropped the part. Sentinels are removed before any text is tokenised.
"""

import re

from open_rl.chat.codec import SENTINEL_PREFIX
from open_rl.chat.reasoning import CLOSE, OPEN
from open_rl.chat.template_format import TemplateFormat
from open_rl.errors import DataError
from open_rl.types import Message

SENTINEL = re.compile(rf"{SENTINEL_PREFIX}mark(\d+)[cr]Xv")
_TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


def sentinel(index: int, kind: str = "c") -> str:
    """Return the sentinel that ends message `index`'s content (kind "c") or reasoning ("r")."""
    return f"{SENTINEL_PREFIX}mark{index}{kind}Xv"


def prepare_message(
    message: Message, fmt: TemplateFormat, index: int | None, hide_close: bool = False
) -> Message:
    """Return a copy of `message` that has its reasoning where the template looks for it.

    If `index` is not None, the copy also has the sentinels of that index. `hide_close` puts a
    sentinel inside `</think>`, so that a template which strips reasoning cannot find the tag.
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
    # The prompt opens the block for this model, so its saved replies lack the opening tag.
    elif fmt.opens_reasoning and OPEN not in head:
        head = fmt.opens_reasoning + head.lstrip()
    close = CLOSE.replace("/", "/" + reasoning_end) if hide_close else CLOSE
    return message | {"content": _end_with(head, reasoning_end) + close + _end_with(rest, end)}


def _end_with(text: str, ending: str) -> str:
    """Append `ending` before any trailing white space, so that a template can still trim that.

    A blank text is returned unchanged.
    """
    body = text.rstrip()
    return body + ending + text[len(body) :] if body else text


def split_last_turn(prompt: str, complete: str, index: int) -> tuple[str, str, str]:
    """Find the text of assistant message `index` by comparing two renderings with sentinels.

    `prompt` renders the earlier messages and the generation prompt. `complete` renders the earlier
    messages and message `index`. Only the text after their last shared sentinel is compared, since
    they may differ before it, as when a template moves the system prompt.

    Return the header that both renderings have there, the rest of `prompt`, and the rest of
    `complete`, which is the turn.
    """
    shared = [found[0] for found in SENTINEL.finditer(prompt) if found[0] in complete]
    if sentinel(index - 1) not in shared:
        raise DataError(f"the chat template does not show where message {index + 1} begins")
    header, rest = (text.rpartition(shared[-1])[2] for text in (prompt, complete))
    length = len(header)
    if not rest.startswith(header):
        # Compare tag by tag, or the "<t" of <think> and <tool_call> would count as shared.
        pairs = zip(_TAG.finditer(header), _TAG.finditer(rest), strict=False)
        length = next((ours.start() for ours, theirs in pairs if ours[0] != theirs[0]), len(rest))
    turn = rest[length:]
    if not turn or any(int(found[1]) != index for found in SENTINEL.finditer(turn)):
        raise DataError(f"the chat template does not keep message {index + 1} apart")
    return header[:length], header[length:], turn
