"""Explains captures of iWARP: what was agreed, what happened, and who broke which rule.

A frame passes through these, in order:

    _files         pcap and pcapng; the only module here that imports scapy
    _packets       link headers, IP and ESP
    _reassembler   TCP connections, each put in order by a `_flow`
    _stream        one direction's startup frame; then `_framing` follows its FPDUs
    _conversation  the connection's story; each `_side` joins segments into messages and judges them
"""

from iwarp._pickles import publish as _publish
from iwarp.capture._dissect import dissect
from iwarp.capture._records import Connection, Finding, Message, Startup, Totals, Unreadable

__all__ = ["Connection", "Finding", "Message", "Startup", "Totals", "Unreadable", "dissect"]

_publish(globals())
