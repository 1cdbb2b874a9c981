"""iWARP's formats written out again from the RFCs, with crcmod's CRC and none of iwarp's code."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import crcmod.predefined

crc32c = crcmod.predefined.mkCrcFun("crc-32c")

REQUEST_KEY, REPLY_KEY = b"MPA ID Req Frame", b"MPA ID Rep Frame"
M, C, R, S = 0x80, 0x40, 0x20, 0x10
WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INV, SEND_SE, SEND_SE_INV, TERMINATE = range(8)
IMMEDIATE, IMMEDIATE_SE, ATOMIC_REQUEST, ATOMIC_RESPONSE = range(8, 12)


def block(ird=16, ord=16, rtr=None):
    """The enhanced block. `rtr` is None for client-server, or a string that names the kinds."""
    kinds = rtr or ""
    first = ird | (rtr is not None) << 15 | ("send" in kinds) << 14
    return struct.pack(">HH", first, ord | ("write" in kinds) << 15 | ("read" in kinds) << 14)


def startup(key, flags, revision, data=b""):
    return key + struct.pack(">BBH", flags, revision, len(data)) + data


def request(flags=C | S, revision=2, data=None):
    return startup(REQUEST_KEY, flags, revision, _default(flags, data))


def reply(flags=C | S, revision=2, data=None):
    return startup(REPLY_KEY, flags, revision, _default(flags, data))


def _default(flags, data):
    return data if data is not None else block() if flags & S else b""


def tagged(opcode, stag, offset, payload=b"", *, last=True, ddp=1, rdmap=1):
    return struct.pack(">BBIQ", 0x80 | last << 6 | ddp, rdmap << 6 | opcode, stag, offset) + payload


def untagged(opcode, queue, msn, payload=b"", *, mo=0, stag=0, last=True, ddp=1, rdmap=1):
    control = last << 6 | ddp, rdmap << 6 | opcode
    return struct.pack(">BBIIII", *control, stag, queue, msn, mo) + payload


def write(stag, offset, payload=b"", **flags):
    return tagged(WRITE, stag, offset, payload, **flags)


def send(msn, payload=b"", opcode=SEND, **fields):
    return untagged(opcode, 0, msn, payload, **fields)


def read_request(msn, stag, offset, length, sink=(0x5151, 0x1000)):
    return untagged(READ_REQUEST, 1, msn, struct.pack(">IQIIQ", *sink, length, stag, offset))


def atomic_request(msn, code, stag, offset, data, mask=0, compare=0, compare_mask=2**64 - 1):
    body = struct.pack(
        ">IIIQQQQQ", code, 700 + msn, stag, offset, data, mask, compare, compare_mask
    )
    return untagged(ATOMIC_REQUEST, 1, msn, body)


def terminate(control, quoted=b""):
    return untagged(TERMINATE, 2, 1, bytes.fromhex(control) + quoted)


def fpdu(ulpdu, *, crc=True, position=None, pad=b"\0\0\0"):
    """`position` is where in the stream the FPDU begins, or None for no markers."""
    plain = struct.pack(">H", len(ulpdu)) + ulpdu
    plain += pad[: -len(plain) % 4]
    out = bytearray(plain)
    if position is not None:
        out, length_field = bytearray(), 0
        for at in range(0, len(plain) + 4, 4):  # the last word is the CRC's place
            if (position + len(out)) % 512 == 0:
                pointer = len(out) - length_field if out else 0
                length_field = length_field if out else 4
                out += struct.pack(">HH", 0, pointer & 0xFFFF)
            out += plain[at : at + 4]
    return bytes(out) + struct.pack("<I", crc32c(bytes(out)) if crc else 0)


def stream(ulpdus, *, crc=True, position=None):
    out = bytearray()
    for ulpdu in ulpdus:
        out += fpdu(ulpdu, crc=crc, position=None if position is None else position + len(out))
    return bytes(out)


def take_fpdu(data, *, crc=True, position=None, any_pad=False):
    """The first ULPDU and its FPDU's size, or None if it is not whole. Asserts that it is exact."""
    start = 4 if position is not None and position % 512 == 0 else 0
    if len(data) < start + 2:
        return None
    (length,) = struct.unpack_from(">H", data, start)
    size = len(fpdu(bytes(length), crc=False, position=position))
    if len(data) < size:
        return None
    plain = whole = bytes(data[:size])
    if position is not None:
        plain = b"".join(whole[at : at + 4] for at in range(0, size, 4) if (position + at) % 512)
    ulpdu = plain[2 : 2 + length]
    pad = plain[2 + length : -4] if any_pad else bytes(3)
    assert whole == fpdu(ulpdu, crc=crc, position=position, pad=pad), "wrong pad, marker or CRC"
    return ulpdu, size


def segments(data, *, crc=True, position=None, any_pad=False):
    found, data = [], memoryview(bytes(data))
    while data:
        ulpdu, size = take_fpdu(data, crc=crc, position=position, any_pad=any_pad)
        found.append(Segment(ulpdu))
        data, position = data[size:], None if position is None else position + size
    return found


@dataclass
class Segment:
    ulpdu: bytes

    def __post_init__(self):
        self.tagged, self.last = bool(self.ulpdu[0] & 0x80), bool(self.ulpdu[0] & 0x40)
        self.opcode = self.ulpdu[1] & 0xF
        assert (self.ulpdu[0] & 0x3F, self.ulpdu[1] & 0xF0) == (1, 0x40), "wrong version"
        if self.tagged:
            self.stag, self.offset = struct.unpack_from(">IQ", self.ulpdu, 2)
        else:
            self.stag, self.queue, self.msn, self.offset = struct.unpack_from(">4I", self.ulpdu, 2)
        self.payload = self.ulpdu[14 if self.tagged else 18 :]

    @property
    def is_wake_up(self):
        return self.opcode == WRITE and not self.payload

    @property
    def code(self):
        """A Terminate's layer, type and code."""
        assert (self.opcode, self.queue, self.msn, self.offset) == (TERMINATE, 2, 1, 0), self
        return self.payload[0] >> 4, self.payload[0] & 0xF, self.payload[1]

    @property
    def read(self):
        """A Read Request's sink STag, sink offset, length, source STag and source offset."""
        assert (self.opcode, self.queue) == (READ_REQUEST, 1), self
        return struct.unpack(">IQIIQ", self.payload)

    def response(self, data=b""):
        return tagged(READ_RESPONSE, *self.read[:2], data)


def vectors(name):
    """The vectors of one kind: those that the RFCs publish, and those derived from their rules."""
    both = json.loads(Path(__file__).with_name("vectors.json").read_text())
    return both["published"].get(name, []) + both["derived"].get(name, [])
