"""The pcap format (draft-ietf-opsawg-pcap)."""

import struct
from collections.abc import Iterator

from iwarp._pcap_format import KUZNETSOV, MICROSECONDS, NANOSECONDS
from iwarp.capture._net.files.source import BAD_HEADER, CUT, MAX_BLOCK, Damaged, Read
from iwarp.capture._net.links import LINK_TYPES, Frame, unknown_link_type, without_fcs
from iwarp.capture._records import Unreadable

# Ticks in a second, and the layout of a packet's header. The last is Alexey Kuznetsov's, which
# adds an interface and a protocol.
_KINDS = {MICROSECONDS: (1e6, "4I"), NANOSECONDS: (1e9, "4I"), KUZNETSOV: (1e6, "4I8x")}
MAGICS = {
    struct.pack(f"{order}I", magic): (order, *kind)
    for magic, kind in _KINDS.items()
    for order in "<>"
}
_HEADER_SIZE = 24
_HAS_FCS = 1 << 26  # in the link type, whose top four bits then count the FCS's 16-bit words


def frames(read: Read) -> Iterator[Frame]:
    if len(header := read(_HEADER_SIZE)) < _HEADER_SIZE:
        raise Unreadable(BAD_HEADER)
    order, per_second, layout = MAGICS[header[:4]]
    [bits] = struct.unpack(f"{order}I", header[-4:])
    if (link_type := bits & 0xFFFF) not in LINK_TYPES:
        raise Unreadable(unknown_link_type(link_type))
    found = _packets(read, struct.Struct(order + layout), link_type, per_second)
    fcs = 2 * (bits >> 28) if bits & _HAS_FCS else 0
    return (without_fcs(frame, fcs) for frame in found) if fcs else found


def _packets(
    read: Read, record: struct.Struct, link_type: int, per_second: float
) -> Iterator[Frame]:
    size, unpack = record.size, record.unpack
    while len(header := read(size)) == size:
        seconds, ticks, captured, length = unpack(header)
        if captured > MAX_BLOCK or not (length or captured):
            raise Damaged(f"is damaged (a packet claims {captured} octets)")
        data = read(captured)
        yield link_type, data, length, seconds + ticks / per_second
        if len(data) < captured:
            break
    if header:
        raise Damaged(CUT)
