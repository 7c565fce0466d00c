"""The sections that say how the weights are updated."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from open_rl.config.section import OneOrMore, Section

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
