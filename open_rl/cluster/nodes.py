"""Node 0's handles on the nodes of a run, through which it starts processes on any of them.

Each other node runs a `Follower`, and publishes its address in a folder that all nodes share.
"""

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
_LOOPBACK_DEVICE = "lo0" if sys.platform == "darwin" else "lo"
# On one machine, torch.distributed has no reason to listen on the network.
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _LOOPBACK_DEVICE, "NCCL_SOCKET_IFNAME": _LOOPBACK_DEVICE}
_NUMBER_VARIABLES = ("OPEN_RL_NODE", "SLURM_PROCID", "BEAKER_REPLICA_RANK")


@dataclass(frozen=True)
class ProcessSpec:
    """One process to start on a node.

    `arguments` follow `python -m`. `gpus` are indices into the GPUs that the node can see. `grace`
    is the number of seconds that the process has to exit once it is asked to stop.
    """

    arguments: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    log: Path
    gpus: Sequence[int] = ()
    grace: int = 0
    # These environment variables apply only where the node has not set them itself.
    defaults: Mapping[str, str] = field(default_factory=dict)

    def start(self) -> Child:
        """Start the process on this machine."""
        env = {**{k: v for k, v in self.defaults.items() if k not in os.environ}, **self.env}
        if self.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = (visible.split(",")[gpu] if visible else str(gpu) for gpu in self.gpus)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(names)
        return Child(self.arguments, env=env, log=self.log, grace=self.grace)


class RemoteChild:
    """A handle on a process on another node, with the interface of a local `Child`.

    The node stops the process if the connection closes. If the node is lost, `ended` is set and
    `status` stays None.
    """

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
            self._link.recv()  # The node disconnects once the child's own children have ended too.

    def stop(self) -> None:
        with suppress(*LINK_ERRORS):
            self._link.send("stop")
        self._watcher.join(30)

    def error_tail(self) -> str:
        return self._error_tail


@dataclass(frozen=True)
class Node:
    """One machine of a run. A node with no `port` is this machine.

    `host` is the address at which the other nodes reach it. `port` and `key` give access to its
    follower. `private` is a folder on that machine which only this user can enter.
    """

    host: str = LOOPBACK
    port: int | None = None
    key: str = field(default="", repr=False)
    private: str = ""

    def start(self, spec: ProcessSpec) -> Child | RemoteChild:
        return RemoteChild(self._ask("run", spec)) if self.port else spec.start()

    def free_port(self) -> int:
        """Return a TCP port that is free on this node, which must be a remote one."""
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
    """Return this machine's number in the run, from `OPEN_RL_NODE` or the scheduler's variables."""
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
    """Return the file in which node `number` publishes its address and key."""
    return folder / f"{number}.json"


@contextmanager
def lead_nodes(resources: ResourcesConfig, folder: Path) -> Iterator[list[Node]]:
    """Wait for every other node to join, yield all nodes in order, and dismiss them at the end."""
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
    """Become a node's leader. Return the node, the link, and our own address on that link.

    An address file may be missing, or left from an earlier launch, so it is read again until the
    node answers or the deadline passes.
    """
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
    """Stop the run when the node at the other end reports that it received a stop signal."""
    with suppress(*LINK_ERRORS):
        link.recv()
        os.kill(os.getpid(), signal.SIGTERM)


def _dismiss(link: Connection) -> None:
    with suppress(*LINK_ERRORS):
        link.send("goodbye")
