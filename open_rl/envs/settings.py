"""The settings that the env workers need."""

from dataclasses import dataclass

from open_rl.config import EnvConfig


@dataclass(frozen=True)
class EnvSettings:
    """The config's `env` and `tools`, `sandbox.packages`, and two limits from `rollout`."""

    env: EnvConfig
    tools: list[str]
    packages: list[str]
    max_seconds: float
    max_tool_characters: int
