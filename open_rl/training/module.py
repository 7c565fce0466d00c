"""The train module: it holds the models and the optimizer, and makes the updates of a step."""

import math
from collections import defaultdict
from datetime import timedelta
from statistics import fmean
from typing import Any

import numpy as np
import torch
from olmo_core.distributed.parallel import MeshDimName
from olmo_core.distributed.utils import get_world_size
from olmo_core.nn.transformer import TransformerActivationCheckpointingMode
from olmo_core.train.train_module import EvalBatchSpec, TrainModule
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from open_rl.cluster.memory import explaining_out_of_memory, limit_gpu_memory
from open_rl.cluster.ranks import gather_on_rank_zero
from open_rl.config import Config
from open_rl.model.lora import adapters_off, add_adapters, is_adapter, require_same_base
from open_rl.model.onednn import use_onednn
from open_rl.model.policy import Policy
from open_rl.model.source import ModelSource
from open_rl.model.teacher import as_teacher, open_teacher
from open_rl.model.weights import load_hf_weights, module_names
from open_rl.objective.loss import Loss
from open_rl.packing.batches import Minibatch, RankBatch, rank_batches
from open_rl.packing.packs import PackedBatch
from open_rl.run.sizing.memory import TrainerSizing
from open_rl.training.optimizer import Optimizer, learning_rate
from open_rl.training.step_runner import LogprobModel, StepRunner, TokenGaps
from open_rl.types import Episode


