"""The first node's handle on each node of a run, itself included."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from open_rl.cluster.link import LINK_ERRORS, dial, open_link
from open_rl.config import ResourcesConfig
from open_rl.errors import ClusterError, ConfigError
from open_rl.system.processes import Child

LOOPBACK = "127.0.0.1"
# On one machine, torch.distributed has no reason to listen on the network.
LOOPBACK_ONLY = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
_NUMBER_VARIABLES = ("OPEN_RL_NODE", "SLURM_PROCID", "BEAKER_REPLICA_RANK")


@dataclass(frozen=True)
class Job:
    """A Python module to run, with its arguments."""

    arguments: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    log: Path
    gpus: Sequence[int] = ()
    grace: int = 0
    # Variables for a node that has not set them itself.
    defaults: Mapping[str, str] = field(default_factory=dict)

    def start(self) -> Child:
        env = {**{k: v for k, v in self.defaults.items() if k not in os.environ}, **self.env}
        if self.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = (visible.split(",")[gpu] if visible else str(gpu) for gpu in self.gpus)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(names)
        return Child(self.arguments, env=env, log=self.log, grace=self.grace)


class RemoteChild:
    """A Child on another node. It lives as long as its connection."""

    def __init__(self, link: Connection) -> None:
        self._link, self._error_tail = link, ""
        self.status: int | None = None
        self.ended = threading.Event()
        self._watcher = threading.Thread(target=self._await_end, daemon=True)
        self._watcher.start()

    def _await_end(self) -> None:
        with suppress(*LINK_ERRORS):
            self.status, self._error_tail = self._link.recv()
        self.ended.set()
        with suppress(*LINK_ERRORS):
            self._link.recv()  # The node hangs up once all that the child started is gone too.

    def stop(self) -> None:
        with suppress(*LINK_ERRORS):
            self._link.send("stop")
        self._watcher.join(30)

    def error_tail(self) -> str:
        return self._error_tail


@dataclass(frozen=True)
class Node:
    """With no `port`, this machine. `host` is the address at which the others reach it."""

    host: str = LOOPBACK
    port: int | None = None
    key: str = field(default="", repr=False)
    private: str = ""

    def start(self, job: Job) -> Child | RemoteChild:
        return RemoteChild(self._ask("run", job)) if self.port else job.start()

    def free_port(self) -> int:
        with self._ask("port") as link, self._reaching():
            return link.recv()

    def _ask(self, verb: str, argument: Any = None) -> Connection:
        assert self.port
        with self._reaching():
            link = open_link(dial(self.host, self.port), self.key)
            link.send((verb, argument))
        return link

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except LINK_ERRORS as error:
            raise ClusterError(f"the node at {self.host} does not answer: {error}") from None


def node_number(resources: ResourcesConfig) -> int:
    if resources.nodes == 1:
        return 0
    given = next(filter(None, map(os.environ.get, _NUMBER_VARIABLES)), "")
    if not (given.isdecimal() and int(given) < resources.nodes):
        raise ConfigError(
            f"resources.nodes is {resources.nodes}: use `open-rl launch`, or run this command on "
            f"each node with OPEN_RL_NODE set from 0 to {resources.nodes - 1}"
        )
    return int(given)


def address_file(folder: Path, number: int) -> Path:
    """Where a node says how to reach it."""
    return folder / f"{number}.json"


@contextmanager
def lead_nodes(resources: ResourcesConfig, folder: Path) -> Iterator[list[Node]]:
    """Waits for every other node, and dismisses them at the end."""
    deadline, nodes = time.monotonic() + resources.timeout, [Node()]
    with ExitStack() as stack:
        for number in range(1, resources.nodes):
            node, link, own_address = _connect(address_file(folder, number), deadline)
            nodes[0] = Node(own_address)
            nodes.append(node)
            stack.callback(_dismiss, link)
            threading.Thread(target=_pass_on_stop, args=(link,), daemon=True).start()
        yield nodes


def _connect(file: Path, deadline: float) -> tuple[Node, Connection, str]:
    """A file from an earlier launch leads nowhere, so it is read until one does."""
    while True:
        try:
            contact = json.loads(file.read_bytes())
            peer = dial(contact["host"], contact["port"])
            own_address, address = peer.getsockname()[0], peer.getpeername()[0]
            link = open_link(peer, contact["key"])
            link.send(("lead", None))
            link.recv()
            return Node(**contact | {"host": address}), link, own_address
        except (*LINK_ERRORS, ValueError) as error:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"node {file.stem} did not join in time (resources.timeout): {error}. "
                    "All nodes must share run_dir, and reach each other by name or OPEN_RL_HOST"
                ) from None
        time.sleep(0.2)


def _pass_on_stop(link: Connection) -> None:
    with suppress(*LINK_ERRORS):
        link.recv()
        os.kill(os.getpid(), signal.SIGTERM)


def _dismiss(link: Connection) -> None:
    with suppress(*LINK_ERRORS):
        link.send("goodbye")
