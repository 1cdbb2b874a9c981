"""RDMAP's operations (RFC 5040 section 4, RFC 7306). Each sets its opcode and queue."""

from typing import Any, ClassVar

from scapy.fields import (
    BitEnumField,
    BitField,
    ByteField,
    IntField,
    PacketField,
    ShortField,
    StrField,
    XIntField,
    XLongField,
    XStrField,
)
from scapy.packet import Packet, bind_bottom_up, bind_top_down

from iwarp._causes import describe
from iwarp.ddp._headers import T_FLAG, TAGGED, UNTAGGED, is_whole
from iwarp.rdmap import _headers
from iwarp.rdmap._headers import ALL_ONES, CMP_SWAP, FETCH_ADD, OPERATIONS, Opcode
from iwarp.rdmap._tolerances import read_terminate
from iwarp.scapy import _storage
from iwarp.scapy._ddp import DDPTagged, DDPUntagged, header_class
from iwarp.scapy._layer import Layer

_LAYERS = {0: "RDMAP", 1: "DDP", 2: "MPA"}


class _Operation(Layer):
    header_size: ClassVar[int] = 0


class _Data(_Operation):
    fields_desc = [StrField("data", b"")]

    def words(self) -> str:
        return f"{self.name} {len(self.data) + len(self.payload)} octets"


class RDMAWrite(_Data):
    name = "Write"


class RDMAReadResponse(_Data):
    name = "Read Response"


class _Send(_Data):
    """`data` is all of a Send that was read. A storage header is found in it when asked for."""

    def _upper(self, kind: object) -> Packet | None:
        if not (isinstance(kind, type) and issubclass(kind, _storage.UpperLayer)) or self.payload:
            return None
        continues = isinstance(self.underlayer, DDPUntagged) and self.underlayer.offset
        return None if continues else _storage.read(self.data)

    def haslayer(self, cls: Any, _subclass: bool | None = None) -> int:
        upper = self._upper(cls)
        return upper.haslayer(cls, _subclass) if upper else super().haslayer(cls, _subclass)

    def getlayer(self, cls: Any, *arguments: Any, **options: Any) -> Packet | None:
        upper = self._upper(cls)
        return (upper.getlayer if upper else super().getlayer)(cls, *arguments, **options)


class RDMASend(_Send):
    name = "Send"


class RDMASendSE(_Send):
    name = "Send with SE"


class _Invalidating(_Send):
    def words(self) -> str:
        stag = self.underlayer.invalidate_stag if isinstance(self.underlayer, DDPUntagged) else 0
        return f"{super().words()} STag {stag:#010x}"


class RDMASendInv(_Invalidating):
    name = "Send with Invalidate"


class RDMASendSEInv(_Invalidating):
    name = "Send with SE and Invalidate"


class _Immediate(_Operation):
    fields_desc = [XStrField("data", bytes(_headers.IMMEDIATE_SIZE))]

    def words(self) -> str:
        return f"{self.name} {self.data.hex()}"


class RDMAImmediate(_Immediate):
    name = "Immediate Data"


class RDMAImmediateSE(_Immediate):
    name = "Immediate Data with SE"


class RDMAReadRequest(_Operation):
    name = "Read Request"
    header_size = _headers.READ_REQUEST.size
    fields_desc = [
        XIntField("sink_stag", 0),
        XLongField("sink_offset", 0),
        IntField("size", 0),
        XIntField("source_stag", 0),
        XLongField("source_offset", 0),
    ]

    def words(self) -> str:
        source = f"STag {self.source_stag:#010x} TO {self.source_offset:#x}"
        return f"Read Request {self.size} octets from {source}"


class RDMAAtomicRequest(_Operation):
    name = "Atomic Request"
    header_size = _headers.ATOMIC_REQUEST.size
    fields_desc = [
        BitField("reserved", 0, 28),
        BitEnumField("operation", FETCH_ADD, 4, {FETCH_ADD: "FetchAdd", CMP_SWAP: "CmpSwap"}),
        IntField("identifier", 0),
        XIntField("remote_stag", 0),
        XLongField("remote_offset", 0),
        XLongField("data", 0),
        XLongField("mask", 0),
        XLongField("compare", 0),
        XLongField("compare_mask", ALL_ONES),
    ]

    def words(self) -> str:
        return self.sprintf("%operation% %data% at STag %remote_stag% TO %remote_offset%")


