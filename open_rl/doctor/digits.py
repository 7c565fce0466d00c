"""The reward of the doctor's task. Reward workers load this file, so it imports nothing."""

REPLY_TOKENS = 8


def digits(completions: list[str], **_: object) -> list[float]:
    """Return the share of a full-length reply that is digits."""
    return [sum(map(str.isdigit, text)) / REPLY_TOKENS for text in completions]
