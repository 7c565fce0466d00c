"""Shortens long text before it is shown to a model or saved in a table."""

# An error from users' code is saved with every reply that it affects, so it is cut to this length.
MAX_ERROR_CHARACTERS = 2000


def excerpt(text: str, limit: int) -> str:
    """Return `text` cut to `limit` characters, plus a note of how many were cut.

    The middle is removed, since an error or an answer is often at the end.
    """
    half, excess = limit // 2, len(text) - limit
    if excess <= 0:
        return text
    return f"{text[:half]}\n[{excess:,} characters cut]\n{text[half + excess :]}"
