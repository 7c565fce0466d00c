"""Fills in the settings that depend on the hardware."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from open_rl.cluster.gpus import require_usable_gpus
from open_rl.cluster.placement import Placement, place
from open_rl.config import Config, ResourcesConfig
from open_rl.errors import ConfigError
from open_rl.packing.packs import TILE
from open_rl.run.plan import Plan
from open_rl.run.sizing.actor import actor_overhead, batch_tokens, default_requests
from open_rl.run.sizing.memory import (
    GIB,
    OWN_SHARE,
    Gpu,
    TrainerSizing,
    cached_token_bytes,
    largest_bucket,
    outside_allocator,
    parameter_count,
    state_bytes,
    trainer_bytes,
    width_of,
)
from open_rl.run.sizing.trainer import alone_on, trainer_options

_CPU_KV_CACHE = 2 * GIB
# On a shared GPU, activations are recomputed once they would leave the KV cache less than this.
_WANTED_KV_SHARE = 0.35


@dataclass(frozen=True)
class Sizing:
    trainer: TrainerSizing
    placement: Placement
    max_sequence_length: int
    # These are for each actor, and the bytes for each of its GPUs.
    max_requests: int = 0
    kv_cache_bytes: int = 0
    kv_cache_tokens: int = 0
    # Of vLLM's weights and cache. It refuses to start unless this much of the GPU is free.
    actor_gpu_share: float = 0.0
    # The most tokens in one forward pass of vLLM on a GPU.
    batch_tokens: int = 0

    def describe(self) -> str:
        trainer = self.trainer
        parts = {
            f"Packs of {trainer.pack_length:,} tokens": True,
            f"{trainer.recomputed_layers} layers recomputed": trainer.recomputed_layers,
            "Adam's moments in the host's memory": trainer.offload_optimizer,
            f"a KV cache of {self.kv_cache_tokens:,} tokens": self.kv_cache_tokens,
        }
        return "; ".join(text for text, applies in parts.items() if applies)

    @property
    def backend(self) -> str:
        return self.placement.backend

    @property
    def transfer(self) -> str:
        """The engine by which weights reach the sampler."""
        if self.trainer.device == "cpu" or self.backend != "vllm":
            return "file"
        return "ipc" if self.placement.shared else "nccl"


def size_run(plan: Plan, ranks: int | None = 1) -> Sizing:
    """For a trainer that already runs on `ranks` ranks or, with None, one that is yet to start."""
    wanted, visible = plan.config.resources, torch.cuda.device_count()
    gpus = visible if wanted.gpus_per_node is None else wanted.gpus_per_node
    if not plan.train:
        gpus = min(gpus, visible)
    elif gpus > visible:
        raise ConfigError(
            f"resources.gpus_per_node is {gpus}, and this machine has {visible} GPUs. "
            "Use `open-rl launch`, or set 'resources={}' to run on what is here"
        )
    require_usable_gpus(plan.config)
    gpu = Gpu.first() if gpus else None
    sizing = size_for(plan, ranks, gpu, gpus)
    if gpu is None:
        require_host_memory(plan, sizing, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if (sizing.placement.actors or sizing.transfer == "nccl") and not find_spec("vllm"):
        raise ConfigError(
            'actor.backend: vLLM is not installed. Run `pip install "vllm==0.32.0"`, '
            "or set actor.backend=embedded, which is far slower on a GPU"
        )
    return sizing


def size_for(plan: Plan, ranks: int | None, gpu: Gpu | None, gpus: int) -> Sizing:
    """For nodes with `gpus` of `gpu` each."""
    config, wanted = plan.config, plan.config.resources
    if not plan.train:
        local = _on_this_machine(config, gpus)
        return _fit(plan, place(local.resources, local.sampler, gpus, ranks=0), gpu)
    if ranks is not None:
        return _fit(plan, _around_ranks(config, gpus, ranks), gpu)
    placement = place(config.resources, config.sampler, gpus)
    try:
        return _fit(plan, placement, gpu)
    except ConfigError:
        # A trainer that is too large for half of the GPUs takes more of them.
        more = range(len(placement.rank_nodes) + 1, wanted.nodes * gpus + 1)
        for ranks in () if wanted.ranks or wanted.actors else more:
            with suppress(ConfigError):
                return _fit(plan, place(config.resources, config.sampler, gpus, ranks), gpu)
        raise


def _on_this_machine(config: Config, gpus: int) -> Config:
    """Evaluation starts its own actors, since the user's servers may hold any weights."""
    width = config.resources.tensor_parallel
    actor = config.actor.model_copy(update={"urls": []})
    resources = ResourcesConfig(tensor_parallel=width if width <= gpus else 1)
    return config.model_copy(update={"actor": actor, "resources": resources})


