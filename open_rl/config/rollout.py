"""The sections that say how episodes are sampled and scored."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from open_rl.config.section import Abbreviated, Code, OneOrMore, Options, Section, Text


class RewardConfig(Abbreviated):
    """One term of the reward: a built-in verifier or a user's function, with its weight."""

    name: Code
    weight: float = 1.0
    datasets: OneOrMore[Text] = []
    options: Options = {}
    timeout: PositiveFloat | None = None
    workers: PositiveInt | None = None

    @property
    def label(self) -> str:
        """The name under which metrics report this reward, which leaves out any file's name."""
        return self.name.rpartition(":")[2]


class EnvConfig(Abbreviated):
    """The environment or agent loop, and the worker processes that run it and the tools."""

    name: Code | None = None
    options: Options = {}
    workers: PositiveInt = 1
    max_episodes: PositiveInt = 1024
    check_same_problem: bool = True


class SandboxConfig(Section):
    """The extra packages that the `python` tool and the `code` reward may import."""

    packages: OneOrMore[Text] = []


class RolloutConfig(Section):
    """How many episodes a step samples, how long each may be, and how stale it may become."""

    prompts_per_step: PositiveInt = 8
    samples_per_prompt: PositiveInt = 16
    max_tokens: PositiveInt = 512
    max_turn_tokens: PositiveInt | None = None
    max_turns: PositiveInt = 10
    max_seconds: PositiveFloat = 300.0
    max_tool_characters: PositiveInt = 4000
    # vLLM silently raises a lower temperature to 0.01, so the loss would use another temperature
    # than the sampler did. vLLM refuses a temperature above 2.
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 1.0
    max_staleness: NonNegativeInt = 4
    drop_equal_rewards: bool = True
    refill: NonNegativeInt = 4
    max_empty_steps: PositiveInt = 10
    stall_timeout: PositiveFloat | None = None
    retry_seconds: NonNegativeFloat = 180.0
    save_every: PositiveInt | None = 1
