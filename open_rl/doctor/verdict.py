"""Defines how a check is called in its own process, and how it reports a failure or a skip."""

from pkgutil import resolve_name
from typing import Any

from open_rl.errors import OpenRLError


class CheckHost:
    """The object that a check's worker process holds. It imports the check and calls it."""

    def run(self, target: str, *args: Any) -> str:
        return resolve_name(target)(*args)


class CheckFailed(OpenRLError):
    """The check ran to its end, and its result is wrong."""


class Skipped(OpenRLError):
    """The check does not apply to this machine."""


def require_within(errors: dict[str, float], limit: float, what: str) -> str:
    """Return a line that lists `errors`. Raise CheckFailed if one is above `limit` or is NaN."""
    text = f"{what}: {', '.join(f'{name} {e:.2g}' for name, e in errors.items())} (limit {limit:g})"
    if not all(error <= limit for error in errors.values()):
        raise CheckFailed(text)
    return text