class RDMAAtomicResponse(_Operation):
    name = "Atomic Response"
    header_size = _headers.ATOMIC_RESPONSE.size
    fields_desc = [IntField("identifier", 0), XLongField("original", 0)]

    def words(self) -> str:
        return self.sprintf("Atomic Response %original% to request %identifier%")


class _Quoted(PacketField):
    """A header that a Terminate quotes. It is there if it is given, or if the flags say so."""

    def __init__(self, name: str) -> None:
        super().__init__(name, None, Packet)

    def i2m(self, pkt: Packet | None, i: Any) -> bytes:
        return b"" if i is None else bytes(i)

    def getfield(self, pkt: Any, s: bytes) -> tuple[bytes, Any]:
        _, d, r = pkt._flags()
        if self.name == "ddp_header" and d and is_whole(s):
            size = TAGGED.size if s[0] & T_FLAG else UNTAGGED.size
            header = header_class(s)(s[:size])
            header.remove_payload()
            return s[size:], header
        if self.name == "rdma_header" and r and len(s) >= RDMAReadRequest.header_size:
            return s[RDMAReadRequest.header_size :], RDMAReadRequest(
                s[: RDMAReadRequest.header_size]
            )
        return s, None


class _SegmentLength(ShortField):
    def addfield(self, pkt: Any, s: bytes, val: int | None) -> bytes:
        m, d, _ = pkt._flags()
        return super().addfield(pkt, s, val) if m or d or val is not None else s

    def getfield(self, pkt: Any, s: bytes) -> tuple[bytes, Any]:
        m, d, _ = pkt._flags()
        return super().getfield(pkt, s) if (m or d) and len(s) >= 2 else (s, None)


class _Flag(BitField):
    """One of M, D and R. Left unset, it says whether its field is given."""

    def i2m(self, pkt: Any, x: int | None) -> int:
        return int(pkt._flags()["mdr".index(self.name)]) if x is None else x


class RDMATerminate(_Operation):
    """The fields are as on the wire. `summary` says what they mean, in siw's layout too."""

    name = "Terminate"
    header_size = 4
    fields_desc = [
        BitEnumField("layer", 0, 4, _LAYERS),
        BitField("etype", 0, 4),
        ByteField("code", 0),
        *(_Flag(name, None, 1) for name in "mdr"),
        BitField("reserved", 0, 13),
        _SegmentLength("segment_length", None),
        _Quoted("ddp_header"),
        _Quoted("rdma_header"),
    ]

    def _flags(self) -> tuple[bool, bool, bool]:
        flags = self.m, self.d, self.r
        if (mirrored := self.reserved >> 8 & 7) and flags == (0, 0, 0):  # as Linux siw sends them
            return bool(mirrored & 1), bool(mirrored & 2), bool(mirrored & 4)
        quoted = self.segment_length, self.ddp_header, self.rdma_header
        m, d, r = (
            field is not None if flag is None else bool(flag)
            for flag, field in zip(flags, quoted, strict=True)
        )
        return m, d, r

    def words(self) -> str:
        reading, *_ = read_terminate(self.self_build(), first=False, provoked=True)
        return f"Terminate {describe(reading.code)}{' in siw layout' * reading.swapped}"


for _opcode, _kind in {
    Opcode.WRITE: RDMAWrite,
    Opcode.READ_REQUEST: RDMAReadRequest,
    Opcode.READ_RESPONSE: RDMAReadResponse,
    Opcode.SEND: RDMASend,
    Opcode.SEND_INV: RDMASendInv,
    Opcode.SEND_SE: RDMASendSE,
    Opcode.SEND_SE_INV: RDMASendSEInv,
    Opcode.TERMINATE: RDMATerminate,
    Opcode.IMMEDIATE: RDMAImmediate,
    Opcode.IMMEDIATE_SE: RDMAImmediateSE,
    Opcode.ATOMIC_REQUEST: RDMAAtomicRequest,
    Opcode.ATOMIC_RESPONSE: RDMAAtomicResponse,
}.items():
    _queue = OPERATIONS[_opcode].queue
    _header = DDPTagged if _queue is None else DDPUntagged
    bind_bottom_up(_header, _kind, opcode=_opcode.value)
    bind_top_down(_header, _kind, opcode=_opcode.value, **({"queue": _queue} if _queue else {}))
