"""A capture's Sends, carried over to RoCE: tshark decodes NVMe-oF and iSER only there.

The Sends are found by tests/wire.py's model, and their payloads are not changed.
"""

import collections
import ipaddress
import struct
from typing import NamedTuple

from tests import wire
from tests.capture import packets

HOSTS = "192.0.2.1", "192.0.2.2"
_SEND_ONLY, _DATAGRAM, _REQUEST, _REPLY = 0x04, 0x64, 0x10, 0x13


class Send(NamedTuple):
    connection: int
    side: int
    packet: int  # in which it begins
    first: float
    last: float
    payload: bytes


def read(path):
    """Each connection's private data, and every Send in the order in which they end."""
    streams, private, sends = collections.defaultdict(bytearray), {}, []
    begun, messages, numbers = {}, {}, {}
    for packet, segment in enumerate(packets.segments(path), 1):
        ends, data = (segment.source, segment.sink), segment.data
        if data.startswith((wire.REQUEST_KEY, wire.REPLY_KEY)):
            side = data.startswith(wire.REPLY_KEY)
            connection = numbers[ends[::-1]][0] if side else len(private) // 2 + 1
            numbers[ends], private[connection, side] = (connection, side), data[24:]
            continue
        stream = streams[ends]
        if data and not stream:
            begun[ends] = packet, segment.time
        stream += data
        while len(stream) >= (size := (int.from_bytes(stream[:2]) + 9) // 4 * 4):
            ddp = wire.Segment(bytes(stream[2 : 2 + int.from_bytes(stream[:2])]))
            del stream[:size]
            if wire.SEND <= ddp.opcode <= wire.SEND_SE_INV:
                start, payload = messages.pop(ends, (begun[ends], b""))
                messages[ends] = start, payload + ddp.payload
                if ddp.last:
                    sends.append(Send(*numbers[ends], *start, segment.time, messages.pop(ends)[1]))
            begun[ends] = packet, segment.time
    return private, sends


def _frame(side, opcode, qp, payload):
    pad = -len(payload) % 4
    bth = struct.pack(">BBHII", opcode, pad << 4, 0xFFFF, qp, 0) + payload + bytes(pad + 4)
    udp = struct.pack(">4H", 49152, 4791, 8 + len(bth), 0) + bth
    return packets.ethernet(packets.ip(HOSTS[side], HOSTS[1 - side], 17, udp))


def _management(side, connection, attribute, body):
    header = struct.pack(">II4B4xQH6x", 0x80010000, 1, 1, 7, 2, 3, connection, attribute)
    return _frame(side, _DATAGRAM, 1, header + body.ljust(232, b"\0"))


def _qp(connection, side):
    return 0x100 + 2 * connection + side


def carry(private, sends, port):
    """A pcap that sets the connections up, and then has a packet for each Send."""
    gids = [ipaddress.ip_address(f"::ffff:{host}").packed for host in HOSTS]
    frames = []
    for connection in sorted({connection for connection, _ in private}):
        request = struct.pack(">I4xQ16xI20x", connection, 0x1060000 | port, _qp(connection, 0) << 8)
        request = (request + b"".join(gids)).ljust(140, b"\0") + b"\0\x40" + bytes(34)
        reply = struct.pack(">II4xI20x", 99 + connection, connection, _qp(connection, 1) << 8)
        frames.append(_management(0, connection, _REQUEST, request + private[connection, 0]))
        frames.append(_management(1, connection, _REPLY, reply + private[connection, 1]))
    times = [sends[0].first] * len(frames)
    for send in sends:
        frames.append(
            _frame(send.side, _SEND_ONLY, _qp(send.connection, 1 - send.side), send.payload)
        )
        times.append(send.last if send.side else send.first)
    return packets.pcap(frames, times=times)
