"""Lists the ways in which a trainer can trade speed for memory, and chooses among them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from open_rl.cluster.gpus import require_usable_gpus
from open_rl.cluster.memory import GIB
from open_rl.cluster.placement import require_complete_replicas
from open_rl.config import ResourcesConfig
from open_rl.errors import ConfigError
from open_rl.model.constants import BUCKET_BYTES
from open_rl.packing.bin_packing import PACK_COST_TOKENS
from open_rl.packing.packs import TILE
from open_rl.run.sizing.memory import (
    OWN_SHARE,
    Gpu,
    moment_bytes,
    outside_allocator,
    state_bytes,
    trainer_bytes,
)
from open_rl.run.spec import RunSpec
from open_rl.training.sizing import TrainerSizing

_GPU_PACK_LENGTHS = (16384, 8192, 4096, 2048)
# Each node keeps a whole copy of the model while that takes no more of its GPUs than this.
_REPLICA_SHARE = 0.25
# Adam's moments leave the GPU only if they take no more of the host's free memory than this.
_OFFLOAD_SHARE = 0.75
# A bucket of weights takes no more of a small GPU than this.
_BUCKET_SHARE = 1 / 64


def size_trainer(spec: RunSpec) -> TrainerSizing:
    """Size one rank that has this machine to itself. It takes a GPU if the config allows."""
    on_gpu = spec.config.resources.gpus_per_node != 0 and torch.cuda.device_count()
    resources = ResourcesConfig(gpus_per_node=1 if on_gpu else 0)
    spec = replace(spec, config=spec.config.model_copy(update={"resources": resources}))
    require_usable_gpus(spec.config)
    gpu = Gpu.first() if on_gpu else None
    return alone_on(gpu, spec, trainer_options(spec, [0], gpu))


def trainer_options(
    spec: RunSpec, rank_nodes: Sequence[int], gpu: Gpu | None
) -> list[TrainerSizing]:
    """Return every sizing that the config allows, with the fastest first."""
    chosen, ranks = spec.config.trainer, max(1, len(rank_nodes))
    if chosen.compile and not gpu:
        raise ConfigError("trainer.compile: needs a GPU, since FlexAttention trains only there")
    precision = chosen.precision or ("bfloat16" if gpu else "float32")
    compiled = gpu is not None and chosen.compile is not False
    shards = spec.config.resources.shard_degree if spec.train_tasks else 1
    if shards is None:
        local = rank_nodes.count(0)
        small = gpu and state_bytes(spec, precision) / local <= _REPLICA_SHARE * gpu.total_bytes
        shards = local if small and ranks % local == 0 else ranks
    require_complete_replicas(shards, ranks)
    prompt = spec.shared_prompt_tokens
    preferred = [TrainerSizing.pack_length]
    if gpu:
        preferred = [max(_GPU_PACK_LENGTHS[0], 3 * prompt), *_GPU_PACK_LENGTHS]
    layers, recompute = spec.model.config.num_hidden_layers, chosen.activation_checkpointing
    offloads = [bool(chosen.offload_optimizer)]
    has_room = gpu and moment_bytes(spec) <= _OFFLOAD_SHARE * gpu.host_bytes
    if chosen.offload_optimizer is None and ranks == 1 and has_room:
        offloads.append(True)
    device, bucket = "cpu", BUCKET_BYTES
    if gpu:
        device, bucket = "cuda", min(BUCKET_BYTES, int(_BUCKET_SHARE * gpu.total_bytes))
    options = [
        TrainerSizing(device, precision, compiled, count, length, shards, offload, bucket)
        for length in _pack_lengths(spec, preferred, ranks, compiled)
        for count in (range(layers + 1) if recompute is None else [layers * recompute])
        for offload in offloads
    ]

    def slowness(option: TrainerSizing) -> tuple[bool, float]:
        """Estimate the time per token. Recomputing adds a third, and a pack repeats a prompt."""
        work = (option.pack_length + PACK_COST_TOKENS) * (3 + option.recomputed_layers / layers)
        return option.offload_optimizer, work / max(1, option.pack_length - prompt)

    return sorted(options, key=slowness)


def alone_on(gpu: Gpu | None, spec: RunSpec, options: list[TrainerSizing]) -> TrainerSizing:
    """Return the fastest option that fits a GPU which the rank shares with no actor."""
    if gpu is None:
        return options[0]
    needed = {option: trainer_bytes(spec, option) + outside_allocator(True) for option in options}
    least = min(options, key=needed.__getitem__)
    if needed[least] > gpu.free_bytes and not spec.config.trainer.pack_length:
        raise ConfigError(
            f"{spec.model.name} needs about {needed[least] / GIB:.0f} GiB, and the GPU has "
            f"{gpu.free_bytes / GIB:.0f} GiB free. Use more GPUs or optim.name=sgd; or set "
            "trainer.pack_length to try in spite of this estimate"
        )
    return next((o for o in options if needed[o] <= OWN_SHARE * gpu.free_bytes), least)


def _pack_lengths(
    spec: RunSpec, preferred: Sequence[int], ranks: int, whole_tiles: bool
) -> list[int]:
    """Return the lengths to try. Each holds the longest episode, and at most a rank's share."""
    chosen, episode = spec.config.trainer.pack_length, spec.longest_trained
    step = spec.step_tokens
    parts = ranks * spec.config.objective.minibatches
    share = step if parts == 1 else step // parts + episode
    lengths = [chosen] if chosen else [max(episode, min(length, share)) for length in preferred]
    return [TILE * math.ceil(length / TILE) if whole_tiles else length for length in lengths]
