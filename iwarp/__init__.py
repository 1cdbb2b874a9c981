"""An iWARP endpoint: RDMA over ordinary TCP, with no root, kernel module or adapter.

.. PYTEST_DONT_REWRITE: or else pytest warns, for our plugin, if this is imported before it starts.
"""

import typing as _typing

import iwarp._pickles as _pickles
import iwarp.accel as accel
from iwarp._blocking.connection import Connection, connect
from iwarp._blocking.listener import Listener, Request, listen
from iwarp._blocking.server import Server, serve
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
    SetupTimeout,
    Terminated,
    Timeout,
    Unreachable,
)
from iwarp.ddp import MemoryRegion, ProtectionDomain, RemoteBuffer
from iwarp.mpa import Negotiated, Rtr
from iwarp.rdmap._counters import Counters
from iwarp.rdmap._work import Op

if _typing.TYPE_CHECKING:  # these are told which classes their connections and requests have
    from iwarp._blocking import completion_queue
    from iwarp._endpoint.engine import results
    from iwarp._endpoint.queues import events, rq

    Completion = results.Completion[Connection]
    CompletionQueue = completion_queue.CompletionQueue[Connection]
    Event = events.Event[Connection, Request]
    SharedReceiveQueue = rq.SharedReceiveQueue[CompletionQueue]
else:
    from iwarp._blocking.completion_queue import CompletionQueue
    from iwarp._endpoint.engine.results import Completion
    from iwarp._endpoint.queues.events import Event
    from iwarp._endpoint.queues.rq import SharedReceiveQueue

__version__ = "0.2.0"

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
    "accel",
    "connect",
    "listen",
    "serve",
]

_pickles.publish(globals())
SetupTimeout.__module__ = __name__  # it is caught as one of its bases, but pickled as itself
