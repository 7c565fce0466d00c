"""The `math` reward."""

from open_rl.rewards.verifiers.math.verifier import Math

__all__ = ["Math"]
