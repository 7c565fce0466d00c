"""Collects what the rollout process has to tell the user, since only the trainer has a terminal."""

from collections.abc import Iterable

from open_rl.rewards.verifiers.code.imports import MAX_SHOWN
from open_rl.rollout.missing_imports import missing_modules
from open_rl.types import Episode


class Notices:
    """A queue of messages. `tell` adds one, and the trainer takes them with each report."""

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self.tell = self._waiting.append
        self._error_shown = False
        self._modules_shown: set[str] = set()

    def take(self) -> list[str]:
        """Return the notices since the last call. Another thread may be adding one."""
        return [self._waiting.pop(0) for _ in range(len(self._waiting))]

    def look_over(self, episodes: Iterable[Episode]) -> None:
        """Report the first reward that fails, and once each module that the sandbox lacks."""
        missing: set[str] = set()
        for episode in episodes:
            missing.update(missing_modules(episode))
            if (error := episode.score.error) and not self._error_shown:
                self._error_shown = True
                self.tell(f"A reward or env failed and abstained (see reward/errors): {error}")
        if new := sorted(missing - self._modules_shown)[: MAX_SHOWN - len(self._modules_shown)]:
            self._modules_shown.update(new)
            self.tell(
                "Replies tried to import modules that the sandbox lacks (see "
                f"reward/missing_imports and sandbox.packages): {', '.join(new)}"
            )
