"""Fills in the settings that depend on the hardware."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from olmo_core.distributed.utils import get_world_size, is_distributed

from open_rl.cluster.gpus import require_usable_gpus
from open_rl.cluster.memory import GIB
from open_rl.cluster.placement import Placement, place
from open_rl.config import Config, ResourcesConfig
from open_rl.errors import ConfigError
from open_rl.packing.packs import TILE
from open_rl.run.sizing.actor import actor_overhead, batch_tokens, default_requests
from open_rl.run.sizing.memory import (
    OWN_SHARE,
    Gpu,
    cached_token_bytes,
    largest_bucket,
    outside_allocator,
    parameter_count,
    state_bytes,
    trainer_bytes,
    width_of,
)
from open_rl.run.sizing.trainer import alone_on, trainer_options
from open_rl.run.spec import RunSpec
from open_rl.samplers.vllm.server import ActorSizing
from open_rl.training.sizing import TrainerSizing

_CPU_KV_CACHE = 2 * GIB
# On a shared GPU, activations are recomputed once they would leave the KV cache less than this.
_WANTED_KV_SHARE = 0.35


@dataclass(frozen=True)
class Sizing:
    """Where each process of a run goes, and how much memory the trainer and each sampler take."""

    trainer: TrainerSizing
    placement: Placement
    actor: ActorSizing

    def describe(self) -> str:
        trainer = self.trainer
        parts = {
            f"Packs of {trainer.pack_length:,} tokens": True,
            f"{trainer.recomputed_layers} layers recomputed": trainer.recomputed_layers,
            "Adam's moments in the host's memory": trainer.offload_optimizer,
            f"a KV cache of {self.actor.kv_cache_tokens:,} tokens": self.actor.kv_cache_tokens,
        }
        return "; ".join(text for text, applies in parts.items() if applies)

    @property
    def backend(self) -> str:
        return self.placement.backend

    @property
    def transfer(self) -> str:
        """The name of the vLLM engine by which weights reach the sampler."""
        if self.trainer.device == "cpu" or self.backend != "vllm":
            return "file"
        return "ipc" if self.placement.shared else "nccl"


def size_run(spec: RunSpec, *, starts_ranks: bool = False) -> Sizing:
    """Fit a run to this machine, or raise a ConfigError that says what to change.

    :param spec: The result of `make_plan`.
    :param starts_ranks: Whether the caller will start as many ranks as the sizing places. If not,
        the ranks are those that torchrun has started, or else this process alone.
    """
    started = get_world_size() if is_distributed() else int(os.environ.get("WORLD_SIZE", 0))
    ranks = started or (None if starts_ranks else 1)
    wanted, visible = spec.config.resources, torch.cuda.device_count()
    gpus = visible if wanted.gpus_per_node is None else wanted.gpus_per_node
    if not spec.train_tasks:
        gpus = min(gpus, visible)
    elif gpus > visible:
        raise ConfigError(
            f"resources.gpus_per_node is {gpus}, and this machine has {visible} GPUs. "
            "Use `open-rl launch`, or set 'resources={}' to run on what is here"
        )
    require_usable_gpus(spec.config)
    gpu = Gpu.first() if gpus else None
    sizing = size_for(spec, ranks, gpu, gpus)
    if gpu is None:
        require_host_memory(spec, sizing, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if (sizing.placement.actors or sizing.transfer == "nccl") and not find_spec("vllm"):
        raise ConfigError(
            'actor.backend: vLLM is not installed. Run `pip install "vllm==0.32.0"`, '
            "or set actor.backend=embedded, which is far slower on a GPU"
        )
    return sizing


def size_for(spec: RunSpec, ranks: int | None, gpu: Gpu | None, gpus: int) -> Sizing:
    """Size a run for nodes that have `gpus` such GPUs each. `ranks` is None if it may be chosen."""
    config, wanted = spec.config, spec.config.resources
    if not spec.train_tasks:
        local = _on_this_machine(config, gpus)
        return _fit(spec, place(local.resources, local.sampler, gpus, ranks=0), gpu)
    if ranks is not None:
        return _fit(spec, _around_ranks(config, gpus, ranks), gpu)
    placement = place(config.resources, config.sampler, gpus)
    try:
        return _fit(spec, placement, gpu)
    except ConfigError:
        # A trainer that is too large for half of the GPUs takes more of them.
        more = range(len(placement.rank_nodes) + 1, wanted.nodes * gpus + 1)
        for ranks in () if wanted.ranks or wanted.actors else more:
            with suppress(ConfigError):
                return _fit(spec, place(config.resources, config.sampler, gpus, ranks), gpu)
        raise


def _on_this_machine(config: Config, gpus: int) -> Config:
    """Return the config for a lone evaluation. The user's servers may hold any weights."""
    width = config.resources.tensor_parallel
    actor = config.actor.model_copy(update={"urls": []})
    resources = ResourcesConfig(tensor_parallel=width if width <= gpus else 1)
    return config.model_copy(update={"actor": actor, "resources": resources})


