"""The reward of the doctor's task. It imports nothing, so that reward workers start quickly."""

REPLY_TOKENS = 8


def digits(completions: list[str], **_: object) -> list[float]:
    """Return each reply's number of digits, as a fraction of the longest possible reply."""
    return [sum(map(str.isdigit, text)) / REPLY_TOKENS for text in completions]
