"""The `<think>...</think>` block with which a reply may begin."""

OPEN, CLOSE = "<think>", "</think>"


def after_reasoning(text: str) -> str:
    """The text after all reasoning. A block that never closes leaves none."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0]


def split_reasoning(text: str) -> tuple[str, str]:
    """The block that begins a turn, with its tags, and the rest, in which tags are only text."""
    if not text.lstrip().startswith(OPEN):
        return "", text
    reasoning, close, rest = text.partition(CLOSE)
    return reasoning + close, rest


def is_open(turn: str) -> bool:
    return turn.rfind(OPEN) > turn.rfind(CLOSE)


def unclosed_reasoning(prompt: str) -> str:
    """The `<think>` in which a prompt ends, with its white space, as R1's template has it."""
    text = prompt.rstrip()
    return prompt[len(text) - len(OPEN) :] if text.endswith(OPEN) else ""
