"""iwarp for asyncio: the same names, awaited.

It starts no thread, so the peer's Reads and Writes are served only while the loop runs.
"""

from iwarp._endpoint.engine.results import Completion, Message, Status
from iwarp._endpoint.queues.events import Event, EventKind
from iwarp._endpoint.queues.rq import SharedReceiveQueue
from iwarp._endpoint.verbs.posting import Batch
from iwarp._errors import (
    Closed,
    ConnectionLost,
    Error,
    ListenError,
    ProtocolError,
    QueueFull,
    Rejected,
    Terminated,
    Timeout,
    Unreachable,
)
from iwarp.aio._completion_queue import CompletionQueue
from iwarp.aio._connection import Connection, connect
from iwarp.aio._listener import Listener, Request, listen
from iwarp.aio._server import Server, serve
from iwarp.ddp import MemoryRegion, ProtectionDomain, RemoteBuffer
from iwarp.mpa import Negotiated, Rtr
from iwarp.rdmap._counters import Counters
from iwarp.rdmap._work import Op

__all__ = [
    "Batch",
    "Closed",
    "Completion",
    "CompletionQueue",
    "Connection",
    "ConnectionLost",
    "Counters",
    "Error",
    "Event",
    "EventKind",
    "ListenError",
    "Listener",
    "MemoryRegion",
    "Message",
    "Negotiated",
    "Op",
    "ProtectionDomain",
    "ProtocolError",
    "QueueFull",
    "Rejected",
    "RemoteBuffer",
    "Request",
    "Rtr",
    "Server",
    "SharedReceiveQueue",
    "Status",
    "Terminated",
    "Timeout",
    "Unreachable",
    "connect",
    "listen",
    "serve",
]
