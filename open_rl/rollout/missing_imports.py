"""Finds which modules the model's code tried to import and could not."""

import re

from open_rl.rewards.verifiers.code.imports import MAX_NAME_LEN, MAX_NAMES, MISSING_IMPORTS
from open_rl.types import Episode

_NOT_FOUND = re.compile(rf"^ModuleNotFoundError: No module named '(\w{{1,{MAX_NAME_LEN}}})'$", re.M)


def missing_modules(episode: Episode) -> list[str]:
    """Return the modules that the `code` reward or a call of the `python` tool did not find."""
    names = str(episode.score.extra.get(MISSING_IMPORTS) or "").split()
    for message in episode.text.messages:
        if message["role"] == "tool" and message.get("name") == "python":
            names += _NOT_FOUND.findall(message["content"])
    return list(dict.fromkeys(names))[:MAX_NAMES]
