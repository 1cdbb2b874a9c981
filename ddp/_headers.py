"""The two DDP headers (RFC 5041 section 4). RDMAP owns the fields named `ulp`."""

import struct
from typing import NamedTuple

from iwarp._causes import Cause, Violation

T_FLAG, L_FLAG, VERSION = 0x80, 0x40, 1
TAGGED = struct.Struct(">BBIQ")
UNTAGGED = struct.Struct(">BBIIII")


class TaggedHeader(NamedTuple):
    control: int
    ulp_control: int
    stag: int
    offset: int


class UntaggedHeader(NamedTuple):
    control: int
    ulp_control: int
    ulp_data: int
    queue: int
    msn: int
    offset: int


def is_whole(header: bytes) -> bool:
    return len(header) >= (TAGGED.size if header and header[0] & T_FLAG else UNTAGGED.size)


def parse_header(header: bytes) -> TaggedHeader | UntaggedHeader:
    """Reads a whole header, and judges nothing."""
    if header[0] & T_FLAG:
        return TaggedHeader._make(TAGGED.unpack_from(header))
    return UntaggedHeader._make(UNTAGGED.unpack_from(header))


def check_header(header: bytes) -> None:
    if not is_whole(header):
        # No code is assigned to this.
        detail = f"a ULPDU of {len(header)} octets is too short for its DDP header"
        raise Violation(Cause.STREAM_CATASTROPHIC, detail)
    if (version := header[0] & 3) != VERSION:
        cause = Cause.TAGGED_VERSION if header[0] & T_FLAG else Cause.UNTAGGED_VERSION
        raise Violation(cause, f"a segment has DDP version {version}")
