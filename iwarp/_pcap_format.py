"""The pcap format as we write it (draft-ietf-opsawg-pcap): little-endian, in nanoseconds."""

import struct

# The magic numbers. The last is that of Alexey Kuznetsov's variant.
MICROSECONDS, NANOSECONDS, KUZNETSOV = 0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34
PCAPNG_MAGIC = b"\n\r\r\n"
ETHERNET = 1

_SNAP_LENGTH = 1 << 18
_FILE_HEADER, _RECORD_HEADER = struct.Struct("<IHH8xII"), struct.Struct("<4I")


def file_header(link_type: int) -> bytes:
    return _FILE_HEADER.pack(NANOSECONDS, 2, 4, _SNAP_LENGTH, link_type)


def record(frame: bytes, nanoseconds: int, length: int = 0) -> bytes:
    """`length` is the frame's length on the wire, if the capture has cut it short."""
    seconds, rest = divmod(nanoseconds, 10**9)
    return _RECORD_HEADER.pack(seconds, rest, len(frame), max(length, len(frame))) + frame
