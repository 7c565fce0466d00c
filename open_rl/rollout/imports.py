"""Tells the researcher which modules the model's code tried to import and could not."""

import logging
import re
from collections.abc import Iterable

from open_rl.episode import Episode
from open_rl.rewards.code.imports import LONGEST_NAME, MISSING_IMPORTS, MOST_NAMES, MOST_SHOWN

log = logging.getLogger(__name__)

_NOT_FOUND = re.compile(rf"^ModuleNotFoundError: No module named '(\w{{1,{LONGEST_NAME}}})'$", re.M)


def missing_modules(episode: Episode) -> list[str]:
    """Those that the `code` reward reported, and those that ended a call of the `python` tool."""
    names = str(episode.score.extra.get(MISSING_IMPORTS) or "").split()
    for message in episode.messages:
        if message["role"] == "tool" and message.get("name") == "python":
            names += _NOT_FOUND.findall(message["content"])
    return list(dict.fromkeys(names))[:MOST_NAMES]


def warn_of_new(names: Iterable[str], shown: set[str]) -> None:
    """Warn of the names that are not yet in `shown`, and add them to it."""
    if new := [name for name in names if name not in shown][: MOST_SHOWN - len(shown)]:
        shown.update(new)
        log.warning(
            "Replies tried to import modules that the sandbox lacks (see reward/missing_imports "
            "and sandbox.packages): %s",
            ", ".join(new),
        )
