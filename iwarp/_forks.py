"""A forked child lets go of its parent's sockets.

Its copies would keep them open, so a peer would see neither the parent's reset nor its death, and
clients would go on connecting to a port that nobody serves.
"""

import os
import socket
import weakref
from contextlib import suppress

_ours: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_children(sock: socket.socket) -> socket.socket:
    _ours.add(sock)
    return sock


def is_ours(sock: socket.socket) -> bool:
    return sock in _ours


def _let_go() -> None:
    for sock in _ours:
        with suppress(OSError):
            os.close(sock.detach())  # `close` may be put off, or recorded by a subclass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
