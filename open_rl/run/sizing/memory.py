"""Estimates of the memory that a model takes to train and to sample from."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from open_rl.config import Precision
from open_rl.model.constants import BUCKET_BYTES, GPU_CHUNK_VOCAB
from open_rl.model.source import ModelSource
from open_rl.run.plan import Plan

GIB = 2**30
# Outside torch's allocator: the kernels that a rank loads, and on several GPUs, NCCL's buffers.
_KERNEL_BYTES, _NCCL_BYTES = GIB // 4, GIB
# The allocator reserves more than is in use, since a freed block rarely fits the next request.
# These shares, of the passes' memory and of the weights', cover its peaks from 135M to 7B.
_PASS_MARGIN, _STATE_MARGIN = 1.05, 1.01
_WORKSPACE_BYTES = 3 * GIB // 16
# Of a GPU of its own, an actor or a rank leaves the rest for what the estimates miss.
OWN_SHARE = 0.9


@dataclass(frozen=True)
class Gpu:
    free_bytes: int
    total_bytes: int
    # Free on its machine.
    host_bytes: int = 0

    @classmethod
    def first(cls) -> "Gpu":
        return cls(*torch.cuda.mem_get_info(0), free_host_bytes())


@dataclass(frozen=True)
class TrainerSizing:
    device: str = "cpu"
    precision: Precision = "float32"
    compile: bool = False
    # How many layers keep only their input for the backward pass.
    recomputed_layers: int = 0
    pack_length: int = 2048
    # How many ranks share one copy of the model; by default, all.
    shard_degree: int | None = None
    offload_optimizer: bool = False
    # Weights go to the actors in buckets of this size, or of one layer if that is larger.
    bucket_bytes: int = BUCKET_BYTES
    # The most that the first rank's allocator may hold, if a sampler shares its GPU.
    memory_limit: int | None = None


def free_host_bytes() -> int:
    """Within the limit of a Slurm job or a container."""
    limits = [psutil.virtual_memory().available]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20 or limits[0])
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def width_of(precision: Precision) -> int:
    return getattr(torch, precision).itemsize


def _projections(model: ModelSource) -> dict[str, int]:
    """The side of each that is not the hidden size."""
    config = model.config
    return {
        **dict.fromkeys(("q_proj", "o_proj"), config.num_attention_heads * model.head_dim),
        **dict.fromkeys(("k_proj", "v_proj"), config.num_key_value_heads * model.head_dim),
        **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), config.intermediate_size),
    }


def _layer_count(model: ModelSource) -> int:
    return model.config.hidden_size * sum(_projections(model).values())


def parameter_count(model: ModelSource) -> int:
    """Of the matrices, which are all that matters for memory."""
    config, layer = model.config, _layer_count(model)
    tables = 1 if config.tie_word_embeddings else 2
    return config.num_hidden_layers * layer + tables * config.vocab_size * config.hidden_size


def cached_token_bytes(model: ModelSource, precision: Precision, tensor_parallel: int) -> int:
    """On one GPU. With more GPUs than KV heads, each holds one whole head."""
    heads = max(1, model.config.num_key_value_heads // tensor_parallel)
    return 2 * len(model.layer_types) * heads * model.head_dim * width_of(precision)


def trained_count(plan: Plan) -> int:
    """Of the parameters that have gradients."""
    if not (lora := plan.config.lora):
        return parameter_count(plan.model)
    sizes = _projections(plan.model)
    sides = sum(plan.model.config.hidden_size + sizes[name] for name in set(lora.targets))
    return plan.model.config.num_hidden_layers * lora.rank * sides


def moment_bytes(plan: Plan) -> int:
    return 8 * trained_count(plan) if plan.config.optim.name == "adamw" else 0


def state_bytes(plan: Plan, precision: Precision) -> int:
    """Float32 weights and gradients, Adam's two moments, and the models that are frozen."""
    # The base under adapters is also the KL reference.
    frozen = parameter_count(plan.model) * bool(plan.config.lora or plan.config.objective.kl_coef)
    frozen += parameter_count(plan.teacher) if plan.teacher else 0
    trained = 8 * trained_count(plan) + moment_bytes(plan)
    return trained + width_of(precision) * frozen if plan.train else 0


def outside_allocator(uses_nccl: bool) -> int:
    """Return what a rank takes beyond `trainer_bytes`. `Gpu.free_bytes` leaves out its context."""
    return _KERNEL_BYTES + _NCCL_BYTES * uses_nccl


def largest_bucket(plan: Plan, sizing: TrainerSizing) -> int:
    """Return the most bytes of weights that are sent at once. No layer or table is split."""
    config, width = plan.model.config, width_of(sizing.precision)
    whole = width * max(config.vocab_size * config.hidden_size, _layer_count(plan.model))
    return min(max(sizing.bucket_bytes, whole), width * parameter_count(plan.model))


def trainer_bytes(plan: Plan, sizing: TrainerSizing) -> int:
    """Return the peak that one rank's allocator reserves; 0 for a plan that only evaluates."""
    if not plan.train:
        return 0
    model, config, width = plan.model, plan.model.config, width_of(sizing.precision)
    # What one block keeps of one token for its backward pass.
    heads = 3 * (config.num_attention_heads + config.num_key_value_heads) * model.head_dim
    block = width * (4 * config.hidden_size + 3 * config.intermediate_size + heads)
    block *= 1 if sizing.compile else 2
    recomputed, layers = sizing.recomputed_layers, config.num_hidden_layers
    # A backward pass takes a block's room again, and a block that is recomputed takes two. One
    # more is lost to the gaps between what the blocks keep.
    kept = layers - recomputed
    per_token = (max(kept, 1) + 2) * block + recomputed * width * config.hidden_size
    per_token += GPU_CHUNK_VOCAB * (6 if sizing.compile else 20)
    passes = sizing.pack_length * per_token
    table, shards = config.vocab_size * config.hidden_size, sizing.shard_degree or 1
    if not plan.config.lora:  # Each pack makes new gradients of the head and of the embeddings.
        passes += 4 * table * (1 + config.tie_word_embeddings)
    if shards > 1:  # FSDP gathers the tables and two blocks, and reduces gradients in float32.
        passes += 2 * (width + 4) * _layer_count(model) + 2 * width * table
    else:  # Each block keeps its weights as they were cast for the forward pass.
        passes += width * trained_count(plan) * kept // layers
    # A bucket of weights is gathered between steps, in the room of the passes, and then copied.
    bucket = 0 if plan.config.supervised else largest_bucket(plan, sizing)
    state = state_bytes(plan, sizing.precision) - sizing.offload_optimizer * moment_bytes(plan)
    with_margins = _STATE_MARGIN * state / shards + _PASS_MARGIN * max(passes, bucket)
    return int(with_margins) + bucket + _WORKSPACE_BYTES
