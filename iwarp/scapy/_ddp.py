"""The two DDP headers (RFC 5041 section 4), with the fields that RDMAP keeps in them."""

from typing import Any

from scapy.fields import BitEnumField, BitField, IntEnumField, IntField, XIntField, XLongField
from scapy.packet import Packet, Raw

from iwarp.ddp._headers import T_FLAG, VERSION, is_whole
from iwarp.rdmap._headers import OPERATIONS, Opcode
from iwarp.scapy._layer import Layer

_OPCODES = {opcode.value: opcode.name.lower() for opcode in Opcode}
_QUEUES = {0: "send", 1: "request", 2: "terminate", 3: "atomic_response"}


def _control(tagged: int, opcode: Opcode) -> list[Any]:
    return [
        BitField("tagged", tagged, 1),
        BitField("last", 1, 1),
        BitField("reserved", 0, 4),
        BitField("version", VERSION, 2),
        BitField("rdmap_version", 1, 2),
        BitField("rdmap_reserved", 0, 2),
        BitEnumField("opcode", opcode.value, 4, _OPCODES),
    ]


def header_class(ulpdu: bytes) -> type[Packet]:
    if not is_whole(ulpdu):
        return Raw
    return DDPTagged if ulpdu[0] & T_FLAG else DDPUntagged


class _Header(Layer):
    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        """The opcode alone decides, so that a message on the wrong queue still shows."""
        operation = OPERATIONS.get(self.opcode)
        if not operation or (operation.queue is None) != isinstance(self, DDPTagged):
            return Raw
        kind: Any = super().guess_payload_class(payload)
        continues = isinstance(self, DDPUntagged) and self.offset
        # A header that is cut, or in a later segment, is only octets.
        fits = not kind.header_size or (len(payload) >= kind.header_size and not continues)
        return kind if fits else Raw

    def do_dissect_payload(self, s: bytes) -> None:
        if s:
            super().do_dissect_payload(s)
        elif (kind := self.guess_payload_class(s)) is not Raw:  # an empty message is a message
            self.add_payload(kind(data=b""))


class DDPTagged(_Header):
    name = "DDP tagged"
    fields_desc = [*_control(1, Opcode.WRITE), XIntField("stag", 0), XLongField("offset", 0)]

    def words(self) -> str:
        return f"DDP STag {self.stag:#010x} TO {self.offset:#x}{'' if self.last else ' more'}"


class DDPUntagged(_Header):
    name = "DDP untagged"
    fields_desc = [
        *_control(0, Opcode.SEND),
        XIntField("invalidate_stag", 0),
        IntEnumField("queue", 0, _QUEUES),
        IntField("msn", 1),
        IntField("offset", 0),
    ]

    def words(self) -> str:
        rest = f"{f' MO {self.offset}' if self.offset else ''}{'' if self.last else ' more'}"
        return f"DDP QN {self.queue} MSN {self.msn}{rest}"
