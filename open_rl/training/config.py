"""The settings of the train module, in terms of OLMo-core's own configs."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from olmo_core.distributed.parallel import DataParallelConfig
from olmo_core.optim import AdamWConfig, ConstantScheduler, OptimConfig, Scheduler

from open_rl.config import Config, LoraConfig, ObjectiveConfig, TeacherConfig
from open_rl.model.source import ModelSource
from open_rl.training.sizing import TrainerSizing

if TYPE_CHECKING:
    from open_rl.training.module import GRPOTrainModule


@dataclass
class SGDConfig(OptimConfig):
    """Plain SGD, which keeps no state and which OLMo-core does not offer."""

    lr: float = 1e-6
    weight_decay: float = 0.0

    @classmethod
    def optimizer(cls) -> type[torch.optim.SGD]:
        return torch.optim.SGD


@dataclass
class StepScheduler(Scheduler):
    """The schedules of `optim.schedule`, which reach 0 just after the last step.

    OLMo-core's reach 0 at the last step itself, which would waste that step's rollouts.
    """

    shape: str = "constant"
    warmup: int = 0

    def get_lr(self, initial_lr: Any, current: int, t_max: int) -> Any:
        if current <= self.warmup:
            return initial_lr * current / self.warmup
        done = min(1.0, (current - 1 - self.warmup) / max(1, t_max - self.warmup))
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return initial_lr * factors[self.shape]


@dataclass
class GRPOTrainModuleConfig:
    """Builds a `GRPOTrainModule`. The defaults are those of a YAML config.

    :param optim: Any of OLMo-core's optimizer configs.
    :param scheduler: Any of OLMo-core's schedulers. It spans the Trainer's `max_duration`.
    :param dp_config: How several ranks hold the model: "fsdp" shards it over all of them, "hsdp"
        over some, and "ddp" over none. Its `param_dtype` sets the precision of the passes. With
        None, the sizing decides both.
    :param max_grad_norm: Gradients are clipped to this norm, unless it is None.
    :param objective: The loss, as in the config's `objective` section.
    :param temperature: The sampler's temperature, by which the loss divides the logits.
    :param max_tokens: The limit on a reply, by which the "constant" normaliser divides.
    :param teacher: The model to distil from, if any.
    :param lora: The adapters to train in place of all the weights, if any.
    :param seed: The seed of the adapters' initial values.
    :param timeout: The seconds for which a rank waits for the others in a collective.
    :param run_config: The config of the whole run, if there is one. It is saved beside the
        checkpoints, so that `open-rl export` and `open-rl report` can read them.
    """

    optim: OptimConfig = field(
        default_factory=lambda: AdamWConfig(lr=1e-6, weight_decay=0.0, fused=True)
    )
    scheduler: Scheduler = field(default_factory=ConstantScheduler)
    dp_config: DataParallelConfig | None = None
    max_grad_norm: float | None = 1.0
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    temperature: float = 1.0
    max_tokens: int = 512
    teacher: TeacherConfig | None = None
    lora: LoraConfig | None = None
    seed: int = 0
    timeout: float = 1800.0
    run_config: Config | None = None

    @classmethod
    def from_config(cls, config: Config, **changes: Any) -> Self:
        """Take the settings from a run's config. `changes` replace any of them."""
        optim = config.optim
        adamw = AdamWConfig(
            lr=optim.lr,
            betas=optim.betas,
            eps=optim.eps,
            weight_decay=optim.weight_decay,
            fused=True,
        )
        sgd = SGDConfig(lr=optim.lr, weight_decay=optim.weight_decay)
        settings: dict[str, Any] = {
            "optim": sgd if optim.name == "sgd" else adamw,
            "scheduler": StepScheduler(shape=optim.schedule, warmup=optim.warmup_steps),
            "max_grad_norm": optim.max_grad_norm,
            "max_tokens": config.rollout.max_tokens,
            "timeout": config.resources.timeout,
            "run_config": config,
        }
        shared = ("objective", "temperature", "teacher", "lora", "seed")
        return cls(**settings | {name: getattr(config, name) for name in shared} | changes)

    def build(
        self,
        model: ModelSource | str | Path,
        sizing: TrainerSizing | None = None,
        teacher: ModelSource | None = None,
    ) -> "GRPOTrainModule":
        """Load the weights and return the module.

        :param model: A plan's `model`, a Hugging Face name, or a folder.
        :param sizing: `size_run(plan).trainer`, which is needed beside a sampler. By default, the
            module takes a GPU if there is one, and compiles for packs of 8,192 tokens.
        :param teacher: The plan's `teacher`, so that every rank loads the same commit of it.
        """
        from open_rl.training.module import GRPOTrainModule

        if sizing is None:
            on_gpu = TrainerSizing("cuda", "bfloat16", compile=True, pack_length=8192)
            sizing = on_gpu if torch.cuda.is_available() else TrainerSizing()
        source = model if isinstance(model, ModelSource) else ModelSource.open(str(model))
        return GRPOTrainModule(self, source, sizing, teacher)
