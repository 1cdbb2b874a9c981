"""iwarp for asyncio: the same names, awaited.

It starts no thread, so the peer's Reads and Writes are served only while the loop runs.
"""

import typing as _typing

from iwarp._endpoint.engine.results import Message, Status
from iwarp._endpoint.queues.events import EventKind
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
from iwarp.aio._connection import Connection, connect
from iwarp.aio._listener import Listener, Request, listen
from iwarp.aio._server import Server, serve
from iwarp.ddp import MemoryRegion, ProtectionDomain, RemoteBuffer
from iwarp.mpa import Negotiated, Rtr
from iwarp.rdmap._counters import Counters
from iwarp.rdmap._work import Op

if _typing.TYPE_CHECKING:  # these are told which classes their connections and requests have
    from iwarp._endpoint.engine import results
    from iwarp._endpoint.queues import events, rq
    from iwarp.aio._completion_queue import CompletionQueue as _CompletionQueue

    Completion = results.Completion[Connection]
    CompletionQueue = _CompletionQueue[Connection]
    Event = events.Event[Connection, Request]
    SharedReceiveQueue = rq.SharedReceiveQueue[CompletionQueue]
else:
    from iwarp._endpoint.engine.results import Completion
    from iwarp._endpoint.queues.events import Event
    from iwarp._endpoint.queues.rq import SharedReceiveQueue
    from iwarp.aio._completion_queue import CompletionQueue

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
