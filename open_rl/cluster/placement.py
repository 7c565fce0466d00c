"""Deals the devices of a run out to trainer ranks and actors."""

from dataclasses import dataclass
from typing import NamedTuple

from open_rl.config import ActorConfig, ResourcesConfig
from open_rl.errors import ConfigError


class ActorPlacement(NamedTuple):
    node: int
    # Counted among those that the node's processes can see. Empty on a CPU.
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Placement:
    backend: str
    # The node of each rank. Ranks take a node's first GPUs, in order.
    rank_nodes: tuple[int, ...]
    # The vLLM servers that the run starts.
    actors: tuple[ActorPlacement, ...] = ()
    # Whether the sampler has only what the first rank leaves of its GPU.
    shared: bool = False

    def describe(self) -> str:
        parts = [f"{len(self.rank_nodes)} rank(s) on {len(set(self.rank_nodes))} node(s)"]
        if self.actors:
            nodes = len({actor.node for actor in self.actors})
            where = "the first rank's GPU" if self.shared else f"{nodes} node(s)"
            parts.append(f"{len(self.actors)} actor(s) on {where}")
        return ", ".join(parts)


def place(
    wanted: ResourcesConfig, actor: ActorConfig | None, gpus_per_node: int, ranks: int | None = None
) -> Placement:
    """By default, half of the devices train. Given `ranks`, that many do.

    `actor` is None if the run samples nothing.
    """
    backend = _backend(wanted, actor, gpus_per_node) if actor else "none"
    given, ranks = ranks, wanted.ranks if ranks is None else ranks
    if backend != "vllm" or (actor and actor.urls):
        placement = _without_actors(wanted, gpus_per_node, ranks, backend)
    elif gpus_per_node:
        placement = _on_gpus(wanted, gpus_per_node, ranks)
    else:
        placement = _on_cpus(wanted, ranks)
    used = {0, *placement.rank_nodes, *(each.node for each in placement.actors)}
    if len(used) < wanted.nodes:
        raise ConfigError(f"resources.nodes: its ranks and actors use only {len(used)} of them")
    if given is None:
        require_complete_replicas(wanted.shard_degree or 1, len(placement.rank_nodes))
    return placement


def require_complete_replicas(shards: int, ranks: int) -> None:
    if ranks % shards:
        raise ConfigError(f"resources.shard_degree: {shards} does not divide the {ranks} ranks")


def _backend(wanted: ResourcesConfig, actor: ActorConfig, gpus: int) -> str:
    urls = actor.urls
    if urls and (wanted.actors or wanted.tensor_parallel > 1):
        raise ConfigError(
            "actor.urls: with your own servers, leave out resources.actors and tensor_parallel"
        )
    needs_vllm = bool(urls) or (wanted.actors or 1) > 1 or wanted.tensor_parallel > 1
    if needs_vllm and actor.backend == "embedded":
        raise ConfigError("actor.backend: there is only one embedded sampler, on one device")
    return actor.backend or ("vllm" if gpus or needs_vllm else "embedded")


def _without_actors(
    wanted: ResourcesConfig, gpus: int, ranks: int | None, backend: str
) -> Placement:
    ranks = wanted.nodes * max(gpus, 1) if ranks is None else ranks
    if not gpus:
        return Placement(backend, _spread(ranks, wanted.nodes))
    return Placement(backend, _fill(ranks, wanted.nodes, gpus), shared=backend == "embedded")


def _on_cpus(wanted: ResourcesConfig, ranks: int | None) -> Placement:
    actors = wanted.actors or max(1, wanted.nodes - (ranks or (wanted.nodes + 1) // 2))
    ranks = max(1, wanted.nodes - actors) if ranks is None else ranks
    nodes = _spread(ranks + actors, wanted.nodes)
    return Placement("vllm", nodes[:ranks], tuple(map(ActorPlacement, nodes[ranks:])))


def _on_gpus(wanted: ResourcesConfig, gpus: int, ranks: int | None) -> Placement:
    total, width = wanted.nodes * gpus, wanted.tensor_parallel
    # Where an actor could begin, last first. None spans two nodes.
    starts = [
        node * gpus + first
        for node in reversed(range(wanted.nodes))
        for first in range(gpus - width, -1, -width)
    ]
    if ranks is None:
        count = wanted.actors or max(1, total // 2 // width)
        ranks = max(1, min(starts[:count], default=1))
    rank_nodes = _fill(ranks, wanted.nodes, gpus)
    if ranks == total and width == 1 and wanted.actors in (None, 1):
        return Placement("vllm", rank_nodes, (ActorPlacement(0, (0,)),), shared=True)
    free = sorted(start for start in starts if start >= ranks)
    if len(free) < (wanted.actors or 1):
        raise ConfigError(
            f"resources: {wanted.nodes} x {gpus} GPUs do not hold {ranks} for the ranks and "
            f"{wanted.actors or 1} x {width} for the actors, each within one node"
        )
    firsts = (divmod(start, gpus) for start in free[: wanted.actors])
    actors = tuple(ActorPlacement(node, tuple(range(gpu, gpu + width))) for node, gpu in firsts)
    return Placement("vllm", rank_nodes, actors)


def _fill(ranks: int, nodes: int, gpus: int) -> tuple[int, ...]:
    if ranks > nodes * gpus:
        raise ConfigError(f"resources.ranks: {nodes} x {gpus} GPUs do not hold {ranks} ranks")
    return tuple(rank // gpus for rank in range(ranks))


def _spread(processes: int, nodes: int) -> tuple[int, ...]:
    return tuple(process * nodes // processes for process in range(processes))
