"""The `code` reward."""

from open_rl.rewards.code.verifier import Code

__all__ = ["Code"]
