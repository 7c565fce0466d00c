"""The sections that say how the weights are updated, and how a run is saved and logged."""

import re
from typing import Annotated, Literal, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from open_rl.config.section import OneOrMore, Section, Text

Precision = Literal["float32", "bfloat16"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class LoraConfig(Section):
    """The LoRA adapters to train in place of the model's own weights."""

    rank: PositiveInt = 32
    alpha: PositiveFloat = 32.0
    targets: Annotated[OneOrMore[Projection], Field(min_length=1)] = list(get_args(Projection))


class SFTConfig(Section):
    """The batch size of supervised training, which `objective: sft` selects."""

    conversations_per_step: PositiveInt = 64


class OptimConfig(Section):
    """The optimizer, its gradient clipping and its learning-rate schedule."""

    name: Literal["adamw", "sgd"] = "adamw"
    lr: NonNegativeFloat = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"


class TrainerConfig(Section):
    """How the trainer computes a step. A key that is None is chosen to suit the hardware."""

    precision: Precision | None = None
    pack_length: PositiveInt | None = None
    compile: bool | None = None
    activation_checkpointing: bool | None = None
    offload_optimizer: bool | None = None
    max_logprob_gap: PositiveFloat | None = None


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
