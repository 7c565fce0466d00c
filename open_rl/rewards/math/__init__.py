"""The `math` reward."""

from open_rl.rewards.math.verifier import Math

__all__ = ["Math"]
