"""The sections that say how a run is evaluated, saved and logged."""

import re
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from open_rl.config.section import OneOrMore, Section, Text
from open_rl.config.training import Precision


def pass_at_sizes(samples: int) -> list[int]:
    """Return each k for which pass@k is reported: `samples`, and the powers of 2 below it."""
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


class EvalConfig(Section):
    """How often the eval sets are evaluated, and how their replies are sampled."""

    every: PositiveInt | None = 50
    samples_per_prompt: PositiveInt = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    max_tokens: PositiveInt | None = None
    pass_reward: float = 1.0


class CheckpointConfig(Section):
    """When to save checkpoints and Hugging Face exports, and which checkpoints to keep."""

    every: PositiveInt | None = 50
    keep: PositiveInt | None = 3
    best_metric: Text | None = None
    keep_best: PositiveInt = 1
    background: bool | None = None
    export_every: PositiveInt | None = None
    export_dtype: Precision = "float32"
    copy_to: Text | None = None

    @field_validator("copy_to")
    @classmethod
    def _folder_or_bare_url(cls, place: str | None) -> str | None:
        # OLMo-core cannot list the root of a bucket, so a URL without a prefix would seem empty.
        bare = r"(s3|gs|weka|r2)://[\w.-]+(/[^/?#]+)+/?"
        if place and re.search(r"^\w+:/|://", place) and not re.fullmatch(bare, place):
            raise ValueError(
                "expected a folder, or SCHEME://BUCKET/PREFIX with s3, gs, weka or r2, and no more "
                "(credentials go in the environment)"
            )
        return place


class WandbConfig(Section):
    """Where in Weights & Biases the run is logged, and how often tables of rollouts are sent."""

    project: Text = "open-rl"
    entity: Text | None = None
    name: Text | None = None
    group: Text | None = None
    tags: OneOrMore[str] = []
    mode: Literal["online", "offline"] | None = None
    table_every: PositiveInt | None = 10
