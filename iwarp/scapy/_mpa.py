"""MPA's startup frames and FPDUs (RFC 5044 sections 4 and 7.1.1, RFC 6581 sections 6 and 9)."""

from typing import Any

from scapy.config import conf
from scapy.fields import (
    BitField,
    ByteField,
    Field,
    PacketField,
    PacketListField,
    ShortField,
    StrFixedLenField,
    StrLenField,
)
from scapy.packet import Packet

from iwarp.accel import crc32c
from iwarp.accel._python import fpdu_size
from iwarp.capture._mpa import boundaries as _boundaries
from iwarp.capture._mpa.startup import ERDMA
from iwarp.mpa._startup import REPLY_KEY, REQUEST_KEY
from iwarp.scapy._ddp import header_class
from iwarp.scapy._layer import Layer


class _Framed(Layer):
    """What follows it in the stream is not a part of it."""

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return b"", s


class MPAEnhanced(_Framed):
    name = "MPA enhanced block"
    fields_desc = [
        BitField("peer_to_peer", 0, 1),
        BitField("send_rtr", 0, 1),
        BitField("ird", 0, 14),
        BitField("write_rtr", 0, 1),
        BitField("read_rtr", 0, 1),
        BitField("ord", 0, 14),
    ]

    def words(self) -> str:
        kinds = [kind for kind in ("send", "write", "read") if self.getfieldval(f"{kind}_rtr")]
        rtr = f" RTR {'/'.join(kinds) or 'none'}" if self.peer_to_peer else ""
        return f"IRD {self.ird} ORD {self.ord}{rtr}"


class _EnhancedField(PacketField):
    def i2m(self, pkt: Packet | None, i: Any) -> bytes:
        return b"" if i is None else bytes(i)

    def getfield(self, pkt: Any, s: bytes) -> tuple[bytes, Any]:
        if pkt.s and pkt.revision == 2 and min(pkt.pd_length, len(s)) >= 4:
            return s[4:], MPAEnhanced(s[:4])
        return s, None


def _private_data_length(frame: Any) -> int:
    extra = 8 if frame.revision == ERDMA else 0  # which it does not count
    return int(frame.pd_length + extra - (0 if frame.enhanced is None else 4))


def _startup_fields(key: bytes) -> list[Any]:
    return [
        StrFixedLenField("key", key, len(key)),
        BitField("markers", 0, 1),
        BitField("crc", 1, 1),
        BitField("rejected", 0, 1),
        BitField("s", None, 1),
        BitField("reserved", 0, 4),
        ByteField("revision", None),
        ShortField("pd_length", None),
        _EnhancedField("enhanced", None, MPAEnhanced),
        StrLenField("private_data", b"", length_from=_private_data_length),
    ]


class _Startup(_Framed):
    """Left unset, the S flag and the revision follow from whether `enhanced` is given."""

    def _revision(self) -> int:
        return int(1 + (self.enhanced is not None) if self.revision is None else self.revision)

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        flags = pkt[16] | (0x10 if self.s is None and self.enhanced is not None else 0)
        length = len(pkt) - 20 + len(pay) if self.pd_length is None else self.pd_length
        return pkt[:16] + bytes([flags, self._revision()]) + length.to_bytes(2) + pkt[20:] + pay

    def words(self) -> str:
        words = [str(self.name), *["rejected"] * self.rejected, f"revision {self._revision()}"]
        words += ["CRC"] * self.crc + ["markers"] * self.markers
        words += [] if self.enhanced is None else [self.enhanced.words()]
        words += [f"+ {len(self.private_data)} octets"] * bool(self.private_data)
        return " ".join(words)


class MPARequest(_Startup):
    name = "MPA Request"
    fields_desc = _startup_fields(REQUEST_KEY)


class MPAReply(_Startup):
    name = "MPA Reply"
    fields_desc = _startup_fields(REPLY_KEY)

    def answers(self, other: Packet) -> bool:
        return isinstance(other, MPARequest)


class _Elsewhere(Field[Any, Any]):
    """A field that does not come before the payload, and so is placed by its layer."""

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s


class _Pad(_Elsewhere):
    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return x.encode() if isinstance(x, str) else x


