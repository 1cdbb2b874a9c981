"""Why a data path has halted, where that is not a `Violation`, and the words for C's halts."""

from typing import NamedTuple

from iwarp._causes import Cause, Violation
from iwarp._checks import Check
from iwarp.accel._python import BAD_CRC, BAD_MARKER
from iwarp.ddp._headers import L_FLAG, T_FLAG, TAGGED, UNTAGGED, check_header, is_whole
from iwarp.ddp._tagged import ATOMIC, READ, WRITE, TaggedBuffers, withdrawn
from iwarp.mpa._deframer import BadFpdu
from iwarp.rdmap._headers import (
    OPERATIONS,
    QUEUE_TITLES,
    AtomicRequest,
    Opcode,
    ReadRequest,
    check_operation,
    check_rtr,
)


class PeerTerminated(Exception):
    def __init__(self, header: bytes) -> None:
        self.header = header


class EndOfStream(Exception):
    """The peer's FIN has come."""

    def __init__(self, inside_message: bool) -> None:
        self.inside_message = inside_message


class LocalFault(Exception):
    """A fault of our own. After one that left the outgoing stream `intact`, a Terminate can go."""

    def __init__(self, name: str, *, intact: bool) -> None:
        super().__init__(f"the connection was broken off by {name}")
        self.intact = intact


def quote(violation: Violation, header: bytes, length: int, body: bytes = b"") -> Violation:
    """Adds what the Terminate is to quote of a segment (RFC 5040 section 4.8, figure 10)."""
    if not violation.cause.is_mpa:
        violation.segment_length = len(header) + length
        violation.ddp_header = header if is_whole(header) else b""
    if violation.cause.value[:2] == (0, 1) and header[1] & 0xF == Opcode.READ_REQUEST:
        violation.rdma_header = body
    return violation


class Refusal(NamedTuple):
    """The C engine's account of a halt: which check failed, on which segment."""

    check: str
    header: bytes
    length: int  # of the segment's payload
    body: bytes  # a request or Terminate; or all of an FPDU that is damaged
    found: int
    due: int

    def in_words(self, buffers: TaggedBuffers) -> Exception:
        match self.check:
            case "END":
                return EndOfStream(bool(self.found))
            case "MEMORY":
                return LocalFault("MemoryError", intact=bool(self.found))
            case "TERMINATE":
                return PeerTerminated(self.body)
            case "CRC" | "MARKER":
                return BadFpdu(BAD_CRC if self.check == "CRC" else BAD_MARKER, self.body)
        try:
            violation = self._repeat(buffers)
        except Violation as raised:
            violation = raised.with_traceback(None)
        body = self.body
        if self.check == "WITHDRAWN" and self.header[1] & 0xF == Opcode.READ_REQUEST:
            body = ReadRequest.unpack(body).after(self.found).pack()
        return quote(violation, self.header, self.length, body)

    def _repeat(self, buffers: TaggedBuffers) -> Violation:
        """Returns the failure, or raises it from Python's own form of the check."""
        header = self.header
        check_header(header)
        queue = None if header[0] & T_FLAG else UNTAGGED.unpack(header)[3]
        operation, opcode = check_operation(header[1], queue), header[1] & 0xF
        if self.check in Check.__members__:
            title = operation.title if self.check == "SIZE" else QUEUE_TITLES[queue or 0]
            return Check[self.check].failed(self.found, self.due, title)
        if self.check == "RTR":
            check_rtr(Opcode(self.due), opcode, bool(header[0] & L_FLAG), self.length, self.body)
        if OPERATIONS[opcode].invalidates:
            buffers.check_invalidation(stag := UNTAGGED.unpack(header)[2])
            return Violation(Cause.CANNOT_INVALIDATE, f"STag {stag:#010x} was not yet valid")
        if opcode == Opcode.WRITE:
            access, (stag, offset), length = WRITE, TAGGED.unpack(header)[2:], self.length
        elif opcode == Opcode.READ_REQUEST:
            access, (length, stag, offset) = READ, ReadRequest.unpack(self.body)[2:]
        else:
            access, (stag, offset), length = ATOMIC, AtomicRequest.unpack(self.body)[2:4], 8
        if self.check == "ACCESS":  # which passes only if the STag has been registered since
            buffers.check(access, stag, offset, length)
        return withdrawn(stag, access)
