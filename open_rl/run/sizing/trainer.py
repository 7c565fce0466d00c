"""The ways in which a trainer can trade speed for memory, and the choice among them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from open_rl.cluster.gpus import require_usable_gpus
from open_rl.cluster.placement import require_complete_replicas
from open_rl.config import ResourcesConfig
from open_rl.errors import ConfigError
from open_rl.model.constants import BUCKET_BYTES
from open_rl.packing.bin_packing import PACK_COST_TOKENS
from open_rl.packing.packs import TILE
from open_rl.run.plan import Plan
from open_rl.run.sizing.memory import (
    GIB,
    OWN_SHARE,
    Gpu,
    TrainerSizing,
    moment_bytes,
    outside_allocator,
    state_bytes,
    trainer_bytes,
)

_GPU_PACK_LENGTHS = (16384, 8192, 4096, 2048)
# Each node keeps a whole copy of the model while that takes no more of its GPUs than this.
_REPLICA_SHARE = 0.25
# Adam's moments leave the GPU only if they take no more of the host's free memory than this.
_OFFLOAD_SHARE = 0.75
# A bucket of weights takes no more of a small GPU than this.
_BUCKET_SHARE = 1 / 64


def size_trainer(plan: Plan) -> TrainerSizing:
    """For one rank that has this machine to itself. It takes a GPU unless the config wants none."""
    on_gpu = plan.config.resources.gpus_per_node != 0 and torch.cuda.device_count()
    resources = ResourcesConfig(gpus_per_node=1 if on_gpu else 0)
    plan = replace(plan, config=plan.config.model_copy(update={"resources": resources}))
    require_usable_gpus(plan.config)
    gpu = Gpu.first() if on_gpu else None
    return alone_on(gpu, plan, trainer_options(plan, [0], gpu))


def trainer_options(plan: Plan, rank_nodes: Sequence[int], gpu: Gpu | None) -> list[TrainerSizing]:
    """Fastest first."""
    chosen, ranks = plan.config.trainer, max(1, len(rank_nodes))
    if chosen.compile and not gpu:
        raise ConfigError("trainer.compile: needs a GPU, since FlexAttention trains only there")
    precision = chosen.precision or ("bfloat16" if gpu else "float32")
    compiled = gpu is not None and chosen.compile is not False
    shards = plan.config.resources.shard_degree if plan.train else 1
    if shards is None:
        local = rank_nodes.count(0)
        small = gpu and state_bytes(plan, precision) / local <= _REPLICA_SHARE * gpu.total_bytes
        shards = local if small and ranks % local == 0 else ranks
    require_complete_replicas(shards, ranks)
    sampled = plan.train and not plan.config.supervised
    prompt = round(fmean(len(task.prompt_ids) for task in plan.train)) if sampled else 0
    preferred = [TrainerSizing.pack_length]
    if gpu:
        preferred = [max(_GPU_PACK_LENGTHS[0], 3 * prompt), *_GPU_PACK_LENGTHS]
    layers, recompute = plan.model.config.num_hidden_layers, chosen.activation_checkpointing
    offloads = [bool(chosen.offload_optimizer)]
    has_room = gpu and moment_bytes(plan) <= _OFFLOAD_SHARE * gpu.host_bytes
    if chosen.offload_optimizer is None and ranks == 1 and has_room:
        offloads.append(True)
    device, bucket = "cpu", BUCKET_BYTES
    if gpu:
        device, bucket = "cuda", min(BUCKET_BYTES, int(_BUCKET_SHARE * gpu.total_bytes))
    options = [
        TrainerSizing(device, precision, compiled, count, length, shards, offload, bucket)
        for length in _pack_lengths(plan, preferred, ranks, compiled)
        for count in (range(layers + 1) if recompute is None else [layers * recompute])
        for offload in offloads
    ]

    def slowness(option: TrainerSizing) -> tuple[bool, float]:
        """A recomputed layer runs a third longer, and each pack repeats about one prompt."""
        work = (option.pack_length + PACK_COST_TOKENS) * (3 + option.recomputed_layers / layers)
        return option.offload_optimizer, work / max(1, option.pack_length - prompt)

    return sorted(options, key=slowness)


def alone_on(gpu: Gpu | None, plan: Plan, options: list[TrainerSizing]) -> TrainerSizing:
    if gpu is None:
        return options[0]
    needed = {option: trainer_bytes(plan, option) + outside_allocator(True) for option in options}
    least = min(options, key=needed.__getitem__)
    if needed[least] > gpu.free_bytes and not plan.config.trainer.pack_length:
        raise ConfigError(
            f"{plan.model.name} needs about {needed[least] / GIB:.0f} GiB, and the GPU has "
            f"{gpu.free_bytes / GIB:.0f} GiB free. Use more GPUs or optim.name=sgd; or set "
            "trainer.pack_length to try in spite of this estimate"
        )
    return next((o for o in options if needed[o] <= OWN_SHARE * gpu.free_bytes), least)


def _pack_lengths(plan: Plan, preferred: Sequence[int], ranks: int, whole_tiles: bool) -> list[int]:
    """Lengths to try, best first: room for the longest episode, and at most a rank's share."""
    rollout, chosen = plan.config.rollout, plan.config.trainer.pack_length
    episode = plan.longest_trained
    step = rollout.prompts_per_step * (
        episode + (rollout.samples_per_prompt - 1) * rollout.max_tokens
    )
    if plan.config.supervised:
        step = plan.config.sft.conversations_per_step * episode
    parts = ranks * plan.config.objective.minibatches
    share = step if parts == 1 else step // parts + episode
    lengths = [chosen] if chosen else [max(episode, min(length, share)) for length in preferred]
    return [TILE * math.ceil(length / TILE) if whole_tiles else length for length in lengths]
