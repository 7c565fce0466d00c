"""The part of the config that is sent to the env workers."""

from dataclasses import dataclass

from open_rl.config import EnvConfig


@dataclass(frozen=True)
class EnvSettings:
    """Holds the config's `env`, `tools` and `sandbox.packages`, and two limits from `rollout`."""

    env: EnvConfig
    tools: list[str]
    packages: list[str]
    max_seconds: float
    max_tool_characters: int
