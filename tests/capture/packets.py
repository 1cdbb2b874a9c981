"""Captures made and taken apart for tests, with none of iwarp's code."""

import collections
import dataclasses
import io
import ipaddress
import struct
from pathlib import Path

from iwarp import capture
from tests import wire

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
CLIENT, SERVER = ("192.0.2.1", 50000), ("192.0.2.2", 7471)
TIMED = "stall", "long-wait", "packet-loss", "zero-window"
PCAPS = Path(__file__).parents[2] / "pcaps"


@dataclasses.dataclass(frozen=True)
class Tcp:
    source: tuple
    sink: tuple
    seq: int
    ack: int
    flags: int = ACK
    data: bytes = b""
    time: float = 0.0
    window: int = 0xFFFF

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def part(self, start, stop):
        fin = self.flags & FIN if stop < len(self.data) else 0
        return self.but(seq=self.seq + start, data=self.data[start:stop], flags=self.flags - fin)

    def tcp(self):
        numbers = self.seq % 2**32, self.ack % 2**32
        head = struct.pack(">HHII", self.source[1], self.sink[1], *numbers)
        timestamps = bytes([1, 1, 8, 10]) + bytes(8)
        return head + struct.pack(">BBH4x", 0x80, self.flags, self.window) + timestamps + self.data

    def ip(self):
        return ip(self.source[0], self.sink[0], 6, self.tcp())

    def ethernet(self):
        return ethernet(self.ip())


def ip(source, sink, protocol, payload, fragment=0):
    hosts = ipaddress.ip_address(source).packed + ipaddress.ip_address(sink).packed
    if ":" in source:
        return struct.pack(">IHBB", 6 << 28, len(payload), protocol, 64) + hosts + payload
    total = 20 + len(payload) if len(payload) < 65516 else 0
    return struct.pack(">BxHHHBB2x", 0x45, total, 7, fragment, 64, protocol) + hosts + payload


def ethertype(packet):
    return b"\x86\xdd" if packet[0] >> 4 == 6 else b"\x08\x00"


def ethernet(packet):
    return (bytes(12) + ethertype(packet) + packet).ljust(60, b"\xee")


def pcap(frames, *, link_type=1, order="<", nano=False, snap=1 << 18, times=None):
    """Takes `Tcp` segments, or frames as octets."""
    out = [
        struct.pack(
            f"{order}IHHiIII", 0xA1B23C4D if nano else 0xA1B2C3D4, 2, 4, 0, 0, snap, link_type
        )
    ]
    for index, frame in enumerate(frames):
        time, data = (
            (frame.time, frame.ethernet()) if isinstance(frame, Tcp) else (index / 1e3, frame)
        )
        time = times[index] if times else time
        scale = 10**9 if nano else 10**6
        when = divmod(round(time * scale), scale)
        out += struct.pack(f"{order}IIII", *when, len(data[:snap]), len(data)), data[:snap]
    return b"".join(out)


def segments(path):
    """The TCP in a little-endian pcap file of Ethernet or Linux cooked v2 frames."""
    data, at, found = Path(path).read_bytes(), 24, []
    scale = 1e9 if data[:2] == b"\x4d\x3c" else 1e6
    type_at, link = (0, 20) if data[20:22] == b"\x14\x01" else (12, 14)
    while at < len(data):
        seconds, ticks, size, _ = struct.unpack_from("<4I", data, at)
        frame, at = data[at + 16 : at + 16 + size], at + 16 + size
        packet = frame[link:]
        if frame[type_at : type_at + 2] == b"\x08\x00" and packet[9] == 6:
            tcp = packet[(packet[0] & 15) * 4 : int.from_bytes(packet[2:4])]
            sport, dport, seq, ack, words, flags = struct.unpack_from(">HHIIBB", tcp)
            source, sink = (str(ipaddress.ip_address(packet[n : n + 4])) for n in (12, 16))
            payload, time = tcp[(words >> 4) * 4 :], seconds + ticks / scale
            found.append(Tcp((source, sport), (sink, dport), seq, ack, flags, payload, time))
    return found


class Talk:
    """Writes one connection down. Side 0 is the initiator, and each packet takes a millisecond."""

    def __init__(self, client=CLIENT, server=SERVER, isn=(1000, 5000), time=0.0):
        self.ends, self.next, self.time = (client, server), list(isn), time
        self.segments, self.crc, self.positions = [], True, [None, None]
        self.raw(0, flags=SYN).raw(1, flags=SYN | ACK).raw(0)

    def raw(self, side, data=b"", flags=ACK):
        numbers = self.next[side], self.next[1 - side] if flags & ACK else 0
        self.time += 0.001
        ends = self.ends[side], self.ends[1 - side]
        self.segments.append(Tcp(*ends, *numbers, flags, data, self.time))
        self.next[side] += len(data) + bool(flags & (SYN | FIN))
        return self

    def start(self, request=None, reply=None):
        """Takes packets 4 and 5, so that the first FPDU is in packet 6."""
        request, reply = request or wire.request(), reply or wire.reply()
        self.crc = bool((request[16] | reply[16]) & wire.C)
        self.positions = [0 if frame[16] & wire.M else None for frame in (reply, request)]
        return self.raw(0, request).raw(1, reply)

    def send(self, side, *ulpdus):
        data = wire.stream(ulpdus, crc=self.crc, position=self.positions[side])
        if self.positions[side] is not None:
            self.positions[side] += len(data)
        return self.raw(side, data)

    def close(self, side=0):
        return self.raw(side, flags=FIN | ACK).raw(1 - side, flags=FIN | ACK).raw(side)

    def reset(self, side):
        return self.raw(side, flags=RST | ACK)

    def read(self, **options):
        return Result(pcap(self.segments), **options)


def message(header, payload, room):
    """The ULPDUs of one message. `header` takes an offset, a payload and `last`."""
    starts = range(0, len(payload) or 1, room)
    return [header(at, payload[at : at + room], at == starts[-1]) for at in starts]


def write(stag, offset, payload, room=1000, opcode=wire.WRITE):
    def header(at, piece, last):
        return wire.tagged(opcode, stag, offset + at, piece, last=last)

    return message(header, payload, room)


def send(msn, payload, room=1000):
    return message(lambda at, piece, last: wire.send(msn, piece, mo=at, last=last), payload, room)


def response(payload, room=1000):
    """To `wire.read_request`."""
    return write(0x5151, 0x1000, payload, room, wire.READ_RESPONSE)


class Result:
    def __init__(self, source, **options):
        source = pcap(source) if isinstance(source, list) else source
        source = io.BytesIO(source) if isinstance(source, bytes) else source
        self.records = list(capture.dissect(source, **options))
        self.messages, self.findings, self.connections = (
            [each for each in self.records if isinstance(each, kind)]
            for kind in (capture.Message, capture.Finding, capture.Connection)
        )
        self.ops = dict(collections.Counter(each.op for each in self.messages))
        self.rules = [each.rule for each in self.findings]
        self.errors = [each.rule for each in self.findings if each.severity == "error"]

    @property
    def timeless(self):
        """The rules that do not depend on when the packets came."""
        return [rule for rule in self.rules if rule not in TIMED]

    @property
    def connection(self):
        [only] = self.connections
        return only

    @property
    def finding(self):
        [only] = self.findings
        return only


def earlier_capture():
    """What an earlier run, or the holder of a port, has recorded."""
    return pcap(Talk().start().segments)
