"""One DDP segment with every field open to change (RFC 5041 section 4, RFC 5040 section 4)."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from iwarp._arguments import Buffer, integer, octets
from iwarp._causes import Code
from iwarp.ddp._headers import L_FLAG, T_FLAG, TAGGED, UNTAGGED, is_whole
from iwarp.rdmap._headers import OPERATIONS, READ_REQUEST, Opcode, ReadRequest

_NAMES = {opcode.value: opcode.name.lower() for opcode in Opcode}
_OPCODES = {name: opcode for opcode, name in _NAMES.items()}
_BITS = {
    "stag": 32,
    "queue": 32,
    "msn": 32,
    "ddp_version": 2,
    "ddp_reserved": 4,
    "rdmap_version": 2,
    "rdmap_reserved": 2,
}


@dataclass(frozen=True, slots=True, repr=False)
class Segment:
    """What one FPDU carries. Make a variant with `dataclasses.replace`.

    `op` is a name such as "send", "write" or "read_request", or an opcode from 0 to 15. `tagged`
    and `queue` follow from it unless given. In an untagged segment, `stag` is the Invalidate STag
    and `offset` the MO, and an `msn` of None is filled in by the `Peer` that sends it. `fpdu` is
    the whole FPDU, if this segment was received.
    """

    op: str | int
    payload: bytes = b""
    _: KW_ONLY
    stag: int = 0
    offset: int = 0
    last: bool = True
    tagged: bool | None = None
    queue: int | None = None
    msn: int | None = None
    ddp_version: int = 1
    ddp_reserved: int = 0
    rdmap_version: int = 1
    rdmap_reserved: int = 0
    fpdu: bytes = field(default=b"", compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.op, str) and self.op not in _OPCODES:
            raise ValueError(f"op must be one of {', '.join(_OPCODES)}, not {self.op!r}")
        opcode = integer("op", self._opcode, 0, 15)
        queue = OPERATIONS[opcode].queue if opcode in OPERATIONS else 0
        tagged = queue is None if self.tagged is None else bool(self.tagged)
        if tagged and (self.queue, self.msn) != (None, None):
            raise ValueError("a tagged segment has no queue and no MSN")
        settle = object.__setattr__
        settle(self, "op", _NAMES.get(opcode, opcode))
        settle(self, "payload", bytes(octets(self.payload)))
        settle(self, "tagged", tagged)
        if not tagged and self.queue is None:
            settle(self, "queue", queue or 0)
        for name, bits in (*_BITS.items(), ("offset", 64 if tagged else 32)):
            if getattr(self, name) is not None or name not in ("queue", "msn"):
                settle(self, name, integer(name, getattr(self, name), 0, (1 << bits) - 1))

    @property
    def _opcode(self) -> int:
        return _OPCODES[self.op] if isinstance(self.op, str) else self.op

    @classmethod
    def read_request(
        cls, stag: int, offset: int, length: int, *, sink_stag: int = 1, sink_offset: int = 0
    ) -> Self:
        """Asks for `length` octets of the other side's memory."""
        request = ReadRequest(sink_stag, sink_offset, length, stag, offset)
        for name, value in request._asdict().items():
            integer(name, value, 0, (1 << (64 if name.endswith("offset") else 32)) - 1)
        return cls("read_request", request.pack())

    @classmethod
    def terminate(cls, layer: int, etype: int, code: int) -> Self:
        """A Terminate that quotes no header."""
        first = integer("layer", layer, 0, 15) << 4 | integer("etype", etype, 0, 15)
        return cls("terminate", bytes([first, integer("code", code, 0, 255), 0, 0]))

    def response(self, data: Buffer = b"") -> Self:
        """The Read Response to this Read Request."""
        request = self._read_request()
        stag, offset = request.sink_stag, request.sink_offset
        return type(self)("read_response", bytes(octets(data)), stag=stag, offset=offset)

    @property
    def source(self) -> tuple[int, int, int]:
        """The STag, offset and length that this Read Request asks for."""
        request = self._read_request()
        return request.source_stag, request.source_offset, request.length

    @property
    def code(self) -> Code:
        """This Terminate's layer, error type and code, read as the RFC lays them out."""
        if self.op != "terminate" or len(self.payload) < 4:
            raise ValueError(f"{self!r} is no whole Terminate")
        return self.payload[0] >> 4, self.payload[0] & 0xF, self.payload[1]

    def _read_request(self) -> ReadRequest:
        if self.op != "read_request" or len(self.payload) != READ_REQUEST.size:
            raise ValueError(f"{self!r} is no whole Read Request")
        return ReadRequest.unpack(self.payload)

    def pack(self) -> bytes:
        """The ULPDU. An MSN that is still open is 1."""
        ddp = L_FLAG * bool(self.last) | self.ddp_reserved << 2 | self.ddp_version
        rdmap = self.rdmap_version << 6 | self.rdmap_reserved << 4 | self._opcode
        if self.tagged:
            return TAGGED.pack(T_FLAG | ddp, rdmap, self.stag, self.offset) + self.payload
        msn = 1 if self.msn is None else self.msn
        return UNTAGGED.pack(ddp, rdmap, self.stag, self.queue, msn, self.offset) + self.payload

    @classmethod
    def unpack(cls, ulpdu: Buffer) -> Self:
        """Reads a ULPDU, and judges nothing but that its header is whole."""
        data = bytes(octets(ulpdu))
        if not is_whole(data):
            raise ValueError(f"a ULPDU of {len(data)} octets is too short for its DDP header")
        tagged = bool(data[0] & T_FLAG)
        header = TAGGED if tagged else UNTAGGED
        names = ("stag", "offset") if tagged else ("stag", "queue", "msn", "offset")
        ddp, rdmap, *values = header.unpack_from(data)
        fields: dict[str, Any] = dict(zip(names, values, strict=True))
        fields |= {"ddp_reserved": ddp >> 2 & 0xF, "ddp_version": ddp & 3}
        fields |= {"rdmap_reserved": rdmap >> 4 & 3, "rdmap_version": rdmap >> 6}
        last = bool(ddp & L_FLAG)
        return cls(rdmap & 0xF, data[header.size :], tagged=tagged, last=last, **fields)

    def __repr__(self) -> str:
        usual = Segment(self.op)
        parts = [repr(self.op), f"{self.payload[:64]!r}{'...' * (len(self.payload) > 64)}"]
        for name in ("offset", "last", "tagged", *_BITS):
            if (value := getattr(self, name)) != getattr(usual, name):
                parts.append(f"{name}={hex(value) if name in ('stag', 'offset') else value}")
        return f"Segment({', '.join(parts)})"
