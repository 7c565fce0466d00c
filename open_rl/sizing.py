"""Fills in the settings that depend on the hardware, and splits a GPU between its two users."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from open_rl.config import Precision
from open_rl.errors import ConfigError
from open_rl.model import GPU_CHUNK_LOGITS, TILE
from open_rl.model.source import ModelSource
from open_rl.plan import Plan

GIB = 2**30
_GPU_PACK_LENGTHS = (16384, 8192, 4096, 2048)
_CPU_PACK_LENGTH = 2048
_CPU_KV_CACHE = 2 * GIB
# CUDA contexts, workspaces and, for vLLM, its graphs and the logits of its sampler.
_TRAINER_OVERHEAD = 2 * GIB
_VLLM_OVERHEAD = 4 * GIB
# Activations are recomputed once keeping them would leave the KV cache less than this share.
_WANTED_KV_SHARE = 0.35


@dataclass(frozen=True)
class Gpu:
    free_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class TrainerSizing:
    device: str = "cpu"
    precision: Precision = "float32"
    compile: bool = False
    activation_checkpointing: bool = False
    pack_length: int = _CPU_PACK_LENGTH


@dataclass(frozen=True)
class Sizing:
    trainer: TrainerSizing
    backend: str
    max_sequence_length: int
    max_requests: int
    kv_cache_bytes: int
    kv_cache_tokens: int
    # Of vLLM's weights and cache. It refuses to start unless this much of the GPU is free.
    actor_gpu_share: float


def size_run(plan: Plan, ranks: int = 1) -> Sizing:
    gpu = Gpu(*torch.cuda.mem_get_info()) if torch.cuda.is_available() else None
    sizing = size_for(plan, ranks, gpu)
    if gpu is None:
        require_host_memory(plan, sizing, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if sizing.backend == "vllm" and not find_spec("vllm"):
        raise ConfigError(
            'actor.backend: vLLM is not installed. Run `pip install ".[vllm]"` in the checkout, '
            "or set actor.backend=embedded, which is far slower on a GPU"
        )
    return sizing


def size_for(plan: Plan, ranks: int, gpu: Gpu | None) -> Sizing:
    config, model = plan.config, plan.model
    precision = config.trainer.precision or ("bfloat16" if gpu else "float32")
    width = getattr(torch, precision).itemsize
    if config.trainer.compile and not gpu:
        raise ConfigError("trainer.compile: needs a GPU, since FlexAttention trains only there")
    compiled = gpu is not None and config.trainer.compile is not False
    longest = max(plan.longest_trained, plan.longest_evaluated)
    step_requests = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    requests = config.actor.max_requests or (512 if gpu else max(64, step_requests))
    token_bytes = (
        2 * len(model.layer_types) * model.config.num_key_value_heads * model.head_dim * width
    )
    # vLLM rounds each sequence up to whole blocks, and keeps one block for itself.
    one_sequence = (longest + 2 * TILE) * token_bytes
    useful = requests * one_sequence
    chosen = config.actor.kv_cache_gib and int(config.actor.kv_cache_gib * GIB)
    if chosen and chosen < one_sequence:
        raise ConfigError(f"actor.kv_cache_gib: one sequence needs {one_sequence / GIB:.3g} GiB")

    lengths = _pack_lengths(plan, _GPU_PACK_LENGTHS if gpu else [_CPU_PACK_LENGTH], compiled)
    recompute = config.trainer.activation_checkpointing
    options = [
        TrainerSizing("cuda" if gpu else "cpu", precision, compiled, checkpointing, length)
        for length in lengths
        for checkpointing in ([False, True] if recompute is None else [recompute])
    ]
    if config.supervised:
        return Sizing(_alone_on(gpu, plan, options, ranks), "none", longest, 0, 0, 0, 0.0)
    trainer, cache, share = options[0], chosen or min(useful, max(_CPU_KV_CACHE, one_sequence)), 0.0
    if gpu:
        actor_bytes = parameter_count(model) * width + _VLLM_OVERHEAD
        left = {o: gpu.free_bytes - actor_bytes - trainer_bytes(plan, o, ranks) for o in options}
        wanted = chosen or min(useful, _WANTED_KV_SHARE * gpu.total_bytes)
        trainer = next(
            (o for o in options if left[o] >= wanted), max(options, key=left.__getitem__)
        )
        cache = chosen or min(useful, left[trainer])
        if cache < one_sequence:
            raise ConfigError(
                f"{model.name} and its actor need about "
                f"{(gpu.free_bytes - left[trainer] + one_sequence) / GIB:.0f} GiB, and the GPU has "
                f"{gpu.free_bytes / GIB:.0f} GiB free. Use more GPUs, a lower rollout.max_tokens "
                "or optim.name=sgd; or set actor.kv_cache_gib to try in spite of this estimate"
            )
        share = (actor_bytes - _VLLM_OVERHEAD + cache) / gpu.total_bytes
    backend = config.actor.backend or ("vllm" if gpu else "embedded")
    return Sizing(trainer, backend, longest, requests, int(cache), int(cache // token_bytes), share)


def _alone_on(
    gpu: Gpu | None, plan: Plan, options: list[TrainerSizing], ranks: int
) -> TrainerSizing:
    needed = {option: trainer_bytes(plan, option, ranks) for option in options}
    fitting = [option for option in options if not gpu or needed[option] <= gpu.free_bytes]
    if gpu and not (fitting or plan.config.trainer.pack_length):
        raise ConfigError(
            f"{plan.model.name} needs about {min(needed.values()) / GIB:.0f} GiB, and the GPU has "
            f"{gpu.free_bytes / GIB:.0f} GiB free. Use more GPUs or optim.name=sgd; or set "
            "trainer.pack_length to try in spite of this estimate"
        )
    return (fitting or options[-1:])[0]


def require_host_memory(plan: Plan, sizing: Sizing, memory: int) -> None:
    """Past this lower bound, the kernel would kill the run with no word of why."""
    width = getattr(torch, sizing.trainer.precision).itemsize
    sampler = 0 if plan.config.supervised else width
    needed = parameter_count(plan.model) * (sampler + _state_bytes_per_parameter(plan, width))
    if needed > memory:
        raise ConfigError(
            f"{plan.model.name} would need over {needed / GIB:.0f} GiB, and this machine "
            f"has {memory / GIB:.0f} GiB and no GPU. Use a smaller model or optim.name=sgd"
        )


def _state_bytes_per_parameter(plan: Plan, width: int) -> int:
    """Float32 weights and gradients, Adam's two moments, and the KL reference."""
    adam, reference = plan.config.optim.name == "adamw", plan.config.objective.kl_coef > 0
    return 8 + 8 * adam + width * reference if plan.train else 0


