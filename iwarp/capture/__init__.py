"""Explains captures of iWARP: what was agreed, what happened, and who broke which rule.

A frame passes through these, in order:

    _net     files, link headers, IP and ESP
    _tcp     each connection's octets, put in order
    _mpa     startup frames and FPDUs
    _rdmap   messages, and the rules that they break
    _ulp     the protocols above RDMAP
"""

from iwarp._pickles import publish as _publish
from iwarp.capture._dissect import dissect
from iwarp.capture._records import (
    Command,
    Connection,
    Finding,
    Message,
    Startup,
    Totals,
    Unreadable,
)

__all__ = [
    "Command",
    "Connection",
    "Finding",
    "Message",
    "Startup",
    "Totals",
    "Unreadable",
    "dissect",
]

_publish(globals())