class GRPOTrainModule(TrainModule):
    """Trains on the batches of `rank_batches`. On several ranks, with FSDP2 or HSDP."""

    @explaining_out_of_memory()
    def __init__(
        self,
        config: Config,
        source: ModelSource,
        sizing: TrainerSizing,
        teacher: ModelSource | None = None,
    ) -> None:
        """Pass the plan's `teacher`, so that every rank loads the same commit of it."""
        super().__init__()
        self.config, self.sizing, self._loss = (
            config,
            sizing,
            Loss(
                config.objective,
                config.rollout.max_tokens,
                config.teacher.coef if config.teacher else 0.0,
            ),
        )
        self.device = torch.device(sizing.device)
        self.compute_dtype: torch.dtype = getattr(torch, sizing.precision)
        limit_gpu_memory(sizing.memory_limit)
        self._mesh = self._join_mesh() if get_world_size() > 1 else None
        self.policy = self._build(source, trained=True)
        self._frozen: dict[str, LogprobModel] = {}
        if config.objective.kl_coef:
            # Always read from the source, never from a checkpoint, so a resume cannot move it.
            start = self._without_adapters if config.lora else self._build(source, trained=False)
            self._frozen["reference_logprobs"] = start
        if config.teacher:
            teacher = teacher or open_teacher(config.teacher, source)
            with as_teacher():
                self._frozen["teacher_logprobs"] = self._build(teacher, trained=False)
        self.optimizer = Optimizer(self.policy, config.optim, sizing.offload_optimizer)
        self._passes: StepRunner
        # The step's updates. The gradient of the first is taken, and `_metrics` are its own.
        self._updates: list[Minibatch] = []
        self._metrics: dict[str, float] = {}

    def _join_mesh(self) -> DeviceMesh:
        mesh = device_mesh(self.sizing)
        for group in mesh.get_all_groups():
            group.set_timeout(timedelta(seconds=self.config.resources.timeout))
        return mesh

    def _build(self, source: ModelSource, *, trained: bool) -> Policy:
        policy, lora = Policy(source, self.compute_dtype), self.config.lora
        if lora or not trained:
            policy.to(self.compute_dtype).requires_grad_(False)
        if lora and trained:
            add_adapters(policy, lora, module_names(lora.targets))
            policy.adapter_scale = lora.alpha / lora.rank
        # Only the blocks themselves are compiled, so this precedes the checkpoint wrappers.
        if self.sizing.compile:
            policy.apply_compile()
        elif self.compute_dtype == torch.float32:
            use_onednn(policy)
        if trained and self.sizing.recomputed_layers:
            # The first ones, since by their turn the backward pass has freed all the others.
            policy.apply_activation_checkpointing(
                TransformerActivationCheckpointingMode.selected_modules,
                modules=[f"blocks.{layer}" for layer in range(self.sizing.recomputed_layers)],
            )
        if self._mesh is not None:
            policy.apply_fsdp(self._mesh, param_dtype=self.compute_dtype)
        self._load_weights(policy)
        return policy

    def _load_weights(self, policy: Policy) -> None:
        load_hf_weights(policy, self.device, self.config.seed)

    def _without_adapters(self, pack: PackedBatch, temperature: float) -> Any:
        with adapters_off(self.policy):
            return self.policy(pack, temperature)

    def on_attach(self) -> None:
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
        """The metrics of the loss, for a batch of one minibatch."""
        (whole,) = batch["minibatches"]
        passes = StepRunner(batch, self.policy, self._frozen, self._loss, self.config)
        return passes.run(whole, backward=backward)

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        self.accumulate_gradients(batch)

    @explaining_out_of_memory()
    def accumulate_gradients(self, batch: Any) -> dict[str, float]:
        """Adds the gradient of the first minibatch, and returns its metrics over all ranks.

        The others wait for `apply_gradients`, so that a callback can stop a step before any update.
        """
        objective, (first, *later) = self.config.objective, batch["minibatches"]
        if 1 + len(later) != objective.minibatches:
            raise ValueError(f"pass minibatches={objective.minibatches} to rank_batches")
        later = [minibatch for minibatch in later if minibatch.token_counts.any()]
        self._updates = [first, *later] * (objective.epochs if batch["token_counts"].any() else 1)
        self._passes = StepRunner(batch, self.policy, self._frozen, self._loss, self.config)
        # Later minibatches are scored now, before the first update changes the weights.
        for minibatch in later if objective.ratio_to == "trainer" else ():
            self._passes.score(minibatch)
        self._metrics = self._passes.run(first, backward=bool(first.token_counts.any()))
        self._metrics["tokens/trained"] = int(batch["token_counts"].sum())
        if not self.config.supervised:
            self._metrics |= self._passes.parity()
        return self._metrics

    @explaining_out_of_memory()
    def token_gaps(self, batch: RankBatch | None = None) -> TokenGaps:
        """Return the gaps of `batch` or, by default, of the tokens that this step has scored.

        The first rank gets those of all ranks.
        """
        if batch:
            passes = StepRunner(batch, self.policy, {}, self._loss, self.config)
            passes.score(*batch["minibatches"])
        else:
            passes = self._passes
        by_rank = gather_on_rank_zero(passes.token_gaps())
        return TokenGaps(*map(np.concatenate, zip(*by_rank, strict=True)))

    def optim_step(self) -> None:
        lr = learning_rate(self.config.optim, self.trainer.global_step, self.config.steps)
        for name, value in self.apply_gradients(lr).items():
            self.record_metric(name, value)

    @explaining_out_of_memory()
    def apply_gradients(self, lr: float) -> dict[str, float]:
        """Makes every update of the step, and returns the means of their metrics.

        An empty minibatch or a non-finite gradient leaves weights and optimizer as they are.
        """
        values, skipped = defaultdict(list), 0
        for number, minibatch in enumerate(self._updates):
            metrics, has_tokens = self._metrics, bool(minibatch.token_counts.any())
            if number:
                self.zero_grads()
                metrics = self._passes.run(minibatch, backward=has_tokens)
            norm = self.optimizer.step(lr) if has_tokens else 0.0
            skipped += not (has_tokens and math.isfinite(norm))
            for name, value in (metrics | {"optim/grad_norm": norm}).items():
                values[name].append(value)
        means = {name: fmean(numbers) for name, numbers in values.items()}
        return means | {"optim/lr": lr, "optim/skipped": skipped}

    @property
    def half_updated(self) -> bool:
        """Whether an error has cut an update short, so that the weights must not be saved."""
        return self.optimizer.stepping

    def zero_grads(self) -> None:
        self.optimizer.zero_grad()

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        """Of the weights that training changes."""
        state: dict[str, Any] = {"model": self.policy.state_dict()}
        if self.config.lora:
            adapters = {name: w for name, w in state["model"].items() if is_adapter(name)}
            state = {"model": adapters, "base": self.policy.base_fingerprint.clone()}
        return state if optim is False else state | {"optim": self.optimizer.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.config.lora:
            require_same_base(self.config.model, state_dict["base"], self.policy.base_fingerprint)
        self.policy.load_state_dict(state_dict["model"], strict=not self.config.lora)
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


def device_mesh(sizing: TrainerSizing) -> DeviceMesh:
    ranks = get_world_size()
    shards = sizing.shard_degree or ranks
    shape = {MeshDimName.dp_replicate: ranks // shards, MeshDimName.dp_shard: shards}
    shape = {MeshDimName.dp: ranks} if shards == ranks else shape
    return init_device_mesh(sizing.device, tuple(shape.values()), mesh_dim_names=tuple(shape))
