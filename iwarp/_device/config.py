"""What the launcher hands to the supervisor."""

import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from iwarp._endpoint.options import Options


class Config(NamedTuple):
    host: str  # for queue pairs that are connected without the connection manager
    options: Options  # of every connection; `ird` and `ord` are the most that a program can have
    faults: Sequence[str]
    seed: int
    say: Callable[[str], object]  # puts one line on standard error


class Sockets(NamedTuple):
    launcher: socket.socket
    uverbs: socket.socket
    rdma_cm: socket.socket
