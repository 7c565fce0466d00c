"""The train module: one forward and one backward pass over each pack, then one update."""

import math
from collections import defaultdict
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.distributed.parallel import MeshDimName
from olmo_core.distributed.utils import get_world_size, is_distributed
from olmo_core.nn.transformer import TransformerActivationCheckpointingMode
from olmo_core.train.train_module import EvalBatchSpec, TrainModule
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule

from open_rl.batch import rank_batches
from open_rl.config import Config
from open_rl.episode import Episode
from open_rl.model.attention import to_device
from open_rl.model.onednn import use_onednn
from open_rl.model.policy import Policy
from open_rl.model.source import ModelSource
from open_rl.model.weights import load_hf_weights
from open_rl.objective.loss import episode_weights, token_losses
from open_rl.packing import PackedBatch
from open_rl.sizing.memory import TrainerSizing
from open_rl.train.optimizer import Optimizer, learning_rate


class TokenGaps(NamedTuple):
    """The trainer's logprob less the sampler's, for each target of one pack."""

    gaps: torch.Tensor
    positions: np.ndarray


class GRPOTrainModule(TrainModule):
    """Trains on the batches of `rank_batches`. On several ranks, with FSDP2 or HSDP."""

    def __init__(self, config: Config, source: ModelSource, sizing: TrainerSizing) -> None:
        super().__init__()
        self.config, self.sizing = config, sizing
        self.device = torch.device(sizing.device)
        self.compute_dtype: torch.dtype = getattr(torch, sizing.precision)
        self._mesh = _mesh(sizing, config.resources.timeout) if get_world_size() > 1 else None
        self.policy = self._build(source, trained=True)
        # Always read from the source, never from a checkpoint, so a resume cannot move it.
        self.reference = self._build(source, trained=False) if config.objective.kl_coef else None
        self.optimizer = Optimizer(self.policy, config.optim, sizing.offload_optimizer)
        self.token_gaps: list[TokenGaps] = []
        self._trained_tokens = 0

    def _build(self, source: ModelSource, *, trained: bool) -> Policy:
        policy = Policy(source, self.compute_dtype)
        # Before the checkpoint wrappers go on: compiling one with FSDP's hooks inside it would
        # fall back to eager mode, where FlexAttention holds every score at once.
        if self.sizing.compile:
            policy.apply_compile()
        elif self.compute_dtype == torch.float32:
            use_onednn(policy)
        if not trained:
            policy.to(self.compute_dtype).requires_grad_(False)
        elif self.sizing.recomputed_layers:
            # The first ones, since by their turn the backward pass has freed all the others.
            policy.apply_activation_checkpointing(
                TransformerActivationCheckpointingMode.selected_modules,
                modules=[f"blocks.{layer}" for layer in range(self.sizing.recomputed_layers)],
            )
        if self._mesh is not None:
            policy.apply_fsdp(self._mesh, param_dtype=self.compute_dtype)
        load_hf_weights(policy, self.device)
        return policy

    def on_attach(self) -> None:
        """Compiles while the actors start."""
        if self.sizing.compile:
            length = self.sizing.pack_length
            full = Episode(np.zeros(1), np.zeros(length - 1), np.zeros(length - 1))
            self.measure(rank_batches([full], [0.0], length)[0], backward=True)
            self.zero_grads()
            torch.cuda.empty_cache()  # An actor on this GPU may not have taken its share yet.

    def train_batch(self, batch: dict[str, Any], dry_run: bool = False) -> None:
        for name, value in self.accumulate_gradients(batch).items():
            self.record_metric(name, value)

    def accumulate_gradients(self, batch: Any) -> dict[str, float]:
        """Adds the gradient of the step's loss, and returns its metrics over all ranks."""
        self._trained_tokens = int(batch["token_counts"].sum())
        metrics = self.measure(batch, backward=self._trained_tokens > 0)
        return metrics | {"tokens/trained": self._trained_tokens}

    def measure(self, batch: Any, *, backward: bool = False) -> dict[str, float]:
        self.token_gaps = []
        weights = episode_weights(batch["token_counts"], self.config.objective.normaliser)
        # Indexed by response mask, whose 0 is no episode.
        lookup = np.pad(np.stack([batch["advantages"], weights], axis=1), ((1, 0), (0, 0)))
        sums: dict[str, Any] = defaultdict(float)
        for number, pack in enumerate(batch["packs"], 1):
            if isinstance(self.policy, FSDPModule):  # Replicas need to agree only once a step.
                self.policy.set_requires_all_reduce(number == len(batch["packs"]))
            with torch.set_grad_enabled(backward):
                for name, value in self._train_pack(pack, lookup).items():
                    sums[name] += value
        return self._pool(sums) if sums else {"loss/total": 0.0}

    def _train_pack(self, pack: PackedBatch, lookup: np.ndarray) -> dict[str, torch.Tensor]:
        targets, temperature = pack.targets, self.config.temperature
        reference = None
        if self.reference is not None:
            with torch.no_grad():
                reference, _ = self.reference(pack, temperature)
        logprobs, entropy = self.policy(pack, temperature)
        per_token = to_device(lookup[pack.response_masks[targets]], self.device)
        advantages, weights = per_token.to(logprobs.dtype).unbind(1)
        sampled = to_device(pack.logprobs[targets], self.device)
        losses = token_losses(self.config.objective, logprobs, sampled, advantages, reference)
        sums = {name: (value * weights).sum() for name, value in losses.items()}
        if torch.is_grad_enabled():
            # The weights already cover the whole step, so undo FSDP's mean over ranks.
            (sums["total"] * get_world_size()).backward()
        sums["entropy"] = (entropy * weights).sum()
        self.token_gaps.append(TokenGaps(logprobs.detach() - sampled, pack.position_ids[targets]))
        return {f"loss/{name}": value.detach() for name, value in sums.items()}

    def _pool(self, sums: dict[str, torch.Tensor]) -> dict[str, float]:
        """One collective and one copy to the host, of sums and counts, never of means."""
        gaps = torch.cat([pack.gaps for pack in self.token_gaps]).abs()
        worst = torch.cat([gaps, gaps.new_zeros(1)]).max()
        row = torch.stack([*sums.values(), gaps.sum(), gaps.new_full((), len(gaps)), worst])
        rows = (
            [torch.empty_like(row) for _ in range(get_world_size())] if is_distributed() else [row]
        )
        if is_distributed():
            dist.all_gather(rows, row)
        by_rank = torch.stack(rows).cpu().double().numpy()
        *totals, gap_sum, gap_count, _ = by_rank.sum(0).tolist()
        parity = {
            "parity/logprob_gap_mean": gap_sum / gap_count,
            "parity/logprob_gap_max": float(by_rank[:, -1].max()),
        }
        return dict(zip(sums, totals, strict=True)) | ({} if self.config.supervised else parity)

    def optim_step(self) -> None:
        lr = learning_rate(self.config.optim, self.trainer.global_step, self.config.steps)
        for name, value in self.apply_gradients(lr).items():
            self.record_metric(name, value)

    def apply_gradients(self, lr: float) -> dict[str, float]:
        """An empty batch or a non-finite gradient leaves weights and optimizer as they are."""
        norm = self.optimizer.step(lr) if self._trained_tokens else 0.0
        skipped = not (self._trained_tokens and math.isfinite(norm))
        return {"optim/lr": lr, "optim/grad_norm": norm, "optim/skipped": float(skipped)}

    def zero_grads(self) -> None:
        self.optimizer.zero_grad()

    def state_dict(self, *, optim: bool | None = None) -> dict[str, Any]:
        state = {"model": self.policy.state_dict()}
        return state if optim is False else state | {"optim": self.optimizer.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.policy.load_state_dict(state_dict["model"])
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


def _mesh(sizing: TrainerSizing, timeout: float) -> DeviceMesh:
    ranks = get_world_size()
    shards = sizing.shard_degree or ranks
    shape = {MeshDimName.dp_replicate: ranks // shards, MeshDimName.dp_shard: shards}
    shape = {MeshDimName.dp: ranks} if shards == ranks else shape
    mesh = init_device_mesh(sizing.device, tuple(shape.values()), mesh_dim_names=tuple(shape))
    for group in mesh.get_all_groups():
        group.set_timeout(timedelta(seconds=timeout))
    return mesh
