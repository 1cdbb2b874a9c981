"""The pcap format (draft-ietf-opsawg-pcap)."""

import struct
from collections.abc import Iterator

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
_BLOCK = 32 * 1024  # with much larger ones, malloc keeps giving pages back and asking again
_HAS_FCS = 1 << 26  # in the link type, whose top four bits then count the FCS's 16-bit words
_MAX_BLANKS = 64  # records of nothing but zeros, in a row
_ZEROS = "is damaged (it has zeros in place of packets)"


def runs(read: Read) -> Iterator[list[Frame]]:
    """The frames that each read completes. `read` may return less than it is asked for."""
    if len(block := _filled(b"", _HEADER_SIZE, read)) < _HEADER_SIZE:
        raise Unreadable(BAD_HEADER)
    order, per_second, layout = MAGICS[block[:4]]
    [bits] = struct.unpack_from(f"{order}I", block, _HEADER_SIZE - 4)
    if (link_type := bits & 0xFFFF) not in LINK_TYPES:
        raise Unreadable(unknown_link_type(link_type))
    found = _packets(
        block[_HEADER_SIZE:], read, struct.Struct(order + layout), link_type, per_second
    )
    if bits & _HAS_FCS and bits >> 28:
        return (list(map(without_fcs, run)) for run in found)
    return found


def _filled(block: bytes, size: int, read: Read) -> bytes:
    """It has at least `size` octets, unless the file ends first."""
    pieces, held = [block], len(block)
    while held < size and (more := read(_BLOCK)):
        pieces.append(more)
        held += len(more)
    return b"".join(pieces)


def _packets(
    block: bytes, read: Read, record: struct.Struct, link_type: int, per_second: float
) -> Iterator[list[Frame]]:
    """A blank record takes a number, and the next packet's time. A crash leaves a tail of them."""
    size, unpack, blanks = record.size, record.unpack_from, 0
    while len(block := _filled(block, size, read)) >= size:
        seconds, ticks, captured, length = unpack(block)
        if captured > MAX_BLOCK:
            raise Damaged(f"is damaged (a packet claims {captured} octets)")
        if not any(block[:size]):
            if (blanks := blanks + 1) > _MAX_BLANKS:
                break
            block = block[size:]
            continue
        at, time = size + captured, seconds + ticks / per_second
        block = _filled(block, at, read)
        run: list[Frame] = [(NO_PACKET, b"", 0, time, None)] * blanks
        run.append((link_type, block[size:at], length, time, None))
        blanks, held = 0, len(block)
        # The usual case: further packets, which the block holds whole.
        while (start := at + size) <= held:
            seconds, ticks, captured, length = unpack(block, at)
            if (stop := start + captured) > held or not (captured or any(block[at:start])):
                break
            run.append((link_type, block[start:stop], length, seconds + ticks / per_second, None))
            at = stop
        yield run
        if at > held:
            raise Damaged(CUT)
        block = block[at:]
    if blanks:
        raise Damaged(_ZEROS)
    if block:
        raise Damaged(CUT)
