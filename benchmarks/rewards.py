"""Reward functions in the form that TRL takes, which open_rl takes too."""

import json
import random
from collections.abc import Callable
from typing import Any

from open_rl.config import RewardConfig


def noise(completions: list[str], **_: object) -> list[float]:
    """Never ties, so neither trainer can skip a group."""
    return [random.random() for _ in completions]


def verifier_reward(config: RewardConfig) -> Callable[..., list[float]]:
    """A built-in reward of open_rl. Each row's own columns come as JSON, in `columns`."""
    # Imported here so that neither side pays for them when the reward is noise.
    from open_rl.rewards.verifiers.base import Reply
    from open_rl.rewards.verifiers.registry import build_verifier

    verifier = build_verifier(config)
    verifier.prepare()

    def judge(prompt: Any, completion: Any, row: str) -> float:
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        return config.weight * verifier.judge(Reply(text, prompt), json.loads(row)).reward

    def reward(prompts: list, completions: list, columns: list[str], **_: object) -> list[float]:
        return list(map(judge, prompts, completions, columns))

    return reward