def _pack_lengths(plan: Plan, preferred: Sequence[int], whole_tiles: bool) -> list[int]:
    """Lengths to try, best first: room for the longest episode, and no more than a step's worth."""
    rollout, chosen = plan.config.rollout, plan.config.trainer.pack_length
    episode = plan.longest_trained
    step = rollout.prompts_per_step * (
        episode + (rollout.samples_per_prompt - 1) * rollout.max_tokens
    )
    if plan.config.supervised:
        step = plan.config.sft.conversations_per_step * episode
    lengths = [chosen] if chosen else [max(episode, min(length, step)) for length in preferred]
    return [TILE * math.ceil(length / TILE) if whole_tiles else length for length in lengths]


def parameter_count(model: ModelSource) -> int:
    """Of the matrices, which are all that matters for memory."""
    config = model.config
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * model.head_dim
    layer = config.hidden_size * (heads + 3 * config.intermediate_size)
    tables = 1 if config.tie_word_embeddings else 2
    return config.num_hidden_layers * layer + tables * config.vocab_size * config.hidden_size


def trainer_bytes(plan: Plan, sizing: TrainerSizing, ranks: int) -> int:
    """An estimate of one rank's peak memory; 0 for a plan that only evaluates."""
    if not plan.train:
        return 0
    model, config = plan.model, plan.model.config
    width, parameters = getattr(torch, sizing.precision).itemsize, parameter_count(model)
    # What one block keeps of one token for its backward pass.
    heads = 3 * (config.num_attention_heads + config.num_key_value_heads) * model.head_dim
    block = width * (4 * config.hidden_size + 3 * config.intermediate_size + heads)
    block *= 1 if sizing.compile else 2
    layers = config.num_hidden_layers
    if sizing.activation_checkpointing:
        activations = sizing.pack_length * (2 * block + layers * width * config.hidden_size)
    else:
        activations = sizing.pack_length * (layers + 1) * block + width * parameters
    head = (
        GPU_CHUNK_LOGITS * (6 if sizing.compile else 20)
        + 10 * config.vocab_size * config.hidden_size
    )
    # A whole copy for the actor is made between steps, in the room that activations leave.
    transient = max(activations + head, width * parameters)
    return (
        parameters * _state_bytes_per_parameter(plan, width) // ranks
        + transient
        + _TRAINER_OVERHEAD
    )
