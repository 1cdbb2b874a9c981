"""Microsoft Network Monitor's format, versions 2.0 to 2.3, which NetMon 3 also writes.

A table at the end of the file says where each frame is, so the file must be able to seek. Where a
file has lost its table, the frames are taken to follow one another, as they nearly always do.
"""

import os
import struct
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import IO

from iwarp.capture._net.files.source import BAD_HEADER, CUT, MAX_BLOCK, Damaged
from iwarp.capture._net.links import ETHERNET, ETW, NO_PACKET, RAW_IP, WIFI, Frame
from iwarp.capture._records import Unreadable

MAGIC = b"GMBU"
MAX_SIZE = 5 << 30  # offsets have 32 bits, and the table follows the last frame
# The version, the medium, the starting time, and the table's offset and size.
_HEADER = struct.Struct("<4xBBH8HII96x")
_RECORD = struct.Struct("<QII")  # microseconds since the start, length, octets captured
_TRAILER = struct.Struct("<H4xQx")  # the frame's own medium, and its FILETIME
_TRAILER_SIZES = 0, 2, 6, _TRAILER.size  # by minor version
_FILETIME_OF_1970 = 11_644_473_600  # seconds
_TABLE_PIECE = 4096

_FROM_PCAP = 0xE000  # plus a link type
_MEDIA = {0: ETHERNET, 1: ETHERNET, 2: 6, 3: 10, 6: WIFI, 7: RAW_IP, 8: RAW_IP, 9: RAW_IP}
_MEDIA |= {0xFFE0: ETW, 0xFFFB: NO_PACKET, 0xFFFF: NO_PACKET}
_UNNUMBERED = 0xFFFC, 0xFFFD, 0xFFFE  # notes about the capture, which Wireshark does not count
_MAX_NOTES = 1 << 20


def frames(file: IO[bytes], base: int, progress: Callable[[int], object]) -> Iterator[Frame]:
    """`base` is where the capture begins in `file`."""
    size = file.seek(0, os.SEEK_END) - base

    def read(at: int, count: int) -> bytes:
        if at + count > size:
            raise Damaged(CUT)
        file.seek(base + at)
        if len(data := file.read(count)) < count:
            raise Damaged(CUT)
        return data

    def listed() -> Iterator[int]:
        end = table + table_size // 4 * 4
        for at in range(table, end, _TABLE_PIECE):
            piece = read(at, min(_TABLE_PIECE, end - at))
            yield from struct.unpack(f"<{len(piece) // 4}I", piece)

    def in_turn() -> Iterator[int]:
        while done != table:
            yield done
        raise Damaged(CUT)

    try:
        minor, major, medium, *when, table, table_size = _HEADER.unpack(read(0, _HEADER.size))
        start = _start(*when) if minor < 3 else 0.0
    except (Damaged, ValueError, OverflowError, OSError):
        raise Unreadable(BAD_HEADER) from None
    if major != 2:
        raise Unreadable(f"it is version {major}.{minor} of Network Monitor's format, and not 2.x")
    trailer_size, done, unnumbered = _TRAILER_SIZES[min(minor, 3)], _HEADER.size, 0
    for count, at in enumerate(listed() if 0 < table <= size - table_size else in_turn()):
        if not count % 256:
            progress(done)
        delta, length, captured = _RECORD.unpack(read(at, _RECORD.size))
        if captured > MAX_BLOCK:
            raise Damaged(f"is damaged (a packet claims {captured} octets)")
        data = read(at + _RECORD.size, captured + trailer_size)
        if (done := done + _RECORD.size + len(data)) > size:
            raise Damaged("is damaged (its frames overlap)")
        own, filetime = _TRAILER.unpack(data[captured:].ljust(_TRAILER.size))
        if (medium := own if minor else medium) in _UNNUMBERED:
            unnumbered += 1
            if unnumbered > _MAX_NOTES:
                raise Damaged(f"is damaged (it has over {_MAX_NOTES} notes)")
            continue
        if minor >= 3:
            seconds, ticks = divmod(filetime, 10**7)
            time = seconds - _FILETIME_OF_1970 + ticks / 1e7
        else:  # ten times the field is a signed number, for a frame may precede the start
            time = start + ((delta * 10 + (1 << 63)) % (1 << 64) - (1 << 63)) / 1e7
        yield _link_type(medium), data[:captured], length, time, None
    progress(size)


def _start(year: int, month: int, weekday: int, day: int, *clock: int) -> float:
    """The file does not name its time zone, so ours is assumed, as in Wireshark."""
    hour, minute, second, millisecond = clock
    return datetime(year, month, day, hour, minute, second).timestamp() + millisecond / 1e3


def _link_type(medium: int) -> int:
    if medium & 0xF000 == _FROM_PCAP:
        return medium - _FROM_PCAP
    return _MEDIA.get(medium, 0x10000 + medium)  # beyond any link type of pcap's