def _around_ranks(config: Config, gpus: int, ranks: int) -> Placement:
    """The actors take what the ranks leave of the first rank's machine."""
    if config.resources.nodes > 1 or config.resources.ranks not in (None, ranks):
        raise ConfigError(
            f"resources: torchrun or your script has already started {ranks} rank(s), so leave "
            "out `nodes` and `ranks`, or run plain `open-rl train`"
        )
    local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    return replace(
        place(config.resources, config.sampler, gpus, local),
        rank_nodes=tuple(r // local for r in range(ranks)),
    )


def _fit(plan: Plan, placement: Placement, gpu: Gpu | None) -> Sizing:
    config, model = plan.config, plan.model
    options = trainer_options(plan, placement.rank_nodes, gpu)
    longest = max(plan.longest_trained, plan.longest_evaluated)
    if config.supervised:
        return Sizing(alone_on(gpu, plan, options), placement, longest)
    precision = options[0].precision
    split = max([1, *(len(seat.gpus) for seat in placement.actors)])
    weights = parameter_count(model) * width_of(precision) // split
    token_bytes = cached_token_bytes(model, precision, split)
    step_requests = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    requests = config.actor.max_requests
    requests = requests or (default_requests(plan, gpu) if gpu else max(64, step_requests))
    # vLLM copies each bucket that it receives, and its NCCL engine has two buffers of its own.
    bucket = largest_bucket(plan, options[0]) * (1 if placement.shared else 3) * bool(plan.train)
    overhead = actor_overhead(plan, precision, gpu, requests, bucket) if gpu else 0
    # vLLM rounds each sequence up to whole blocks, and keeps one block for itself.
    one_sequence = (longest + 2 * TILE) * token_bytes
    useful = requests * one_sequence
    chosen = config.actor.kv_cache_gib and int(config.actor.kv_cache_gib * GIB)
    if chosen and chosen < one_sequence:
        raise ConfigError(f"actor.kv_cache_gib: one sequence needs {one_sequence / GIB:.3g} GiB")

    if gpu and placement.shared:
        outside = outside_allocator(uses_nccl=len(placement.rank_nodes) > 1)
        spare = gpu.free_bytes - weights - overhead - outside
        left = {option: spare - trainer_bytes(plan, option) for option in options}
        # Moving Adam's moments takes seconds, so they stay while the cache holds a whole group.
        resident = [o for o in options if o.offload_optimizer == options[0].offload_optimizer]
        group = min(useful, config.rollout.samples_per_prompt * one_sequence)
        if any(left[option] >= (chosen or group) for option in resident):
            options = resident
        wanted = chosen or min(useful, _WANTED_KV_SHARE * gpu.total_bytes)
        trainer = next(
            (o for o in options if left[o] >= wanted), max(options, key=left.__getitem__)
        )
        room = left[trainer]
    else:
        trainer = alone_on(gpu, plan, options)
        room = max(_CPU_KV_CACHE, one_sequence)
        if gpu:
            room = int(OWN_SHARE * gpu.free_bytes) - weights - overhead
    cache = int(chosen or min(useful, room))
    if gpu and cache < one_sequence:
        who, fix = f"an actor of {model.name} needs", "Raise resources.tensor_parallel"
        if placement.shared:
            who, fix = f"{model.name} and its actor need", "Use more GPUs or optim.name=sgd"
        raise ConfigError(
            f"{who} about {(gpu.free_bytes - room + one_sequence) / GIB:.0f} GiB, and the GPU has "
            f"{gpu.free_bytes / GIB:.0f} GiB free. {fix}, or lower rollout.max_tokens; or set "
            "actor.kv_cache_gib to try in spite of this estimate"
        )
    sizing = Sizing(trainer, placement, longest, requests, cache, cache // token_bytes)
    if gpu is None:
        return sizing
    if placement.shared:
        # The trainer gets what the actor leaves. A cache that the user set cannot push it lower
        # than its estimate.
        trainer = replace(trainer, memory_limit=max(spare - cache, trainer_bytes(plan, trainer)))
    share, tokens = (weights + cache) / gpu.total_bytes, batch_tokens(gpu, requests)
    return replace(sizing, trainer=trainer, actor_gpu_share=share, batch_tokens=tokens)


def require_host_memory(plan: Plan, sizing: Sizing, memory: int) -> None:
    """Past this lower bound, the kernel would kill the run with no word of why."""
    trainer, placement = sizing.trainer, sizing.placement
    samplers = sum(seat.node == 0 for seat in placement.actors) + (sizing.backend == "embedded")
    copies = placement.rank_nodes.count(0) / (trainer.shard_degree or 1)
    needed = copies * state_bytes(plan, trainer.precision)
    needed += samplers * parameter_count(plan.model) * width_of(trainer.precision)
    if needed > memory:
        raise ConfigError(
            f"{plan.model.name} would need over {needed / GIB:.0f} GiB, and this machine "
            f"has {memory / GIB:.0f} GiB and no GPU. Use a smaller model or optim.name=sgd"
        )
