"""The headers that storage protocols put at the start of a Send. What follows them is `Raw`."""

import struct
from contextlib import suppress
from typing import Any

from scapy.fields import (
    BitEnumField,
    BitField,
    ByteEnumField,
    ConditionalField,
    Field,
    FieldLenField,
    IntEnumField,
    IntField,
    LEIntField,
    LEShortField,
    LEThreeBytesField,
    PacketListField,
    StrLenField,
    X3BytesField,
    XByteField,
    XIntField,
    XLEIntField,
    XLELongField,
    XLEShortField,
    XLongField,
)
from scapy.packet import Packet

from iwarp.capture._ulp import iser, nvme, rpc, smbd
from iwarp.capture._ulp.decoder import Malformed
from iwarp.capture._ulp.upper import DECODERS
from iwarp.scapy._layer import Layer


class UpperLayer(Layer):
    pass


class NVMeCommand(UpperLayer):
    """An NVMe-oF command capsule. In-capsule data is the payload.

    A Fabrics command, whose opcode is 0x7f, has its type in the low octet of `nsid`. `address`,
    `length`, `stag` and `sgl_type` are the SGL descriptor.
    """

    name = "NVMe-oF command"
    fields_desc = [
        XByteField("opcode", 0x02),
        XByteField("flags", 0x40),
        XLEShortField("cid", 0),
        XLEIntField("nsid", 1),
        XLEIntField("cdw2", 0),
        XLEIntField("cdw3", 0),
        XLELongField("metadata", 0),
        XLELongField("address", 0),
        LEThreeBytesField("length", 0),
        XLEIntField("stag", 0),
        ByteEnumField(
            "sgl_type",
            nvme.KEYED,
            {
                nvme.IN_CAPSULE: "in_capsule",
                nvme.LIST_IN_CAPSULE: "list_in_capsule",
                nvme.KEYED: "keyed",
                nvme.KEYED_INVALIDATE: "keyed_invalidate",
            },
        ),
        *(XLEIntField(f"cdw{number}", 0) for number in range(10, 16)),
    ]

    def words(self) -> str:
        return f"NVMe-oF {nvme.command_name(self.opcode, self.nsid, None)} {self.cid:#x}"


class NVMeResponse(UpperLayer):
    """An NVMe-oF response capsule. `status` is the Status Code Type and then the Status Code."""

    name = "NVMe-oF response"
    fields_desc = [
        XLELongField("result", 0),
        LEShortField("sqhd", 0),
        LEShortField("sqid", 0),
        XLEShortField("cid", 0),
        BitField("dnr", 0, 1, tot_size=-2),
        BitField("more", 0, 1),
        BitField("crd", 0, 2),
        BitEnumField("status", 0, 11, nvme.STATUSES),
        BitField("phase", 0, 1, end_tot_size=-2),
    ]

    def words(self) -> str:
        return self.sprintf("NVMe-oF response %cid% %status%")


class _Item(Packet):
    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return b"", s


class RPCSegment(_Item):
    """A segment of a Write chunk or of a Reply chunk. `handle` is its STag."""

    name = "RDMA segment"
    fields_desc = [XIntField("handle", 0), IntField("length", 0), XLongField("offset", 0)]


class RPCReadSegment(_Item):
    """A segment of a Read list, with the `position` of its data in the RPC message."""

    name = "Read segment"
    fields_desc = [IntField("position", 0), *RPCSegment.fields_desc]


class RPCChunk(_Item):
    """A Write chunk or a Reply chunk. `count` is computed when it is unset."""

    name = "Chunk"
    fields_desc = [
        FieldLenField("count", None, count_of="segments", fmt="!I"),
        PacketListField("segments", [], RPCSegment, count_from=lambda chunk: chunk.count),
    ]


class _Optional(PacketListField):
    """XDR's optional data (RFC 4506 section 4.19): a list, or else at most one item."""

    __slots__ = ("_single",)

    def __init__(self, name: str, kind: type[Packet], *, single: bool = False) -> None:
        super().__init__(name, [], kind)
        self._single = single

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        items = b"".join(b"\0\0\0\1" + bytes(each) for each in val)
        return s + items + (b"" if self._single and val else bytes(4))

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, list[Any]]:
        items: list[Any] = []
        while not (self._single and items):
            (present,), s = struct.unpack_from("!I", s), s[4:]
            if not present:
                break
            item: Any = self.m2i(pkt, s)
            s = bytes(item.payload)
            item.remove_payload()
            items.append(item)
        return s, items


def _if_chunked(field: Field[Any, Any]) -> ConditionalField:
    return ConditionalField(field, lambda header: header.proc in (rpc.RDMA_MSG, rpc.RDMA_NOMSG))


def _if_version_error(field: Field[Any, Any]) -> ConditionalField:
    return ConditionalField(field, lambda header: header.proc == rpc.RDMA_ERROR and header.err == 1)


class RPCoRDMA(UpperLayer):
    """The header of RPC-over-RDMA version 1 (RFC 8166). The RPC message is the payload.

    `reads` is a list of `RPCReadSegment`, `writes` a list of `RPCChunk`, and `reply` a list of at
    most one `RPCChunk`.
    """

    name = "RPC-over-RDMA"
    fields_desc = [
        XIntField("xid", 0),
        IntField("vers", 1),
        IntField("credit", 1),
        IntEnumField("proc", rpc.RDMA_MSG, rpc.PROCEDURES),
        _if_chunked(_Optional("reads", RPCReadSegment)),
        _if_chunked(_Optional("writes", RPCChunk)),
        _if_chunked(_Optional("reply", RPCChunk, single=True)),
        ConditionalField(IntEnumField("err", 2, rpc.ERRORS), lambda it: it.proc == rpc.RDMA_ERROR),
        _if_version_error(IntField("vers_low", 1)),
        _if_version_error(IntField("vers_high", 1)),
    ]

    def words(self) -> str:
        return self.sprintf("RPC-over-RDMA %proc% XID %xid% credit %credit%")


