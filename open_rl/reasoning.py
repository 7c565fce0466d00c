"""The `<think>...</think>` block with which a reply may begin."""

from collections.abc import Mapping
from typing import Any

OPEN, CLOSE = "<think>", "</think>"


def after_reasoning(text: str) -> str:
    """The text after the reasoning block. A block that never closes leaves none."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0]


def unclosed_reasoning(prompt: str) -> str:
    """The `<think>` in which a prompt ends, with its white space, as R1's template has it."""
    text = prompt.rstrip()
    return prompt[len(text) - len(OPEN) :] if text.endswith(OPEN) else ""


def split_reasoning(message: Mapping[str, Any]) -> tuple[str, str]:
    """The reasoning and the rest of an assistant message, whichever field has the first."""
    content = message["content"]
    if "reasoning_content" in message:
        return message["reasoning_content"], content
    if CLOSE not in content:
        return "", content
    reasoning, _, rest = content.partition(CLOSE)
    return reasoning.lstrip().removeprefix(OPEN), rest
