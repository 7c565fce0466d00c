"""Starts the trainer's ranks, joins them into a process group, and ends the run if one is lost."""

import itertools
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import init_distributed

from open_rl.cluster.nodes import Node, ProcessSpec, RemoteChild
from open_rl.cluster.placement import Placement
from open_rl.config import ResourcesConfig
from open_rl.errors import OpenRLError, RankError
from open_rl.system.processes import Child, describe_exit
from open_rl.system.terminal import report

# After a rank dies, rank 0 has this long to raise an error by itself before it is ended. gloo
# reports a dead peer at once, but NCCL keeps waiting inside a call that Python cannot interrupt.
_SECONDS_TO_NOTICE = 15
# A rank that has failed has this long to exit before SIGALRM kills it.
_SECONDS_TO_EXIT = 120
_group_numbers = itertools.count()


@contextmanager
def process_group(resources: ResourcesConfig) -> Iterator[None]:
    """Join the process group that torchrun's environment variables describe, and leave it after.

    A single rank needs no group. If a peer dies or times out, the backend's error becomes a
    RankError.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if "OMP_NUM_THREADS" not in os.environ:
        local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    try:
        on_gpu = torch.cuda.is_available() and resources.gpus_per_node != 0
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        timeout, options = timedelta(seconds=resources.timeout), {}
        if dist.is_torchelastic_launched():
            # torchrun's store outlives a group, whose old keys would make the next group hang.
            store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
            store = dist.PrefixStore(f"open_rl/{next(_group_numbers)}", store)
            options = {"store": store, "rank": rank, "world_size": ranks}
        init_distributed(backend, timeout, **options)
        yield
        _leave()
    except BaseException as error:
        if getattr(error, "on_every_rank", False):
            _leave()
            raise
        # A thread or a destructor might otherwise wait for the other ranks for ever.
        signal.alarm(_SECONDS_TO_EXIT)
        cause = error.__cause__ if isinstance(error, OpenRLError) else error
        if isinstance(cause, dist.DistError) or "gloo/transport" in str(cause):
            raise RankError(
                f"a rank has died, or kept the others waiting for {resources.timeout:g} s "
                f"(resources.timeout): {cause!s:.300}"
            ) from None
        raise


def _leave() -> None:
    dist.barrier()  # A rank aborts if it exits while gloo is still cleaning up a collective.
    dist.destroy_process_group()


def _die_with_parent(parent: int) -> None:
    """Exit this process once its parent has gone.

    torchrun starts each rank in a session of its own, so the ranks would survive a `kill -9` of
    torchrun.
    """
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


@contextmanager
def start_ranks(
    arguments: Sequence[str], placement: Placement, nodes: Sequence[Node], logs: Path
) -> Iterator[None]:
    """Make this process rank 0, and start each other rank as `python -m` with `arguments`.

    If another rank fails, a RankError that names it replaces the error that rank 0 met as a result.
    """
    rank_nodes = placement.rank_nodes
    if len(rank_nodes) == 1:
        yield
        return
    # Given a socket, the store listens on one address instead of all. Because the store is
    # multi-tenant, the process group later reuses it by its port.
    host, listener = nodes[0].host, socket.create_server((nodes[0].host, 0))
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True}
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach(), **options)
    watch = _Watch()
    with ExitStack() as stack:
        for rank, node in enumerate(rank_nodes):
            env = {
                "MASTER_ADDR": host,
                "MASTER_PORT": str(store.port),
                "NUM_NODES": str(len(nodes)),  # OLMo-core reads this to tune NCCL on Beaker.
                "RANK": str(rank),
                "WORLD_SIZE": str(len(rank_nodes)),
                "LOCAL_RANK": str(rank_nodes[:rank].count(node)),
                "LOCAL_WORLD_SIZE": str(rank_nodes.count(node)),
            }
            if rank == 0:
                os.environ.update(env)
                continue
            child = nodes[node].start(ProcessSpec(arguments, env, logs / f"trainer-{rank}.log"))
            stack.callback(child.stop)
            name = f"rank {rank}" + (f" on node {node}" if len(nodes) > 1 else "")
            threading.Thread(target=watch.follow, args=(name, child), daemon=True).start()
        stack.callback(watch.over.set)
        try:
            yield
        except Exception as error:
            named = isinstance(error, OpenRLError) and not isinstance(error, RankError)
            if not named and watch.failed.wait(3):
                raise watch.failures[0] from None
            raise


class _Watch:
    """Records which rank failed first, and why. `over` is set once rank 0 has left the run."""

    def __init__(self) -> None:
        self.failures: list[RankError] = []
        self.failed, self.over = threading.Event(), threading.Event()

    def follow(self, name: str, child: Child | RemoteChild) -> None:
        """Wait for one rank to end. If it failed and rank 0 does not notice, end this process."""
        child.ended.wait()
        if child.status == 0 or self.over.is_set():
            return
        failure = RankError(f"{name} {describe_exit(child.status)}{child.error_tail()}")
        self.failures.append(failure)
        self.failed.set()
        if failure is self.failures[0] and not self.over.wait(_SECONDS_TO_NOTICE):
            report(failure)
            # SIGTERM kills a rank only during its startup, when there is nothing to save, so that
            # counts as an interruption and not as a failure.
            os._exit(130 if child.status == -signal.SIGTERM else 1)
