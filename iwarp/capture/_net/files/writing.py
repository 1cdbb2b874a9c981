"""Frames as the octets of a pcap or pcapng file, with times in nanoseconds."""

import struct
from collections.abc import Iterable, Iterator

import iwarp._pcap_format as pcap_format
from iwarp.capture._net.files import pcapng as _pcapng
from iwarp.capture._net.links import Frame


class MixedLinks(Exception):
    """A pcap file has one link type, and the frames have several."""


def _nanoseconds(time: float) -> int:
    """A float blurs the last digits, so a time that can be whole microseconds is taken as such."""
    seconds, part = divmod(min(max(time, 0.0), 2.0**32 - 1), 1)
    micro = round(part * 1e6)
    ticks = 1000 * micro if seconds + micro / 1e6 == time else round(part * 1e9)
    return int(seconds) * 10**9 + ticks


def as_pcap(frames: Iterable[Frame]) -> Iterator[bytes]:
    first = None
    for link_type, data, length, time, _ in frames:
        if first is None:
            first = link_type
            yield pcap_format.file_header(link_type)
        if link_type != first:
            raise MixedLinks
        yield pcap_format.record(data, _nanoseconds(time), length)


def as_pcapng(frames: Iterable[Frame]) -> Iterator[bytes]:
    yield _block(_pcapng.SECTION, struct.pack("<IHHq", _pcapng.BYTE_ORDER, 1, 0, -1))
    interfaces: dict[int, int] = {}
    for link_type, data, length, time, _ in frames:
        if link_type not in interfaces:
            interfaces[link_type] = len(interfaces)
            body = struct.pack("<H6xHHB7x", link_type, _pcapng.TSRESOL, 1, 9)
            yield _block(_pcapng.INTERFACE, body)
        when, sizes = divmod(_nanoseconds(time), 1 << 32), (len(data), max(length, len(data)))
        head = struct.pack("<5I", interfaces[link_type], *when, *sizes)
        yield _block(_pcapng.ENHANCED_PACKET, head + data)


def _block(kind: int, body: bytes) -> bytes:
    body += bytes(-len(body) % 4)
    size = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + size + body + size
