"""Explains captures of iWARP: what was agreed, what happened, and who broke which rule.

A frame passes through these, in order:

    _net     files, link headers, IP and ESP
    _tcp     each connection's octets, put in order
    _mpa     startup frames and FPDUs
    _rdmap   messages, and the rules that they break
    _ulp     the protocols above RDMAP

Where a capture has no handshake, or after a gap, FPDU boundaries are inferred from headers, length
fields, CRCs and markers. A stream whose start is in the capture is iWARP only if it begins with
MPA, or if a later segment is exactly an MPA Request. Tagged headers with no CRC or marker prove
little, so their STags must be non-zero, and must recur, run to six FPDUs, or be in FPDUs that fill
a segment.

A tagged segment does not say whether it is its message's first. So a Write or Read Response that
opens the capture, or follows a gap, is marked `cut` unless its Read Request shows that it is whole.

With a short snap length, each message whose header survives is counted, and marked `cut`. If the
handshake is missing too, counting begins with the first packet that proves the stream to be iWARP.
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
