"""Builds a model for training or for scoring: with adapters, compiled, sharded and loaded."""

import os
from dataclasses import replace
from datetime import timedelta

import torch
from olmo_core.distributed.parallel import DataParallelType, MeshDimName
from olmo_core.distributed.utils import get_world_size
from olmo_core.nn.transformer import TransformerActivationCheckpointingMode
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from open_rl.errors import ConfigError
from open_rl.model.lora import add_adapters
from open_rl.model.onednn import use_onednn
from open_rl.model.policy import Policy
from open_rl.model.source import ModelSource
from open_rl.model.weights import load_hf_weights, module_names
from open_rl.training.config import GRPOTrainModuleConfig
from open_rl.training.sizing import TrainerSizing


class ModelBuilder:
    """Builds models over all ranks. Its `sizing` is the given one, as `dp_config` changes it."""

    def __init__(self, config: GRPOTrainModuleConfig, sizing: TrainerSizing) -> None:
        ranks = get_world_size()
        if ranks < int(os.environ.get("WORLD_SIZE", 1)):
            raise ConfigError("under torchrun, first call olmo_core's prepare_training_environment")
        if dp := config.dp_config:
            shards = 1 if dp.name == DataParallelType.ddp else ranks
            if dp.name == DataParallelType.hsdp:
                _, shards = dp.get_replicate_and_shard_degree(ranks)
            precision = dp.param_dtype.value if dp.param_dtype else sizing.precision
            if precision not in ("float32", "bfloat16"):
                raise ConfigError(f"dp_config.param_dtype: {precision} is not float32 or bfloat16")
            sizing = replace(sizing, shard_degree=shards, precision=precision)
        self.sizing, self._config = sizing, config
        self._mesh = self._join_mesh() if ranks > 1 else None

    def build(self, source: ModelSource, *, trained: bool) -> Policy:
        dtype, lora = getattr(torch, self.sizing.precision), self._config.lora
        policy = Policy(source, dtype)
        if lora or not trained:
            policy.to(dtype).requires_grad_(False)
        if lora and trained:
            add_adapters(policy, lora, module_names(lora.targets))
            policy.adapter_scale = lora.alpha / lora.rank
        # Only the blocks themselves are compiled, so this precedes the checkpoint wrappers.
        if self.sizing.compile:
            policy.apply_compile()
        elif dtype == torch.float32:
            use_onednn(policy)
        if trained and self.sizing.recomputed_layers:
            # The first layers are recomputed, since the backward pass reaches them last.
            policy.apply_activation_checkpointing(
                TransformerActivationCheckpointingMode.selected_modules,
                modules=[f"blocks.{layer}" for layer in range(self.sizing.recomputed_layers)],
            )
        if self._mesh is not None:
            dp = self._config.dp_config
            policy.apply_fsdp(self._mesh, dtype, dp.reduce_dtype.as_pt() if dp else torch.float32)
        self._load_weights(policy)
        return policy

    def _load_weights(self, policy: Policy) -> None:
        load_hf_weights(policy, torch.device(self.sizing.device), self._config.seed)

    def _join_mesh(self) -> DeviceMesh:
        mesh = self._new_mesh()
        for group in mesh.get_all_groups():
            group.set_timeout(timedelta(seconds=self._config.timeout))
        return mesh

    def _new_mesh(self) -> DeviceMesh:
        """Return a mesh of shape [ranks] for FSDP, or [replicas, shards] for HSDP."""
        ranks = get_world_size()
        shards = self.sizing.shard_degree or ranks
        shape = {MeshDimName.dp_replicate: ranks // shards, MeshDimName.dp_shard: shards}
        shape = {MeshDimName.dp: ranks} if shards == ranks else shape
        sizes, names = tuple(shape.values()), tuple(shape)
        return init_device_mesh(self.sizing.device, sizes, mesh_dim_names=names)
