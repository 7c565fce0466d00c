"""The `choice` reward."""

from open_rl.rewards.choice.verifier import Choice

__all__ = ["Choice"]
