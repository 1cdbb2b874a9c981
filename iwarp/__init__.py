"""An iWARP endpoint: RDMA over ordinary TCP, with no root, kernel module or adapter."""

from iwarp import accel
from iwarp._blocking.completion_queue import CompletionQueue
from iwarp._blocking.connection import Connection, connect
from iwarp._blocking.listener import Listener, Request, listen
from iwarp._endpoint.completions import Completion, Op, Status
from iwarp._endpoint.events import Event, EventKind
from iwarp._endpoint.inbox import Message
from iwarp._endpoint.posting import Batch
from iwarp._endpoint.receive_queues import SharedReceiveQueue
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
from iwarp.ddp import MemoryRegion, ProtectionDomain, RemoteBuffer
from iwarp.mpa import Negotiated, Rtr
from iwarp.rdmap._counters import Counters

__version__ = "0.1.0"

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
    "SharedReceiveQueue",
    "Status",
    "Terminated",
    "Timeout",
    "Unreachable",
    "accel",
    "connect",
    "listen",
]

# Tracebacks and pickles should name the errors as users import them, not by a private module.
for _name in __all__:
    if isinstance(_item := globals()[_name], type) and issubclass(_item, Error):
        _item.__module__ = __name__
