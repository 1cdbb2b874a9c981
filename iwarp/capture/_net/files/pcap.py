"""The pcap format (draft-ietf-opsawg-pcap)."""

import struct
from collections.abc import Iterator
from itertools import repeat

from iwarp._pcap_format import KUZNETSOV, MICROSECONDS, NANOSECONDS
from iwarp.capture._net.files.source import BAD_HEADER, CUT, MAX_BLOCK, Damaged, Read
from iwarp.capture._net.links import LINK_TYPES, NO_PACKET, Frame, unknown_link_type, without_fcs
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
_MAX_BLANKS = 64  # records of nothing but zeros, in a row
_ZEROS = "is damaged (it has zeros in place of packets)"


def frames(read: Read) -> Iterator[Frame]:
    if len(header := read(_HEADER_SIZE)) < _HEADER_SIZE:
        raise Unreadable(BAD_HEADER)
    order, per_second, layout = MAGICS[header[:4]]
    [bits] = struct.unpack(f"{order}I", header[-4:])
    if (link_type := bits & 0xFFFF) not in LINK_TYPES:
        raise Unreadable(unknown_link_type(link_type))
    found = _packets(read, struct.Struct(order + layout), link_type, per_second)
    return map(without_fcs, found) if bits & _HAS_FCS and bits >> 28 else found


def _packets(
    read: Read, record: struct.Struct, link_type: int, per_second: float
) -> Iterator[Frame]:
    """A blank record takes a number, and the next packet's time. A crash leaves a tail of them."""
    size, unpack, blanks = record.size, record.unpack, 0
    while len(header := read(size)) == size:
        seconds, ticks, captured, length = unpack(header)
        if captured > MAX_BLOCK:
            raise Damaged(f"is damaged (a packet claims {captured} octets)")
        if not captured and not any(header):
            if (blanks := blanks + 1) > _MAX_BLANKS:
                break
            continue
        data, time = read(captured), seconds + ticks / per_second
        if blanks:
            yield from repeat((NO_PACKET, b"", 0, time, None), blanks)
            blanks = 0
        yield link_type, data, length, time, None
        if len(data) < captured:
            break
    if blanks:
        raise Damaged(_ZEROS)
    if header:
        raise Damaged(CUT)
