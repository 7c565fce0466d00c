import random


def noise(completions: list[str], **_: object) -> list[float]:
    """Never ties, so neither trainer can skip a group."""
    return [random.random() for _ in completions]
