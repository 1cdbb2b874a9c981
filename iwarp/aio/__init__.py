"""iwarp for asyncio: the same names, awaited.

It starts no thread, so the peer's Reads and Writes are served only while the loop runs.
"""

from iwarp import (
    Batch,
    Closed,
    Completion,
    ConnectionLost,
    Counters,
    Error,
    Event,
    EventKind,
    ListenError,
    MemoryRegion,
    Message,
    Negotiated,
    Op,
    ProtectionDomain,
    ProtocolError,
    QueueFull,
    Rejected,
    RemoteBuffer,
    Rtr,
    SharedReceiveQueue,
    Status,
    Terminated,
    Timeout,
    Unreachable,
)
from iwarp.aio._completion_queue import CompletionQueue
from iwarp.aio._connection import Connection, connect
from iwarp.aio._listener import Listener, Request, listen
from iwarp.aio._server import Server, serve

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