class _Crc(_Elsewhere):
    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        return f"{x:#010x}" if isinstance(x, int) else repr(x)


class _Pointers(_Elsewhere):
    islist = 1


class FPDU(Layer):
    """`length`, `pad`, `crc` and `pointers` are computed when unset, and kept when set.

    `phase` puts markers in: it is the FPDU's position in the stream, modulo 512. Dissecting
    infers it from a sound FPDU, or takes it, as in `FPDU(octets, phase=0)`. `pointers` are the
    markers' values.
    """

    name = "FPDU"
    fields_desc = [
        ShortField("length", None),
        _Pad("pad", None),
        _Crc("crc", None),
        _Elsewhere("phase", None),
        _Pointers("pointers", None),
    ]

    def __init__(self, _pkt: bytes = b"", *args: Any, **fields: Any) -> None:
        # scapy sets keyword fields only after it has dissected.
        super().__init__(b"", *args, **fields)
        if _pkt:
            self.original = bytes(_pkt)
            if "phase" not in fields and (found := _boundaries.standing_alone(self.original)):
                self.phase = found.phase
            self.dissect(self.original)
            self.explicit = 1

    @property
    def _phase(self) -> int | None:
        return _boundaries.advance(self.phase, 0)

    def dissect(self, s: bytes) -> None:
        phase = self._phase
        length = int.from_bytes(_boundaries.unmarked(s[:6], phase)[:2])
        size = fpdu_size(length, phase)
        wire, rest = s[:size], s[size:]
        plain = bytes(_boundaries.unmarked(wire, phase))
        self.length, self.pad = length, plain[2 + length :][: -(2 + length) % 4]
        if len(wire) == size:
            self.crc = int.from_bytes(wire[-4:], "little")
        if phase is not None:
            places = _boundaries.marker_places(len(wire) - 3, phase)
            self.pointers = [int.from_bytes(wire[place : place + 4]) for place in places]
        self.do_dissect_payload(plain[2 : 2 + length])
        if rest:
            self.add_payload(conf.padding_layer(rest))

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        return header_class(payload)

    def _summed(self, ulpdu: bytes) -> bytes:
        """All that the CRC covers."""
        length = len(ulpdu) if self.length is None else self.length
        wire = bytearray(length.to_bytes(2) + ulpdu)
        wire += bytes(-len(wire) % 4) if self.pad is None else self.pad
        given = iter(self.pointers or ())
        for place in _boundaries.marker_places(fpdu_size(len(ulpdu), self._phase), self._phase):
            due = _boundaries.pointer_due(place, self._phase) & 0xFFFF
            wire[place:place] = next(given, due).to_bytes(4)
        return bytes(wire)

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        wire = self._summed(pay)
        crc: int = crc32c(wire) if self.crc is None else self.crc
        return wire + crc.to_bytes(4, "little")

    @property
    def crc_is_good(self) -> bool:
        return self.crc in (None, crc32c(self._summed(self.do_build_payload())))

    def words(self) -> str:
        # A zero field is how nearly everyone sends no CRC.
        return "FPDU" if not self.crc or self.crc_is_good else "FPDU (bad CRC)"


def split(data: bytes, phase: int | None) -> list[FPDU]:
    found = []
    while data:
        length = int.from_bytes(_boundaries.unmarked(data[:6], phase)[:2])
        size = fpdu_size(length, phase)
        found.append(FPDU(data[:size], phase=phase))
        data, phase = data[size:], _boundaries.advance(phase, size)
    return found


class _FPDUList(PacketListField):
    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        boundary = _boundaries.standing_alone(s)
        return b"", split(s, boundary.phase if boundary else None)


class FPDUs(Layer):
    """Several FPDUs in one TCP segment. `packet[FPDU]` is the first."""

    name = "FPDUs"
    fields_desc = [_FPDUList("fpdus", [], FPDU)]

    def words(self) -> str:
        shown = "; ".join(each.lastlayer().summary() for each in self.fpdus[:3])
        return f"{len(self.fpdus)} FPDUs ({shown}{'; ...' * (len(self.fpdus) > 3)})"
