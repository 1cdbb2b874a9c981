"""The Terminate header (RFC 5040 section 4.8), and how to put one into words."""

from dataclasses import dataclass
from typing import Self

from iwarp._causes import Cause, Code, Violation, describe
from iwarp._errors import Terminated
from iwarp.ddp._headers import (
    T_FLAG,
    TAGGED,
    UNTAGGED,
    TaggedHeader,
    UntaggedHeader,
    is_whole,
    parse_header,
)
from iwarp.rdmap._headers import OPERATIONS, READ_REQUEST, REQUEST_QUEUE, SEND_QUEUE, ReadRequest

_FLAGS = 0x80, 0x40, 0x20  # M, D and R
_SWAPPED_FLAGS = 0x01, 0x02, 0x04

_NO_BUFFER = {
    SEND_QUEUE: ": no receive was posted, or (from Linux siw) the one posted was too short",
    REQUEST_QUEUE: ": its IRD was exceeded",
}


@dataclass(frozen=True, slots=True)
class Terminate:
    code: Code
    segment_length: int | None = None
    ddp_header: bytes = b""
    rdma_header: bytes = b""
    swapped: bool = False  # it came in Linux siw's layout

    @classmethod
    def answering(cls, violation: Violation) -> Self:
        quoted = violation.segment_length, violation.ddp_header, violation.rdma_header
        return cls(violation.cause.value, *quoted)

    def pack(self) -> bytes:
        layer, etype, code = self.code
        m, d, r = _FLAGS
        length = b"" if self.segment_length is None else self.segment_length.to_bytes(2)
        flags = m * bool(length) | d * bool(self.ddp_header) | r * bool(self.rdma_header)
        control = bytes([layer << 4 | etype, code, flags, 0])
        return control + length + self.ddp_header + self.rdma_header

    @classmethod
    def unpack(cls, data: bytes, *, swapped: bool = False) -> Self:
        """Takes at least four octets. A quoted header that is flagged but cut is left out."""
        high, low = divmod(data[0], 16)
        m, d, r = (data[2] & flag for flag in (_SWAPPED_FLAGS if swapped else _FLAGS))
        rest = data[6:] if m or d else data[4:]
        ddp_header = b""
        if d and is_whole(rest):
            size = TAGGED.size if rest[0] & T_FLAG else UNTAGGED.size
            ddp_header, rest = rest[:size], rest[size:]
        return cls(
            (low, high, data[1]) if swapped else (high, low, data[1]),
            int.from_bytes(data[4:6]) if m and len(data) >= 6 else None,
            ddp_header,
            rest[: READ_REQUEST.size] if r and len(rest) >= READ_REQUEST.size else b"",
            swapped,
        )

    def explain(self) -> str:
        """The error, and the message that it blames."""
        text = describe(self.code)
        if self.rdma_header:
            read = ReadRequest.unpack(self.rdma_header)
            text += f" in a Read of {read.length} octets"
            text += f" from STag {read.source_stag:#010x} at {read.source_offset:#x}"
        elif self.ddp_header:
            header = parse_header(self.ddp_header)
            operation = OPERATIONS.get(header.ulp_control & 0xF)
            title = operation.title if operation else "message"
            if isinstance(header, TaggedHeader):
                text += f" in the {title} to STag {header.stag:#010x} at {header.offset:#x}"
            else:
                text += f" in the {title} with MSN {header.msn}"
                if self.code == Cause.NO_BUFFER.value:
                    text += _NO_BUFFER.get(header.queue, "")
        elif self.code == Cause.NO_BUFFER.value:
            text += _NO_BUFFER[SEND_QUEUE]
        return text


def blames_request(terminate: Terminate) -> bool:
    """Whether it quotes a Read or Atomic Request."""
    header = parse_header(terminate.ddp_header) if terminate.ddp_header else None
    return isinstance(header, UntaggedHeader) and header.queue == REQUEST_QUEUE


def error_from_peer(readings: list[Terminate]) -> Terminated:
    """The exception for a Terminate that has these possible readings, likeliest first."""
    likeliest, *others = readings
    text = f"the peer terminated the connection: {likeliest.explain()}"
    if likeliest.swapped:
        text += ", sent in Linux siw's swapped layout"
    if others:
        layout = "Linux siw's swapped" if others[0].swapped else "the RFC's"
        text += f"; this is ambiguous, since in {layout} layout it is {describe(others[0].code)}"
    layer, etype, code = likeliest.code
    alternative = others[0].code if others else None
    error = Terminated(
        text, layer=layer, etype=etype, code=code, sender="peer", alternative=alternative
    )
    error.quoted = likeliest.ddp_header + likeliest.rdma_header
    return error
