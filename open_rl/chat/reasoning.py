"""Finds the `<think>...</think>` reasoning block with which a reply may begin."""

OPEN, CLOSE = "<think>", "</think>"


def after_reasoning(text: str) -> str:
    """Return the text after the last `</think>`, up to any `<think>` that is never closed."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0]


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning block that begins a turn, with its tags, and the rest of the turn.

    Only a block at the very start counts as reasoning. Any later tags are ordinary text.
    """
    if not text.lstrip().startswith(OPEN):
        return "", text
    reasoning, close, rest = text.partition(CLOSE)
    return reasoning + close, rest


def is_open(turn: str) -> bool:
    """Return whether the text ends inside a reasoning block."""
    return turn.rfind(OPEN) > turn.rfind(CLOSE)


def unclosed_reasoning(prompt: str) -> str:
    """Return the `<think>` that ends a prompt, with the white space after it, or else "".

    Some templates, such as DeepSeek-R1's, open the reasoning block for the model in this way.
    """
    text = prompt.rstrip()
    return prompt[len(text) - len(OPEN) :] if text.endswith(OPEN) else ""
