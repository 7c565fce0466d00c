"""The `<think>...</think>` block with which a reply may begin."""

OPEN, CLOSE = "<think>", "</think>"


def after_reasoning(text: str) -> str:
    """The text after the reasoning block. A block that never closes leaves none."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0]
