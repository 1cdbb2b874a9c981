"""The two buffers of ours that a storage command may name: one to Read, and one to Write."""

from iwarp.check._session import Session
from iwarp.check._verdicts import Failed, Unexpected, require
from iwarp.rdmap._headers import READ_REQUEST
from iwarp.testing import Segment

SOURCE_STAG, SOURCE_OFFSET = 0x00C0DE01, 0x7F0000101000
SINK_STAG, SINK_OFFSET = 0x00C0DE02, 0x7F0000202000


def asked_for(read: Segment, source: bytes) -> bytes:
    """The part of `source` that a Read Request names."""
    require(len(read.payload) == READ_REQUEST.size, "a Read Request of the wrong size")
    stag, offset, length = read.source
    start = offset - SOURCE_OFFSET
    if stag != SOURCE_STAG or not 0 <= start <= len(source) - length:
        where = f"STag {stag:#010x} at {offset:#x}"
        raise Failed(f"a Read of {length} octets from {where}, which is not what we named")
    return source[start : start + length]


def next_send(session: Session, *, source: bytes = b"", sink: bytearray | None = None) -> bytes:
    """Serves Reads from `source` and places Writes in `sink`, until a Send comes."""
    while True:
        segment = session.recv()
        if segment.op in ("send", "send_se"):
            return segment.payload
        if segment.op == "read_request" and source:
            session.send(segment.response(asked_for(segment, source)))
        elif segment.op == "write" and sink is not None:
            _place(segment, sink)
        else:
            raise Unexpected(segment, late=True)


def _place(write: Segment, sink: bytearray) -> None:
    start, size = write.offset - SINK_OFFSET, len(write.payload)
    if not size:  # its STag and TO mean nothing (RFC 5041 section 5.2)
        return
    if write.stag != SINK_STAG or not 0 <= start <= len(sink) - size:
        where = f"STag {write.stag:#010x} at {write.offset:#x}"
        raise Failed(f"a Write of {size} octets to {where}, which is not what we named")
    sink[start : start + size] = write.payload
