"""The `code` reward."""

from open_rl.rewards.verifiers.code.verifier import Code

__all__ = ["Code"]
