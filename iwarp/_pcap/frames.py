"""The Ethernet frames that would have carried a connection's octets, for a recording."""

import ipaddress
import os
import struct

from iwarp._addresses import Address
from iwarp.accel._python import fpdu_size
from iwarp.mpa._startup import REPLY_KEY, REQUEST_KEY

_FIN, _SYN, _RST, _PSH, _ACK = 0x01, 0x02, 0x04, 0x08, 0x10
_IPV4, _IPV6 = struct.Struct(">BxHHHBB"), struct.Struct(">B3xHBB")
_TCP_PROTOCOL, _UDP_PROTOCOL = 6, 17
_TCP = struct.Struct(">HHIIBBH")
_MAX_PAYLOAD = 0xFFFF - 43  # what IPv4 has room for, in whole words
_SYN_OPTIONS = struct.pack(">BBH4B", 2, 4, _MAX_PAYLOAD, 1, 3, 3, 14)  # MSS and window scale
_STARTUP_HEADER, _M_FLAG = 20, 0x80


def _checksum(data: bytes) -> bytes:
    """RFC 1071. A ones' complement sum of words is their number modulo 0xFFFF."""
    return (-(int.from_bytes(data) << 8 * (len(data) % 2)) % 0xFFFF).to_bytes(2)


def _packed(host: str) -> bytes:
    address = ipaddress.ip_address(host.partition("%")[0])
    return (getattr(address, "ipv4_mapped", None) or address).packed


class _Direction:
    def __init__(self, address: Address) -> None:
        self.host, self.port = _packed(address[0]), address[1]
        self.seq = int.from_bytes(os.urandom(4))
        self.pending = bytearray()  # the start of a frame or FPDU
        self.position: int | None = None  # counted from the end of the startup frame
        self.markers = False
        self.ended = False


class Transcript:
    def __init__(self, local: Address, peer: Address) -> None:
        self._ours, self._theirs = _Direction(local), _Direction(peer)
        self._over = False
        self.was_reset = False  # by the peer, which the next `end` will show

    def _pair(self, outward: bool) -> tuple[_Direction, _Direction]:
        return (self._ours, self._theirs) if outward else (self._theirs, self._ours)

    def open(self, *, outward: bool) -> list[bytes]:
        steps = (outward, _SYN), (not outward, _SYN | _ACK), (outward, _ACK)
        return [self._frame(*self._pair(way), flags) for way, flags in steps]

    def data(self, data: bytes, *, outward: bool) -> list[bytes]:
        source, sink = self._pair(outward)
        source.pending += data
        frames = []
        while (size := _next_size(source)) and size <= len(source.pending):
            if source.position is not None:
                source.position += size
            elif source.pending.startswith((REQUEST_KEY, REPLY_KEY)):
                source.position, sink.markers = 0, bool(source.pending[16] & _M_FLAG)
            frames += self._carry(source, sink, size)
        return frames

    def end(self, *, outward: bool, reset: bool) -> list[bytes]:
        if self.was_reset:
            outward, reset = False, True
        source, sink = self._pair(outward)
        if self._over:
            return []
        frames = self._carry(source, sink, len(source.pending))
        if reset or (outward and source.ended):  # nothing more will pass either way
            frames += self._carry(sink, source, len(sink.pending))
        if reset or not source.ended:
            frames.append(self._frame(source, sink, (_RST if reset else _FIN) | _ACK))
        source.ended, self._over = True, reset
        return frames

    def _carry(self, source: _Direction, sink: _Direction, size: int) -> list[bytes]:
        whole = bytes(source.pending[:size])
        del source.pending[:size]
        pieces = (whole[at : at + _MAX_PAYLOAD] for at in range(0, size, _MAX_PAYLOAD))
        return [self._frame(source, sink, _PSH | _ACK, piece) for piece in pieces]

    def _frame(self, source: _Direction, sink: _Direction, flags: int, data: bytes = b"") -> bytes:
        options = _SYN_OPTIONS if flags & _SYN else b""
        numbers = source.seq, sink.seq if flags & _ACK else 0
        head = _TCP.pack(source.port, sink.port, *numbers, 20 + len(options) << 2, flags, 0xFFFF)
        tail = bytes(2) + options + data
        source.seq = source.seq + len(data) + bool(flags & (_SYN | _FIN)) & 0xFFFFFFFF
        return _ip_frame(source.host + sink.host, _TCP_PROTOCOL, head, tail)


def datagram(source: Address, sink: Address, data: bytes) -> bytes:
    head = struct.pack(">HHH", source[1], sink[1], 8 + len(data))
    return _ip_frame(_packed(source[0]) + _packed(sink[0]), _UDP_PROTOCOL, head, data)


def _ip_frame(hosts: bytes, protocol: int, head: bytes, tail: bytes) -> bytes:
    """TCP's or UDP's checksum goes between `head` and `tail`."""
    size = len(head) + 2 + len(tail)
    checksum = _checksum(hosts + struct.pack(">HH", protocol, size) + head + tail)
    if protocol == _UDP_PROTOCOL and not any(checksum):  # zero means none (RFC 768)
        checksum = b"\xff\xff"
    payload = head + checksum + tail
    if len(hosts) == 32:
        return bytes(12) + b"\x86\xdd" + _IPV6.pack(0x60, size, protocol, 64) + hosts + payload
    ip = _IPV4.pack(0x45, 20 + size, 0, 0x4000, 64, protocol)
    return bytes(12) + b"\x08\x00" + ip + _checksum(ip + hosts) + hosts + payload


def _next_size(source: _Direction) -> int:
    """Of the startup frame or FPDU that is pending, or 0 if that is not yet known."""
    data = source.pending
    if source.position is None:
        if not any(key.startswith(data[:16]) for key in (REQUEST_KEY, REPLY_KEY)):
            return len(data)  # it is not MPA, so it goes down as it came
        whole = len(data) >= _STARTUP_HEADER
        return _STARTUP_HEADER + int.from_bytes(data[18:20]) if whole else 0
    phase = source.position % 512 if source.markers else None
    field = 4 if phase == 0 else 0
    whole = len(data) >= field + 2
    return fpdu_size(int.from_bytes(data[field : field + 2]), phase) if whole else 0
