"""Shortens text for a model or a table."""

# An error of users' code is saved with each reply that it cost.
MAX_ERROR_CHARACTERS = 2000


def excerpt(text: str, limit: int) -> str:
    """It loses its middle, since an error or an answer is often at the end."""
    half, excess = limit // 2, len(text) - limit
    if excess <= 0:
        return text
    return f"{text[:half]}\n[{excess:,} characters cut]\n{text[half + excess :]}"
