"""The train module: it holds the models and the optimizer, and makes the updates of a step."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np
import torch
from olmo_core.optim import SchedulerUnits
from olmo_core.train import DurationUnit
from olmo_core.train.train_module import EvalBatchSpec, TrainModule

from open_rl.cluster.memory import explaining_out_of_memory, limit_gpu_memory
from open_rl.cluster.ranks import gather_on_rank_zero
from open_rl.config import Config
from open_rl.errors import ConfigError
from open_rl.model.lora import adapters_off, is_adapter, require_same_base
from open_rl.model.source import ModelSource
from open_rl.model.teacher import as_teacher, open_teacher
from open_rl.objective.loss import Loss
from open_rl.packing.batches import Minibatch, RankBatch, rank_batches
from open_rl.packing.packs import PackedBatch
from open_rl.training.callbacks.defaults import add_default_callbacks
from open_rl.training.config import GRPOTrainModuleConfig
from open_rl.training.models import ModelBuilder
from open_rl.training.optimizer import Optimizer
from open_rl.training.sizing import TrainerSizing
from open_rl.training.step_runner import LogprobModel, StepRunner, TokenGaps
from open_rl.types import Episode


class GRPOTrainModule(TrainModule):
    """Trains `self.model` on the batches of `rank_batches`. Several ranks use FSDP2 or HSDP.

    :param config: The module's settings, or a run's config from which to take them.
    :param source: The model to start from.
    :param sizing: The device, the precision and the length of packs.
    :param teacher: The plan's `teacher`, so that every rank loads the same commit of it.
    """

    _builder_class = ModelBuilder

    @explaining_out_of_memory()
    def __init__(
        self,
        config: GRPOTrainModuleConfig | Config,
        source: ModelSource,
        sizing: TrainerSizing,
        teacher: ModelSource | None = None,
    ) -> None:
        super().__init__()
        if isinstance(config, Config):
            config = GRPOTrainModuleConfig.from_config(config)
        limit_gpu_memory(sizing.memory_limit)
        builder = self._builder_class(config, sizing)
        self.config, self.sizing = config, builder.sizing
        self.compute_dtype: torch.dtype = getattr(torch, self.sizing.precision)
        self.model = builder.build(source, trained=True)
        self._frozen: dict[str, LogprobModel] = {}
        if config.objective.kl_coef:
            # The reference comes from the source, never from a checkpoint, so no resume moves it.
            start = self._without_adapters if config.lora else builder.build(source, trained=False)
            self._frozen["reference_logprobs"] = start
        if config.teacher:
            teacher = teacher or open_teacher(config.teacher, source)
            with as_teacher():
                self._frozen["teacher_logprobs"] = builder.build(teacher, trained=False)
        teacher_coef = config.teacher.coef if config.teacher else 0.0
        self._loss = Loss(config.objective, config.max_tokens, teacher_coef)
        offload = self.sizing.offload_optimizer
        self.optimizer = Optimizer(self.model, config.optim, config.max_grad_norm, offload)
        # These describe the step in progress: each update's minibatch, and the first's metrics.
        self._step: StepRunner
        self._updates: list[Minibatch] = []
        self._metrics: dict[str, float] = {}

    def _without_adapters(self, pack: PackedBatch, temperature: float) -> Any:
        with adapters_off(self.model):
            return self.model(pack, temperature)

    def _runner(self, batch: RankBatch) -> StepRunner:
        return StepRunner(batch, self.model, self._frozen, self._loss, self.config)

    def on_attach(self) -> None:
        in_tokens = self.trainer.max_duration.unit == DurationUnit.tokens
        if in_tokens and self.config.scheduler.units != SchedulerUnits.tokens:
            raise ConfigError(
                "max_duration: steps vary in size, so tokens need a scheduler in tokens"
            )
        add_default_callbacks(self.trainer, self.config.run_config, self.model.source)
        self.warm_up()

    def warm_up(self) -> None:
        """Compile every pass on a pack of the greatest length, while the actors start."""
        if self.sizing.compile:
            length = self.sizing.pack_length
            full = Episode(np.zeros(1), np.zeros(length - 1), np.zeros(length - 1))
            (batch,) = rank_batches([full], [0.0], length)
            self.measure(batch)
            self.measure(batch, backward=True)
            self.zero_grads()

    @explaining_out_of_memory()
    def measure(self, batch: Any, *, backward: bool = False) -> dict[str, float]:
        """Return the metrics of the loss on a batch of one minibatch, and update nothing."""
        return self._runner(batch).run(*batch["minibatches"], backward=backward)

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        self.accumulate_gradients(batch)

    @explaining_out_of_memory()
    def accumulate_gradients(self, batch: Any) -> dict[str, float]:
        """Add the gradient of the first minibatch, and return its metrics over all ranks.

        The others wait for `apply_gradients`, so that a callback can stop a step before any update.
        """
        objective, (first, *later) = self.config.objective, batch["minibatches"]
        if 1 + len(later) != objective.minibatches:
            raise ValueError(f"pass minibatches={objective.minibatches} to rank_batches")
        later = [minibatch for minibatch in later if minibatch.token_counts.any()]
        self._updates = [first, *later] * (objective.epochs if batch["token_counts"].any() else 1)
        self._step = self._runner(batch)
        # Compute later minibatches' old logprobs now, before an update changes the weights.
        for minibatch in later if objective.ratio_to == "trainer" else ():
            self._step.record_logprobs(minibatch)
        self._metrics = self._step.run(first, backward=bool(first.token_counts.any()))
        self._metrics["tokens/trained"] = int(batch["token_counts"].sum())
        if objective.name != "sft":
            self._metrics |= self._step.parity()
        return self._metrics

    @explaining_out_of_memory()
    def token_gaps(self, batch: RankBatch | None = None) -> TokenGaps:
        """Return the logprob gaps of `batch`, or of this step. Rank 0 gets those of all ranks."""
        runner = self._runner(batch) if batch else self._step
        if batch:
            runner.record_logprobs(*batch["minibatches"])
        by_rank = gather_on_rank_zero(runner.token_gaps())
        return TokenGaps(*map(np.concatenate, zip(*by_rank, strict=True)))

    def optim_step(self) -> None:
        for group in self.optimizer.param_groups:
            self.config.scheduler.set_lr(group, self.trainer)
        for name, value in self.apply_gradients().items():
            self.record_metric(name, value)

    @explaining_out_of_memory()
    def apply_gradients(self, lr: float | None = None) -> dict[str, float]:
        """Make every update of the step, at `lr` if given, and return the means of their metrics.

        An empty minibatch or a gradient that is not finite changes neither weights nor optimizer.
        """
        for group in self.optimizer.param_groups if lr is not None else ():
            group["lr"] = lr
        values, skipped = defaultdict(list), 0
        for number, minibatch in enumerate(self._updates):
            metrics, has_tokens = self._metrics, bool(minibatch.token_counts.any())
            if number:
                self.zero_grads()
                metrics = self._step.run(minibatch, backward=has_tokens)
            norm = self.optimizer.step(metrics["loss/total"]) if has_tokens else 0.0
            skipped += not (has_tokens and math.isfinite(norm))
            for name, value in (metrics | {"optim/grad_norm": norm}).items():
                values[name].append(value)
        means = {name: fmean(numbers) for name, numbers in values.items()}
        rate = float(self.optimizer.param_groups[0]["lr"])
        return means | {"optim/lr": rate, "optim/skipped": skipped}

    @property
    def half_updated(self) -> bool:
        """Whether an error has cut an update short, so that the weights must not be saved."""
        return self.optimizer.stepping

    def zero_grads(self) -> None:
        self.model.zero_grad()

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        """Return what training changes. With adapters, a fingerprint stands for the base."""
        state: dict[str, Any] = {"model": self.model.state_dict()}
        if self.config.lora:
            adapters = {name: w for name, w in state["model"].items() if is_adapter(name)}
            state = {"model": adapters, "base": self.model.base_fingerprint.clone()}
        return state if optim is False else state | {"optim": self.optimizer.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.config.lora:
            require_same_base(
                self.model.source.name, state_dict["base"], self.model.base_fingerprint
            )
        self.model.load_state_dict(state_dict["model"], strict=not self.config.lora)
        for name, state in self.optimizer.state().items() if "optim" in state_dict else ():
            for key, tensor in state.items():
                tensor.copy_(state_dict["optim"][name][key])

    @property
    def eval_batch_spec(self) -> EvalBatchSpec:
        raise NotImplementedError("evaluation samples replies: use EvalCallback")

    def eval_batch(self, batch: dict[str, Any], labels: Any = None) -> Any:
        raise NotImplementedError("evaluation samples replies: use EvalCallback")

    def num_flops_per_token(self, seq_len: int) -> None:  # type: ignore[override]
        return None

    def global_num_flops_in_batch(self, batch: dict[str, Any]) -> None:
        return None
