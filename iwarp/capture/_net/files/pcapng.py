"""The pcapng format (draft-ietf-opsawg-pcapng). Frames are numbered as Wireshark numbers them."""

import struct
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

from iwarp.capture._net.files.source import BAD_HEADER, CUT, MAX_BLOCK, Damaged, Read
from iwarp.capture._net.links import NO_PACKET, Frame, Vantage, without_fcs
from iwarp.capture._records import Unreadable

MAX_INTERFACES = 1 << 16

SECTION, INTERFACE, ENHANCED_PACKET = 0x0A0D0D0A, 1, 6
BYTE_ORDER = 0x1A2B3C4D
TSRESOL = 9
_OLD_PACKET, _SIMPLE_PACKET = 2, 3
# Wireshark lists these among the packets: journal entries, custom blocks, and Sysdig's events.
_NUMBERED = {9, 0xBAD, 0x40000BAD, 0x204, 0x216, 0x221}
_FLAGS, _FCSLEN, _TSOFFSET = 2, 13, 14
_ORDERS = {struct.pack(f"{order}I", BYTE_ORDER): order for order in "<>"}
_HEAD = 12  # the type, the length and one word: no block is shorter
_SMALLEST = {SECTION: 28, INTERFACE: 20, _OLD_PACKET: 32, _SIMPLE_PACKET: 16, ENHANCED_PACKET: 32}
_DISAGREE = "is damaged (a block's lengths disagree)"
_MAX_OPTIONS = 64  # that are looked at in one block

_Unpack = Callable[[bytes], tuple[int, ...]]


class _Interface(NamedTuple):
    link_type: int
    per_second: int
    offset: int  # seconds to add to each time
    fcs: bool
    snap: int
    vantage: Vantage


class Reader:
    def __init__(self, read: Read) -> None:
        self._read = read
        self.others = 0  # blocks that held no packet
        self._interfaces: list[_Interface] = []  # of the present section

    def frames(self) -> Iterator[Frame]:
        try:
            yield from self._frames()
        finally:
            self._end_section()

    def _end_section(self) -> None:
        for interface in self._interfaces:
            interface.vantage.ended = True
        self._interfaces.clear()

    def _frames(self) -> Iterator[Frame]:
        read, time, begun = self._read, 0.0, False
        order, interfaces = "<", self._interfaces
        notes = 0  # numbered blocks that wait for the next packet, to take its time
        block, packet = _structs(order)
        while head := read(_HEAD):
            try:
                kind, size, number = block(head.ljust(_HEAD, b"\0"))
                if len(head) < _HEAD and (size <= MAX_BLOCK or kind == SECTION):
                    raise Damaged(CUT)
                if kind == SECTION:
                    if not (order := _ORDERS.get(head[8:], "")):
                        raise Damaged("is damaged (a section has no byte order)")
                    block, packet = _structs(order)
                    size = block(head)[1]
                    self._end_section()
                if not _SMALLEST.get(kind, _HEAD) <= size <= MAX_BLOCK:
                    raise Damaged(f"is damaged (a block claims {size} octets)")
                if len(body := read(size - _HEAD)) < size - _HEAD:
                    raise Damaged(CUT)
                if (body or head)[-4:] != head[4:8]:
                    raise Damaged(_DISAGREE)
            except Damaged:
                if begun:
                    raise
                raise Unreadable(BAD_HEADER) from None
            begun = True
            if kind == ENHANCED_PACKET or kind == _OLD_PACKET:  # noqa: SIM109 (this is faster)
                if kind == _OLD_PACKET:
                    [number] = struct.unpack_from(f"{order}H", head, 8)
                link_type, per_second, offset, fcs, _, vantage = _known(interfaces, number)
                high, low, captured, length = packet(body)
                if (spare := size - 32 - captured) < 0:
                    raise Damaged(_DISAGREE)
                if spare > 3:
                    fcs = _packet_fcs(body[16 + captured + -captured % 4 : -4], order) or fcs
                seconds, ticks = divmod(high << 32 | low, per_second)
                time = offset + seconds + ticks / per_second
                data = body[16 : 16 + captured]
            elif kind == _SIMPLE_PACKET:  # it has no time, and its one word is its length
                link_type, _, _, fcs, snap, vantage = _known(interfaces, 0)
                data, length = body[: min(number, snap, size - 16)], number
            else:
                self.others += 1
                if kind in _NUMBERED:
                    notes += 1
                elif kind == INTERFACE:
                    if len(interfaces) >= MAX_INTERFACES:
                        raise Damaged(f"is damaged (it has over {MAX_INTERFACES} interfaces)")
                    interfaces.append(self._interface(head[8:] + body[:-4], order))
                continue
            if notes:
                yield from repeat((NO_PACKET, b"", 0, time, None), notes)
                notes = 0
            frame = link_type, data, length, time, vantage if len(interfaces) > 1 else None
            yield without_fcs(frame) if fcs else frame

    def _interface(self, body: bytes, order: str) -> _Interface:
        link_type, snap = struct.unpack_from(f"{order}H2xI", body)
        options = _options(body[8:], order)
        resolution, fcs = (options.get(TSRESOL) or b"\6")[0], any(options.get(_FCSLEN, b""))
        per_second = 2 ** (resolution & 0x7F) if resolution & 0x80 else 10**resolution
        offset = options.get(_TSOFFSET, b"")
        seconds = struct.unpack(f"{order}q", offset)[0] if len(offset) == 8 else 0
        return _Interface(link_type, per_second, seconds, fcs, snap or MAX_BLOCK, Vantage())


def _structs(order: str) -> tuple[_Unpack, _Unpack]:
    return struct.Struct(f"{order}3I").unpack, struct.Struct(f"{order}4I").unpack_from


def _known(interfaces: list[_Interface], number: int) -> _Interface:
    if number >= len(interfaces):
        raise Damaged(f"is damaged (a packet names interface {number}, which is not there)")
    return interfaces[number]


def _options(data: bytes, order: str) -> dict[int, bytes]:
    found, at = {}, 0
    for _ in range(_MAX_OPTIONS):
        if at + 4 > len(data):
            break
        code, size = struct.unpack_from(f"{order}HH", data, at)
        if not code:
            break
        found[code], at = data[at + 4 : at + 4 + size], at + 4 + size + -size % 4
    return found


def _packet_fcs(options: bytes, order: str) -> bool:
    flags = _options(options, order).get(_FLAGS, b"")
    return bool(int.from_bytes(flags, "little" if order == "<" else "big") >> 5 & 15)
