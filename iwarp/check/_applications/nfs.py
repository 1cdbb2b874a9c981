"""An NFS server on RPC-over-RDMA version 1 (RFC 8166, RFC 8267).

No call has a file handle, so none can reach stored data, and nothing need be exported to us.
"""

import struct

from iwarp.check._application import Application
from iwarp.check._applications import buffers
from iwarp.check._session import Session
from iwarp.check._verdicts import Skipped, require
from iwarp.testing import Segment

_PROGRAM, _VERSION = 100003, 4
_NULL, _COMPOUND, _LOOKUP, _WRITE = 0, 1, 15, 38
_CALL, _REPLY = 0, 1
_RDMA_MSG, _RDMA_NOMSG, _RDMA_ERROR = 0, 1, 4
_CREDITS = 4
_TAG = b"iwarp-check: " + bytes(range(65, 116))  # 64 octets, which a reply to COMPOUND repeats


def _words(*numbers: int) -> bytes:
    return struct.pack(f">{len(numbers)}I", *numbers)


def _opaque(data: bytes) -> bytes:
    return _words(len(data)) + data + bytes(-len(data) % 4)


def _segment(stag: int, offset: int, length: int) -> bytes:
    return struct.pack(">IIQ", stag, length, offset)


# With no file handle before it, this LOOKUP fails. Its name makes the call too long for a Send.
_LONG_ARGUMENTS = _opaque(_TAG) + _words(0, 1, _LOOKUP) + _opaque(b"x" * 1024)


class Nfs(Application):
    """Any reply is an answer, even one that denies the call or knows only NFS version 3."""

    port = 20049
    # RFC 8797: version 1, no remote invalidation, and Sends of 1,024 octets each way.
    private_data = struct.pack(">I4B", 0xF6AB0E18, 1, 0, 0, 0)
    too_long = 1 << 20  # RFC 8797 allows 256 KiB
    only = "responder"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._xid = 0x1A570000  # of the last call
        self._long_call = b""

    def prompt(self) -> Segment:
        call = self._call(_NULL)
        return Segment("send", self._header(_RDMA_MSG) + _words(0, 0, 0) + call)

    def answered(self) -> None:
        self._reply(self._xid)

    def make_read(self) -> tuple[Segment, bytes]:
        """A Long Call is fetched whole from a Read chunk (RFC 8166 section 3.5.3)."""
        self.begin()  # until its first reply, a server grants one credit
        self._long_call = call = self._call(_COMPOUND) + _LONG_ARGUMENTS
        chunk = _words(1, 0) + _segment(buffers.SOURCE_STAG, buffers.SOURCE_OFFSET, len(call))
        self.session.send(Segment("send", self._header(_RDMA_NOMSG) + chunk + _words(0, 0, 0)))
        read = self.session.expect("read_request")
        return read, buffers.asked_for(read, call)

    def make_doomed_read(self) -> tuple[Segment, bytes]:
        """Stale memory in place of a Long Call could be another client's call, and be run again.

        So here the call is in the Send, and the chunk has only the data of a WRITE that fails for
        want of a file handle.
        """
        self.begin()
        data = b"x" * 1024
        stateid_offset_and_stability = bytes(28)
        call = self._call(_COMPOUND) + _opaque(_TAG) + _words(0, 1, _WRITE)
        call += stateid_offset_and_stability + _words(len(data))
        source = _segment(buffers.SOURCE_STAG, buffers.SOURCE_OFFSET, len(data))
        lists = _words(1, len(call)) + source + _words(0, 0, 0)
        self.session.send(Segment("send", self._header(_RDMA_MSG) + lists + call))
        read = self.session.expect("read_request")
        return read, buffers.asked_for(read, data)

    def finish_read(self) -> None:
        xid = int.from_bytes(self._long_call[:4])
        _check_tag(self._reply(xid, source=self._long_call)[12:], xid)  # after three empty lists

    def make_write(self) -> None:
        """A server that is offered a Reply chunk may Write its reply there (section 4.3.3)."""
        call, sink = self._call(_COMPOUND) + _opaque(_TAG) + _words(0, 0), bytearray(2048)
        chunk = _words(1, 1) + _segment(buffers.SINK_STAG, buffers.SINK_OFFSET, len(sink))
        self.session.send(Segment("send", self._header(_RDMA_MSG) + _words(0, 0) + chunk + call))
        # An RDMA_NOMSG has no more than two empty lists, and the chunk.
        if len(self._reply(self._xid, sink=sink)) > 8 + len(chunk):
            raise Skipped("the server sends a short reply inline, and so does not Write")
        _check_tag(bytes(sink), self._xid)

    def _call(self, procedure: int) -> bytes:
        """An RPC call's header, from the user nobody (RFC 5531 section 9 and appendix A)."""
        self._xid += 1
        credentials = _words(1) + _opaque(_words(0) + _opaque(b"iwarp") + _words(65534, 65534, 0))
        start = _words(self._xid, _CALL, 2, _PROGRAM, _VERSION, procedure)
        return start + credentials + _words(0, 0)

    def _header(self, kind: int) -> bytes:
        return _words(self._xid, 1, _CREDITS, kind)

    def _reply(self, xid: int, *, source: bytes = b"", sink: bytearray | None = None) -> bytes:
        """Returns what follows the fixed part of the transport's header."""
        message = buffers.next_send(self.session, source=source, sink=sink)
        is_ours = len(message) >= 16 and message.startswith(_words(xid, 1))
        require(is_ours, f"a Send of {len(message)} octets, which is no reply to our call")
        require(message[12:16] != _words(_RDMA_ERROR), "the server could not read our header")
        return message[16:]


def _check_tag(reply: bytes, xid: int) -> None:
    require(reply.startswith(_words(xid, _REPLY)), "the reply does not have our call's XID")
    was_run = reply[8:24] == bytes(16)  # accepted, with an empty verifier, and successful
    require(not was_run or _opaque(_TAG) in reply, "the reply does not repeat our call's tag")
