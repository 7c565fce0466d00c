"""The `choice` reward."""

from open_rl.rewards.verifiers.choice.verifier import Choice

__all__ = ["Choice"]
