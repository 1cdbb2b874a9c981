"""The storage layers build the same octets as the tests' model, and read them back."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.packet import Raw

from iwarp.scapy import (
    FPDU,
    ISER,
    DDPUntagged,
    NVMeCommand,
    NVMeResponse,
    RDMASend,
    RDMASendInv,
    RPCChunk,
    RPCoRDMA,
    RPCReadSegment,
    RPCSegment,
    SMBDData,
    SMBDNegotiateRequest,
    SMBDNegotiateResponse,
)
from tests import wire
from tests.capture import storage
from tests.capture.storage import BASE

CALL, CLOSE, PDU = storage.call(7), storage.smb2(6, 1), storage.iscsi(1, 7)
NEGOTIATION = [wire.segments(each.data)[0].payload for each in storage.smb_link(255).segments[5:]]
KINDS = (
    NVMeCommand,
    NVMeResponse,
    RPCoRDMA,
    SMBDNegotiateRequest,
    SMBDNegotiateResponse,
    SMBDData,
    ISER,
)


def chunk(*handles):
    return RPCChunk(segments=[RPCSegment(handle=each, length=9, offset=BASE) for each in handles])


BUILT = [
    (
        NVMeCommand(cid=7, address=BASE, length=512, stag=0x107, sgl_type="keyed_invalidate"),
        storage.nvme(7),
    ),
    (
        NVMeCommand(opcode=1, length=4, sgl_type="in_capsule") / b"data",
        storage.nvme_inline(0, b"data"),
    ),
    (NVMeResponse(cid=7, status="Write Fault"), storage.nvme_done(7, 0x280)),
    (NVMeResponse(status=2, dnr=1), storage.nvme_done(0, 0x4002)),
    (RPCoRDMA(xid=7, credit=8) / CALL, storage.rpc(7, CALL)),
    (
        RPCoRDMA(
            xid=7,
            credit=8,
            reads=[
                RPCReadSegment(position=40, handle=each, length=9, offset=BASE) for each in (1, 2)
            ],
            writes=[chunk(3, 4)],
            reply=[chunk(5)],
        )
        / CALL,
        storage.rpc(
            7, CALL, reads=[(40, 1, 9), (40, 2, 9)], writes=[(3, 9), (4, 9)], reply=[(5, 9)]
        ),
    ),
    (
        RPCoRDMA(xid=7, credit=8, proc="RDMA_NOMSG", reply=[chunk(5)]),
        storage.rpc(7, kind=1, reply=[(5, 9)]),
    ),
    (RPCoRDMA(xid=7, proc="RDMA_ERROR"), storage.words(7, 1, 1, 4, 2)),
    (RPCoRDMA(xid=7, proc="RDMA_ERROR", err="ERR_VERS"), storage.words(7, 1, 1, 4, 1, 1, 1)),
    (SMBDNegotiateRequest(), NEGOTIATION[0]),
    (SMBDNegotiateResponse(), NEGOTIATION[1]),
    (SMBDData(credits_granted=10), storage.smbd()),
    (
        SMBDData(credits_granted=10, remaining_data_length=5) / CLOSE,
        storage.smbd(CLOSE, remaining=5),
    ),
    (
        ISER(rsv=1, read_stag=9, read_offset=BASE, write_offset=BASE) / PDU,
        storage.iser(PDU, read_stag=9),
    ),
]


@pytest.mark.parametrize(("layer", "octets"), BUILT, ids=[each.summary() for each, _ in BUILT])
def test_built_and_read(layer, octets):
    kind = type(layer)
    built = bytes(FPDU() / DDPUntagged(invalidate_stag=3) / RDMASendInv() / layer)
    assert built == wire.fpdu(wire.send(1, octets, wire.SEND_INV, stag=3))
    packet = FPDU(built)
    assert [each for each in KINDS if each in packet] == [kind]
    assert (packet[RDMASendInv].data, packet.lastlayer().name) == (octets, "Send with Invalidate")
    read = packet[kind]
    read.clear_cache()
    assert (bytes(read), read.summary()) == (octets, layer.summary())


def test_a_length_that_is_given_is_kept():
    assert (
        bytes(SMBDData(data_length=99, data_offset=20) / b"ab")[12:]
        == bytes([20, 0, 0, 0, 99, 0, 0, 0]) + b"ab"
    )
    assert bytes(RPCoRDMA(writes=[RPCChunk(count=5)]))[20:28] == storage.words(1, 5)


def test_only_the_start_of_a_send_has_a_header():
    command = storage.nvme_inline(1, bytes(4096))
    first = FPDU(wire.fpdu(wire.send(1, command[:1000], last=False)))
    assert (first[NVMeCommand].length, len(first[NVMeCommand][Raw])) == (4096, 936)
    assert NVMeCommand not in FPDU(wire.fpdu(wire.send(1, command, mo=8)))
    assert not any(each in RDMASend(data=b"hello") for each in KINDS)


@given(st.sampled_from(BUILT), st.integers(0, 99), st.binary(max_size=4), st.integers(0, 200))
def test_a_malformed_header_raises_nothing(built, at, edit, size):
    data = (built[1][:at] + edit + built[1][at + len(edit) :])[:size]
    send = RDMASend(data=data)
    for kind in KINDS:
        if kind in send:
            assert send[kind].summary()
            assert bytes(send[kind]) == data
