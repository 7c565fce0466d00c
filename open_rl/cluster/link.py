"""Authenticated connections between nodes.

Messages are pickles, which can run code. Each end therefore checks that the other has the key
before it reads any message.
"""

import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

LINK_ERRORS = (OSError, EOFError, AuthenticationError)

_HANDSHAKE_SECONDS = 20
# A node that loses power never closes its connections. With these options, the kernel notices the
# silence within two minutes.
_KEEPALIVE = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 9,
    "TCP_USER_TIMEOUT": 120_000,
}


def dial(host: str, port: int) -> socket.socket:
    return socket.create_connection((host, port), _HANDSHAKE_SECONDS)


def open_link(peer: socket.socket, key: str, *, answering: bool = False) -> Connection:
    """Authenticate both ends with `key`, and return a connection that replaces the socket `peer`.

    The end that accepted the connection must pass `answering=True`.
    """
    with peer:
        peer.setblocking(True)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        _limit_reads(peer, _HANDSHAKE_SECONDS)
        link = Connection(peer.dup().detach())
        steps = (deliver_challenge, answer_challenge)
        for step in steps if answering else reversed(steps):
            step(link, key.encode())
        _limit_reads(peer, 0)
        return link


def _limit_reads(peer: socket.socket, seconds: int) -> None:
    """Make reads fail after `seconds`, or never if that is 0, while the socket stays blocking."""
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