_VERSIONS = [XLEShortField("min_version", 0x100), XLEShortField("max_version", 0x100)]
_SIZES = [
    LEIntField("preferred_send_size", 1364),
    LEIntField("max_receive_size", 8192),
    LEIntField("max_fragmented_size", 1 << 20),
]


class SMBDNegotiateRequest(UpperLayer):
    """The first Send of an SMB Direct initiator (MS-SMBD section 2.2.1)."""

    name = "SMB Direct Negotiate Request"
    fields_desc = [
        *_VERSIONS,
        LEShortField("reserved", 0),
        LEShortField("credits_requested", 255),
        *_SIZES,
    ]

    def words(self) -> str:
        return self.name


class SMBDNegotiateResponse(UpperLayer):
    """The first Send of an SMB Direct responder (MS-SMBD section 2.2.2)."""

    name = "SMB Direct Negotiate Response"
    fields_desc = [
        *_VERSIONS,
        XLEShortField("negotiated_version", 0x100),
        LEShortField("reserved", 0),
        LEShortField("credits_requested", 255),
        LEShortField("credits_granted", 255),
        XLEIntField("status", 0),
        LEIntField("max_read_write_size", 1 << 20),
        *_SIZES,
    ]

    def words(self) -> str:
        return f"{self.name} status {self.status:#x}"


class SMBDData(UpperLayer):
    """An SMB Direct Data Transfer message (MS-SMBD section 2.2.3). The SMB2 data is the payload.

    `data_offset`, `data_length` and `padding` are computed when they are unset.
    """

    name = "SMB Direct Data Transfer"
    fields_desc = [
        LEShortField("credits_requested", 255),
        LEShortField("credits_granted", 0),
        XLEShortField("flags", 0),
        LEShortField("reserved", 0),
        LEIntField("remaining_data_length", 0),
        LEIntField("data_offset", None),
        LEIntField("data_length", None),
        StrLenField("padding", b"", length_from=lambda it: max(0, it.data_offset - 20)),
    ]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        padding = pkt[20:] or bytes(smbd.DATA_OFFSET - 20 if pay and self.data_offset != 20 else 0)
        offset = (20 + len(padding) if pay else 0) if self.data_offset is None else self.data_offset
        length = len(pay) if self.data_length is None else self.data_length
        return pkt[:12] + struct.pack("<II", offset, length) + padding + pay

    def words(self) -> str:
        return f"SMB Direct {len(self.payload)} octets, {self.credits_granted} credits granted"


def _if_control(field: Field[Any, Any]) -> ConditionalField:
    return ConditionalField(field, lambda header: header.opcode == iser.CONTROL)


class ISER(UpperLayer):
    """The iSER header (RFC 7145 section 9). The iSCSI PDU is the payload.

    `wsv` and `rsv` say that the Write STag and the Read STag are valid. Of a Hello or a HelloReply,
    only the first four octets are the header, and `reserved` holds the versions and the depth.
    """

    name = "iSER"
    fields_desc = [
        BitEnumField(
            "opcode",
            iser.CONTROL,
            4,
            {iser.CONTROL: "control", iser.HELLO: "hello", iser.HELLO_REPLY: "hello_reply"},
        ),
        BitField("wsv", 0, 1),
        BitField("rsv", 0, 1),
        BitField("flags", 0, 2),
        X3BytesField("reserved", 0),
        _if_control(XIntField("write_stag", 0)),
        _if_control(XLongField("write_offset", 0)),
        _if_control(XIntField("read_stag", 0)),
        _if_control(XLongField("read_offset", 0)),
    ]

    def words(self) -> str:
        pdu = bytes(self.payload) if self.opcode == iser.CONTROL else b""
        name = iser.OPCODES.get(pdu[0] & 0x3F) if pdu else None
        return f"iSER {name or self.sprintf('%opcode%')}"


def read(data: bytes) -> UpperLayer | None:
    """The layer that the start of a Send has the shape of."""
    with suppress(struct.error):
        match _protocol(data):
            case "nvme" if len(data) >= nvme.COMMAND_SIZE:
                return NVMeCommand(data)
            case "rpc":
                return RPCoRDMA(data)
            case "smbd" if data.startswith(smbd.VERSIONS) and len(data) in (20, 32):
                return (SMBDNegotiateRequest if len(data) == 20 else SMBDNegotiateResponse)(data)
            case "smbd":
                return SMBDData(data)
            case "iser":
                return ISER(data)
    return NVMeResponse(data) if len(data) == nvme.RESPONSE_SIZE else None


def _protocol(data: bytes) -> str | None:
    """A Send may go on in further segments, so the length that its header gives is tried too."""
    lengths = [len(data)]
    if len(data) >= nvme.COMMAND_SIZE:
        lengths.append(nvme.COMMAND_SIZE + int.from_bytes(data[32:36], "little"))
    if len(data) >= smbd.DATA_OFFSET:
        lengths.append(smbd.DATA_OFFSET + int.from_bytes(data[16:20], "little"))
    for protocol, decoder in DECODERS.items():
        for length in lengths if len(data) != nvme.RESPONSE_SIZE else ():
            with suppress(struct.error, IndexError, Malformed):
                if decoder.fits(data, length, likely=protocol != "nvme"):
                    return protocol
    return None
