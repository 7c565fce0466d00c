"""On every node but node 0, `open-rl train` only runs the processes that node 0 asks for."""

import json
import os
import secrets
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue

from open_rl.cluster.link import LINK_ERRORS, open_link
from open_rl.cluster.nodes import ProcessSpec, address_file
from open_rl.errors import ClusterError, StorageError
from open_rl.storage.run_dir import exclusive
from open_rl.system.atomic import write_atomically
from open_rl.system.processes import Child, private_folder
from open_rl.system.signals import stop_signals
from open_rl.system.terminal import say


class Follower:
    """A small server that starts processes for node 0, and stops them when the run ends.

    Each connection carries one request. "lead" makes the caller this node's leader, "port" asks for
    a free port, and "run" starts a `ProcessSpec`. The calling side is in `nodes.py`.
    """

    def __init__(self) -> None:
        self._key = secrets.token_hex(32)
        self._leaders: SimpleQueue[Connection] = SimpleQueue()
        self._led = threading.Lock()
        self._children: set[Child] = set()

    def serve(self, number: int, folder: Path, timeout: float) -> None:
        """Serve as node `number` until node 0 says that the run has ended, in success or failure.

        The node publishes its address and key in `folder`, which all nodes share. It then waits at
        most `timeout` seconds for node 0 to call.
        """
        chosen = os.environ.get("OPEN_RL_HOST")
        host = chosen or os.environ.get("BEAKER_NODE_HOSTNAME") or socket.gethostname()
        # Listen on every interface by default, because the host's name may resolve to loopback on
        # the host itself.
        try:
            listener = socket.create_server((chosen or "", 0))
        except OSError as error:
            raise ClusterError(f"OPEN_RL_HOST: {error.strerror}") from None
        refusal = f"another process is already node {number}"
        with listener, exclusive(folder / f"{number}.lock", refusal), private_folder() as private:
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
            contact = {"host": host, "port": listener.getsockname()[1], "private": str(private)}
            file = address_file(folder, number)
            write_atomically(file, json.dumps(contact | {"key": self._key}), 0o600)
            try:
                self._follow(number, timeout)
            finally:
                file.unlink(missing_ok=True)
                for child in list(self._children):
                    child.stop()

    def _follow(self, number: int, timeout: float) -> None:
        """Wait for node 0 to call, and then pass stop signals on to it until the run ends."""
        try:
            leader = self._leaders.get(timeout=timeout)
        except Empty:
            raise ClusterError(
                f"node 0 did not call in {timeout:g} s (resources.timeout); see its output"
            ) from None

        def ask_to_stop(*_: object) -> None:
            # A further Ctrl-C ends this node at once.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with suppress(*LINK_ERRORS):
                leader.send("stop")

        for name in stop_signals():
            signal.signal(name, ask_to_stop)
        try:
            leader.send("following")
            say(f"Node {number} has joined the run.")
            leader.recv()
        except LINK_ERRORS:
            raise ClusterError(f"node {number} lost node 0, which leads the run") from None

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                peer, _ = listener.accept()
                threading.Thread(target=self._answer, args=(peer,), daemon=True).start()

    def _answer(self, peer: socket.socket) -> None:
        with suppress(*LINK_ERRORS):
            address = peer.getsockname()[0]
            link = open_link(peer, self._key, answering=True)
            verb, argument = link.recv()
            if verb == "lead" and self._led.acquire(blocking=False):
                self._leaders.put(link)
            elif verb == "port":
                with socket.create_server((address, 0)) as probe:
                    port = probe.getsockname()[1]
                link.send(port)
            elif verb == "run":
                with link:
                    self._run(argument, link)

    def _run(self, spec: ProcessSpec, link: Connection) -> None:
        """Run `spec` to its end, and send its exit status and error tail over `link`."""
        try:
            child = spec.start()
        except (IndexError, OSError, StorageError) as error:
            fewer = "Its node has fewer GPUs than resources.gpus_per_node"
            link.send((1, f"\n  {fewer if isinstance(error, IndexError) else error}"))
            return
        self._children.add(child)
        try:
            while not child.ended.is_set():
                if link.poll(0.1):  # The caller asked for a stop, or has disconnected.
                    child.stop()
            link.send((child.status, child.error_tail()))
        finally:
            child.stop()
            self._children.remove(child)
