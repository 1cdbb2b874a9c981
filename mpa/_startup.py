"""The MPA Request and Reply frames (RFC 5044 section 7.1.1, RFC 6581 sections 6 and 9)."""

import struct
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, lru_cache
from typing import Self

from iwarp._arguments import Octets
from iwarp._errors import ProtocolError

REQUEST_KEY = b"MPA ID Req Frame"
REPLY_KEY = b"MPA ID Rep Frame"
MAX_PD_LENGTH = 512
UNNEGOTIATED = 0x3FFF  # an IRD or ORD that is left to the applications (RFC 6581 section 9.1)
REMEMBERED = 8  # most connections exchange the same few frames, so the results are kept

_HEADER = struct.Struct(">16sBBH")
_M, _C, _R, _S = 0x80, 0x40, 0x20, 0x10
_A = 1 << 31
_ERDMA_REVISION = 129


class Rtr(StrEnum):
    """The empty message that tells a responder that the initiator is ready to receive."""

    SEND = "send"
    WRITE = "write"
    READ = "read"


_RTR_FLAGS = {Rtr.SEND: 1 << 30, Rtr.WRITE: 1 << 15, Rtr.READ: 1 << 14}  # B, C and D


@cache
def shared(kinds: frozenset[Rtr]) -> frozenset[Rtr]:
    """There are only eight such sets, so each connection need not keep its own."""
    return kinds


@dataclass(frozen=True, slots=True, kw_only=True)
class Enhanced:
    """The four octets that lead the private data when the S flag is set."""

    ird: int
    ord: int
    peer_to_peer: bool = False
    rtr: frozenset[Rtr] = frozenset()

    def pack(self) -> bytes:
        """Returns the block's four octets."""
        flags = _A * self.peer_to_peer + sum(_RTR_FLAGS[kind] for kind in self.rtr)
        return (flags | self.ird << 16 | self.ord).to_bytes(4)

    @classmethod
    def unpack(cls, data: Octets) -> Self:
        """Reads the block from the first four octets of `data`."""
        word = int.from_bytes(data[:4])
        # Without A, the RTR flags are to be ignored (RFC 6581 section 9.2).
        kinds = frozenset(kind for kind, flag in _RTR_FLAGS.items() if word & flag and word & _A)
        rtr = shared(kinds)
        return cls(ird=word >> 16 & 0x3FFF, ord=word & 0x3FFF, peer_to_peer=word >= _A, rtr=rtr)


@dataclass(frozen=True, slots=True, kw_only=True)
class StartupFrame:
    """A Request or a Reply. `private_data` is the application's, without the enhanced block."""

    reply: bool
    revision: int
    markers: bool = False
    crc: bool = False
    rejected: bool = False
    enhanced: Enhanced | None = None
    private_data: bytes = b""

    def __post_init__(self) -> None:
        limit = MAX_PD_LENGTH - (4 if self.enhanced else 0)
        if len(self.private_data) > limit:
            raise ValueError(
                f"private data of {len(self.private_data)} octets is too long:"
                f" MPA revision {self.revision} carries at most {limit}"
            )

    def pack(self) -> bytes:
        """Returns the frame as it is sent."""
        block = self.enhanced.pack() if self.enhanced else b""
        flags = _M * self.markers | _C * self.crc | _R * self.rejected | _S * bool(block)
        data = block + self.private_data
        key = REPLY_KEY if self.reply else REQUEST_KEY
        return _HEADER.pack(key, flags, self.revision, len(data)) + data

    @classmethod
    def parse(cls, data: Octets, *, reply: bool) -> tuple[Self, int] | None:
        """The frame that `data` begins with, and its size; or None if more is needed.

        Raises ProtocolError as soon as the octets cannot be such a frame.
        """
        name = "Reply" if reply else "Request"
        if not (REPLY_KEY if reply else REQUEST_KEY).startswith(bytes(data[:16])):
            raise ProtocolError(_wrong_key(bytes(data[:40]), name))
        if len(data) < _HEADER.size:
            return None
        _, flags, revision, pd_length = _HEADER.unpack_from(data)
        if revision not in (1, 2):
            whose = ", erdma's own" if revision == _ERDMA_REVISION else ""
            raise ProtocolError(f"the MPA {name} has revision {revision}{whose}, not 1 or 2")
        if pd_length > MAX_PD_LENGTH:
            raise ProtocolError(
                f"the MPA {name} announces {pd_length} octets of private data,"
                f" and {MAX_PD_LENGTH} is the most allowed"
            )
        enhanced = revision == 2 and flags & _S  # in revision 1, S is a reserved bit
        if enhanced and pd_length < 4:
            raise ProtocolError(f"the MPA {name} sets the S flag but has no enhanced block")
        size = _HEADER.size + pd_length
        if len(data) < size:
            return None
        return cls._read(reply, revision, flags, bytes(data[_HEADER.size : size])), size

    @classmethod
    @lru_cache(REMEMBERED)
    def _read(cls, reply: bool, revision: int, flags: int, private_data: bytes) -> Self:
        enhanced = revision == 2 and flags & _S
        return cls(
            reply=reply,
            revision=revision,
            markers=bool(flags & _M),
            crc=bool(flags & _C),
            rejected=reply and bool(flags & _R),
            enhanced=Enhanced.unpack(private_data) if enhanced else None,
            private_data=private_data[4:] if enhanced else private_data,
        )


def _wrong_key(data: bytes, expected: str) -> str:
    if data.startswith(REQUEST_KEY):
        return "the peer sent an MPA Request in place of a Reply: both ends are initiators"
    if data.startswith(REPLY_KEY):
        return "the peer sent an MPA Reply in place of a Request"
    first_line = data.split(b"\r\n")[0] or data
    if b"HTTP/" in first_line or data.startswith((b"<!DOCTYPE", b"<html")):
        return f"the peer speaks HTTP, not iWARP: it sent {first_line!r}"
    return f"the peer does not speak iWARP: in place of an MPA {expected} it sent {first_line!r}"
