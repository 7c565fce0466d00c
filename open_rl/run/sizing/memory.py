"""Estimates of the memory that a model takes to train and to sample from."""

from dataclasses import dataclass

import torch

from open_rl.cluster.memory import GIB, free_host_bytes
from open_rl.config import Precision
from open_rl.model.constants import GPU_CHUNK_VOCAB
from open_rl.model.source import ModelSource
from open_rl.run.spec import RunSpec
from open_rl.training.sizing import TrainerSizing

# These are outside torch's allocator: the kernels that a rank loads, and NCCL's buffers.
_KERNEL_BYTES, _NCCL_BYTES = GIB // 4, GIB
# The allocator reserves more than is in use, since a freed block rarely fits the next request.
# These factors on activations and on weights cover its peaks for models from 135M to 7B.
_PASS_MARGIN, _STATE_MARGIN = 1.05, 1.01
_WORKSPACE_BYTES = 3 * GIB // 16
# An actor or a rank with its own GPU plans for this share, in case the estimates miss something.
OWN_SHARE = 0.9


@dataclass(frozen=True)
class Gpu:
    """The memory of one GPU, which stands for each of a run's GPUs."""

    free_bytes: int
    total_bytes: int
    # This much memory is free on the GPU's host.
    host_bytes: int = 0

    @classmethod
    def first(cls) -> "Gpu":
        return cls(*torch.cuda.mem_get_info(0), free_host_bytes())


def width_of(precision: Precision) -> int:
    return getattr(torch, precision).itemsize


def _projections(model: ModelSource) -> dict[str, int]:
    """Return, for each projection of a layer, the dimension that is not the hidden size."""
    config = model.config
    return {
        **dict.fromkeys(("q_proj", "o_proj"), config.num_attention_heads * model.head_dim),
        **dict.fromkeys(("k_proj", "v_proj"), config.num_key_value_heads * model.head_dim),
        **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), config.intermediate_size),
    }


def _layer_parameters(model: ModelSource) -> int:
    return model.config.hidden_size * sum(_projections(model).values())


def parameter_count(model: ModelSource) -> int:
    """Count the parameters of the matrices, since norms and biases do not matter for memory."""
    config, layer = model.config, _layer_parameters(model)
    tables = 1 if config.tie_word_embeddings else 2
    return config.num_hidden_layers * layer + tables * config.vocab_size * config.hidden_size


def cached_token_bytes(model: ModelSource, precision: Precision, tensor_parallel: int) -> int:
    """Return one token's KV cache on one GPU. Each GPU holds at least one whole KV head."""
    heads = max(1, model.config.num_key_value_heads // tensor_parallel)
    return 2 * len(model.layer_types) * heads * model.head_dim * width_of(precision)


def trained_count(spec: RunSpec) -> int:
    """Count the parameters that have gradients."""
    if not (lora := spec.config.lora):
        return parameter_count(spec.model)
    sizes = _projections(spec.model)
    sides = sum(spec.model.config.hidden_size + sizes[name] for name in set(lora.targets))
    return spec.model.config.num_hidden_layers * lora.rank * sides


def moment_bytes(spec: RunSpec) -> int:
    return 8 * trained_count(spec) if spec.config.optim.name == "adamw" else 0


def state_bytes(spec: RunSpec, precision: Precision) -> int:
    """Return the bytes of float32 weights, gradients, Adam's moments and any frozen models."""
    # The base under adapters is also the KL reference.
    frozen = parameter_count(spec.model) * bool(spec.config.lora or spec.config.objective.kl_coef)
    frozen += parameter_count(spec.teacher) if spec.teacher else 0
    trained = 8 * trained_count(spec) + moment_bytes(spec)
    return trained + width_of(precision) * frozen if spec.train_tasks else 0


def outside_allocator(uses_nccl: bool) -> int:
    """Return what a rank takes beyond `trainer_bytes`. `Gpu.free_bytes` leaves out its context."""
    return _KERNEL_BYTES + _NCCL_BYTES * uses_nccl


def largest_bucket(spec: RunSpec, sizing: TrainerSizing) -> int:
    """Return the most bytes of weights that are sent at once. No layer or table is split."""
    config, width = spec.model.config, width_of(sizing.precision)
    whole = width * max(config.vocab_size * config.hidden_size, _layer_parameters(spec.model))
    return min(max(sizing.bucket_bytes, whole), width * parameter_count(spec.model))


def trainer_bytes(spec: RunSpec, sizing: TrainerSizing) -> int:
    """Return the peak that one rank's allocator reserves; it is 0 if nothing is trained."""
    if not spec.train_tasks:
        return 0
    model, config, width = spec.model, spec.model.config, width_of(sizing.precision)
    # One block keeps this many bytes of each token for its backward pass.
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
    if not spec.config.lora:  # Each pack makes new gradients of the head and of the embeddings.
        passes += 4 * table * (1 + config.tie_word_embeddings)
    if shards > 1:  # FSDP gathers the tables and two blocks, and reduces gradients in float32.
        passes += 2 * (width + 4) * _layer_parameters(model) + 2 * width * table
    else:  # Each block keeps its weights as they were cast for the forward pass.
        passes += width * trained_count(spec) * kept // layers
    # A bucket of weights is gathered between steps, in the room of the passes, and then copied.
    bucket = largest_bucket(spec, sizing) if spec.config.sampler else 0
    state = state_bytes(spec, sizing.precision) - sizing.offload_optimizer * moment_bytes(spec)
    with_margins = _STATE_MARGIN * state / shards + _PASS_MARGIN * max(passes, bucket)
    return int(with_margins) + bucket + _WORKSPACE_BYTES
