"""RDMAP (RFC 5040 and 7306): the operations, and one whole connection as a state machine."""

from iwarp._pickles import publish as _publish
from iwarp.rdmap._connection import Connection
from iwarp.rdmap._events import Ended, Established, FallBack, Requested
from iwarp.rdmap._work import CmpSwap, FetchAdd, Immediate, Read, Receive, Send, Write
from iwarp.rdmap._work import Work as _Work

__all__ = [
    "CmpSwap",
    "Connection",
    "Ended",
    "Established",
    "FallBack",
    "FetchAdd",
    "Immediate",
    "Read",
    "Receive",
    "Requested",
    "Send",
    "Write",
]

_publish(globals(), _Work)