def _around_ranks(config: Config, gpus: int, ranks: int) -> Placement:
    """Place the actors on the GPUs of rank 0's machine that running ranks have left."""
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


def _fit(spec: RunSpec, placement: Placement, gpu: Gpu | None) -> Sizing:
    """Choose the trainer's options and the size of the KV cache, for one placement."""
    config, model = spec.config, spec.model
    options = trainer_options(spec, placement.rank_nodes, gpu)
    longest = max(spec.longest_trained, spec.longest_evaluated)
    if not config.sampler:
        return Sizing(alone_on(gpu, spec, options), placement, ActorSizing(longest))
    precision = options[0].precision
    split = max([1, *(len(actor.gpus) for actor in placement.actors)])
    weights = parameter_count(model) * width_of(precision) // split
    token_bytes = cached_token_bytes(model, precision, split)
    step_requests = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    requests = config.actor.max_requests
    requests = requests or (default_requests(spec, gpu) if gpu else max(64, step_requests))
    # vLLM copies each bucket that it receives, and its NCCL engine has two buffers of its own.
    bucket = (
        largest_bucket(spec, options[0]) * (1 if placement.shared else 3) * bool(spec.train_tasks)
    )
    overhead = actor_overhead(spec, precision, gpu, requests, bucket) if gpu else 0
    # vLLM rounds each sequence up to whole blocks, and keeps one block for itself.
    one_sequence = (longest + 2 * TILE) * token_bytes
    useful = requests * one_sequence
    chosen = config.actor.kv_cache_gib and int(config.actor.kv_cache_gib * GIB)
    if chosen and chosen < one_sequence:
        raise ConfigError(f"actor.kv_cache_gib: one sequence needs {one_sequence / GIB:.3g} GiB")

    if gpu and placement.shared:
        outside = outside_allocator(uses_nccl=len(placement.rank_nodes) > 1)
        spare = gpu.free_bytes - weights - overhead - outside
        left = {option: spare - trainer_bytes(spec, option) for option in options}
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
        trainer = alone_on(gpu, spec, options)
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
    actor = ActorSizing(longest, requests, cache, cache // token_bytes)
    if gpu is None:
        return Sizing(trainer, placement, actor)
    if placement.shared:
        # The trainer gets what the actor leaves. A cache that the user set cannot push it lower
        # than its estimate.
        trainer = replace(trainer, memory_limit=max(spare - cache, trainer_bytes(spec, trainer)))
    share, tokens = (weights + cache) / gpu.total_bytes, batch_tokens(gpu, requests)
    return Sizing(trainer, placement, replace(actor, gpu_share=share, batch_tokens=tokens))


def require_host_memory(spec: RunSpec, sizing: Sizing, memory: int) -> None:
    """Refuse a CPU run that cannot fit, since the kernel would kill it with no explanation."""
    trainer, placement = sizing.trainer, sizing.placement
    samplers = sum(actor.node == 0 for actor in placement.actors) + (sizing.backend == "embedded")
    copies = placement.rank_nodes.count(0) / (trainer.shard_degree or 1)
    needed = copies * state_bytes(spec, trainer.precision)
    needed += samplers * parameter_count(spec.model) * width_of(trainer.precision)
    if needed > memory:
        raise ConfigError(
            f"{spec.model.name} would need over {needed / GIB:.0f} GiB, and this machine "
            f"has {memory / GIB:.0f} GiB and no GPU. Use a smaller model or optim.name=sgd"
        )
