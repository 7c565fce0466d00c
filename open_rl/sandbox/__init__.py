"""Runs Python that nobody has read, under bubblewrap. There is no way to run it without."""

from open_rl.sandbox.bubblewrap import SandboxError
from open_rl.sandbox.packages import Packages, find_packages
from open_rl.sandbox.programs import Result, SandboxLimits, require_sandbox, run, started

__all__ = [
    "Packages",
    "Result",
    "SandboxError",
    "SandboxLimits",
    "find_packages",
    "require_sandbox",
    "run",
    "started",
]
