"""Divides the devices of a run between trainer ranks and actors, which are vLLM servers."""

from dataclasses import dataclass
from typing import NamedTuple

from open_rl.config import ActorConfig, ResourcesConfig
from open_rl.errors import ConfigError


class ActorPlacement(NamedTuple):
    """The node and the GPUs of one actor."""

    node: int
    # These are indices into the GPUs that the node can see. An actor on a CPU has none.
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Placement:
    """Where every rank and every actor of a run goes."""

    # The sampler's backend is "vllm" or "embedded", or "none" if the run samples nothing.
    backend: str
    # This holds the node of each rank. The ranks on a node take its first GPUs, in order.
    rank_nodes: tuple[int, ...]
    # These are the actors that the run starts itself, so servers at `actor.urls` are not listed.
    actors: tuple[ActorPlacement, ...] = ()
    # If this is true, the sampler shares rank 0's GPU, and has only the memory that rank 0 leaves.
    shared: bool = False

    def describe(self) -> str:
        parts = [f"{len(self.rank_nodes)} rank(s) on {len(set(self.rank_nodes))} node(s)"]
        if self.actors:
            nodes = len({actor.node for actor in self.actors})
            where = "rank 0's GPU" if self.shared else f"{nodes} node(s)"
            parts.append(f"{len(self.actors)} actor(s) on {where}")
        return ", ".join(parts)


def place(
    wanted: ResourcesConfig, actor: ActorConfig | None, gpus_per_node: int, ranks: int | None = None
) -> Placement:
    """Place the ranks and the actors, or raise ConfigError if they do not fit the nodes.

    By default, half of the devices train. `ranks` overrides `wanted.ranks`. `actor` is None if the
    run samples nothing, and `gpus_per_node` is 0 on CPUs.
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
    """Raise ConfigError unless the ranks divide into replicas of the model with `shards` each."""
    if ranks % shards:
        raise ConfigError(f"resources.shard_degree: {shards} does not divide the {ranks} ranks")


def _backend(wanted: ResourcesConfig, actor: ActorConfig, gpus: int) -> str:
    """Return the sampler's backend: "vllm", or "embedded" if the run can do without vLLM."""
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
    """Spread the ranks and then the actors evenly over the nodes, by default one to a node."""
    actors = wanted.actors or max(1, wanted.nodes - (ranks or (wanted.nodes + 1) // 2))
    ranks = max(1, wanted.nodes - actors) if ranks is None else ranks
    nodes = _spread(ranks + actors, wanted.nodes)
    return Placement("vllm", nodes[:ranks], tuple(map(ActorPlacement, nodes[ranks:])))


def _on_gpus(wanted: ResourcesConfig, gpus: int, ranks: int | None) -> Placement:
    """Give the first GPUs to the ranks and the rest to the actors."""
    total, width = wanted.nodes * gpus, wanted.tensor_parallel
    # List the GPUs at which an actor could begin, last first. No actor may span two nodes.
    starts = [
        node * gpus + first
        for node in reversed(range(wanted.nodes))
        for first in range(gpus - width, -1, -width)
    ]
    if ranks is None:
        count = wanted.actors or max(1, total // 2 // width)
        ranks = max(1, min(starts[:count], default=1))
    rank_nodes = _fill(ranks, wanted.nodes, gpus)
    # If the ranks take every GPU, a single actor shares rank 0's.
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
    """Return the node of each rank, when each node's GPUs are filled before the next node's."""
    if ranks > nodes * gpus:
        raise ConfigError(f"resources.ranks: {nodes} x {gpus} GPUs do not hold {ranks} ranks")
    return tuple(rank // gpus for rank in range(ranks))


def _spread(processes: int, nodes: int) -> tuple[int, ...]:
    """Return the node of each process, when the processes are spread evenly."""
    return tuple(process * nodes // processes for process in range(processes))
