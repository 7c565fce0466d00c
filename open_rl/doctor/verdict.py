"""How a check is called, and how it ends other than by returning what it measured."""

from pkgutil import resolve_name
from typing import Any

from open_rl.errors import OpenRLError


class CheckHost:
    """Lives in a check's own process, and calls the check there."""

    def run(self, target: str, *args: Any) -> str:
        return resolve_name(target)(*args)


class CheckFailed(OpenRLError):
    """The check ran to its end, and its result is wrong."""


class Skipped(OpenRLError):
    """The check does not apply to this machine."""


def require_within(errors: dict[str, float], limit: float, what: str) -> str:
    """Describe the errors, and raise if one is above the limit or is NaN."""
    text = f"{what}: {', '.join(f'{name} {e:.2g}' for name, e in errors.items())} (limit {limit:g})"
    if not all(error <= limit for error in errors.values()):
        raise CheckFailed(text)
    return text
