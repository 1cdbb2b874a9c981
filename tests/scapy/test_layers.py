"""The layers give the same octets as the endpoint's codecs, and as the tests' model of the wire."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP
from scapy.packet import Padding, Raw, fuzz

from iwarp.accel._backend import frame
from iwarp.ddp._headers import TAGGED, UNTAGGED
from iwarp.mpa import Enhanced, Rtr, StartupFrame
from iwarp.rdmap._headers import ATOMIC_RESPONSE, OPERATIONS, AtomicRequest, ReadRequest
from iwarp.rdmap._terminate import Terminate
from iwarp.scapy import (
    FPDU,
    DDPTagged,
    DDPUntagged,
    FPDUs,
    MPAEnhanced,
    MPAReply,
    MPARequest,
    RDMAAtomicRequest,
    RDMAAtomicResponse,
    RDMAImmediate,
    RDMAImmediateSE,
    RDMAReadRequest,
    RDMAReadResponse,
    RDMASend,
    RDMASendInv,
    RDMASendSE,
    RDMASendSEInv,
    RDMATerminate,
    RDMAWrite,
)
from tests import wire

u32, u64 = st.integers(0, 2**32 - 1), st.integers(0, 2**64 - 1)
DATA = {0: RDMAWrite, 2: RDMAReadResponse, 3: RDMASend, 4: RDMASendInv, 5: RDMASendSE}
DATA |= {6: RDMASendSEInv, 8: RDMAImmediate, 9: RDMAImmediateSE}
SEND = DDPUntagged() / RDMASend(data=b"a")


def layer(kind, *values, skip=0):
    names = [field.name for field in kind.fields_desc][skip:]
    return kind(**dict(zip(names, values, strict=True)))


@st.composite
def operations(draw):
    """An opcode, its layer, and its octets by the endpoint's codec."""
    opcode = draw(st.integers(0, 11))
    if opcode in DATA:
        data = draw(st.binary(max_size=9)) * draw(st.sampled_from([1, 130]))
        return opcode, DATA[opcode](data=data), data
    if opcode == wire.READ_REQUEST:
        values = draw(st.tuples(u32, u64, u32, u32, u64))
        return opcode, layer(RDMAReadRequest, *values), ReadRequest(*values).pack()
    if opcode == wire.ATOMIC_REQUEST:
        values = draw(st.tuples(st.sampled_from([0, 2]), u32, u32, u64, u64, u64, u64, u64))
        return opcode, layer(RDMAAtomicRequest, *values, skip=1), AtomicRequest(*values).pack()
    if opcode == wire.ATOMIC_RESPONSE:
        values = draw(st.tuples(u32, u64))
        return opcode, layer(RDMAAtomicResponse, *values), ATOMIC_RESPONSE.pack(*values)
    code = draw(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 255)))
    read = DDPUntagged(opcode=1, queue=1, msn=draw(u32)), RDMAReadRequest(size=draw(u32))
    ddp, rdma = draw(st.sampled_from([(None, None), (DDPTagged(stag=7), None), read]))
    length = None if ddp is None else 46
    fields = dict(zip(("layer", "etype", "code"), code, strict=True))
    terminate = RDMATerminate(**fields, segment_length=length, ddp_header=ddp, rdma_header=rdma)
    return opcode, terminate, Terminate(code, length, bytes(ddp or b""), bytes(rdma or b"")).pack()


@given(operations(), st.booleans(), u32, u32, u64, st.none() | st.sampled_from(range(0, 512, 4)))
def test_fpdus(operation, last, stag, msn, offset, phase):
    opcode, body, octets = operation
    if (queue := OPERATIONS[opcode].queue) is None:
        ddp = DDPTagged(last=last, stag=stag, offset=offset)
        header = TAGGED.pack(0x81 | last << 6, 0x40 | opcode, stag, offset)
    else:
        ddp = DDPUntagged(last=last, invalidate_stag=stag, msn=msn)
        header = UNTAGGED.pack(0x01 | last << 6, 0x40 | opcode, stag, queue, msn, 0)
    built = bytes(FPDU(phase=phase) / ddp / body)
    assert built == frame(header, octets, 9999, phase, True)
    assert built == wire.fpdu(header + octets, position=phase)

    found = FPDU(built, phase=phase)
    assert found.layers() == [FPDU, type(ddp), type(body)]
    assert (found.length, found.crc_is_good) == (len(header + octets), True)
    for name, value in body.fields.items():
        theirs = found.lastlayer().getfieldval(name)
        assert bytes(theirs) == bytes(value) if "header" in name and value else theirs == value
    assert bytes(found) == bytes(found.copy()) == built
    found.clear_cache()
    assert bytes(found) == built


depths = st.integers(0, 0x3FFF)


@given(
    st.lists(st.booleans(), min_size=5, max_size=5),
    depths,
    depths,
    st.sets(st.sampled_from(Rtr)),
    st.binary(max_size=40),
)
def test_startup_frames(flags, ird, ord, rtr, data):
    reply, markers, crc, rejected, enhanced = flags
    fields = {"markers": markers, "crc": crc, "rejected": rejected, "private_data": data}
    ours = Enhanced(ird=ird, ord=ord, peer_to_peer=bool(rtr), rtr=frozenset(rtr))
    block = MPAEnhanced(ird=ird, ord=ord, peer_to_peer=bool(rtr), **{f"{k}_rtr": 1 for k in rtr})
    kind = MPAReply if reply else MPARequest
    built = bytes(kind(enhanced=block if enhanced else None, **fields))
    ours = ours if enhanced else None
    assert built == StartupFrame(reply=reply, revision=1 + enhanced, enhanced=ours, **fields).pack()
    found = kind(built + b"next")
    assert (found.private_data, found[Padding].load) == (data, b"next")
    assert (found.enhanced.ord if enhanced else found.enhanced) == (ord if enhanced else None)


def test_what_is_set_is_kept():
    good = wire.fpdu(wire.send(1, b"a"))
    assert bytes(FPDU() / SEND) == good
    assert bytes(FPDU(crc=1) / SEND) == good[:-4] + b"\1\0\0\0"
    assert bytes(FPDU(length=7) / SEND)[:-4] == b"\0\7" + good[2:-4]
    assert bytes(FPDU(pad=b"xyz") / SEND) == wire.fpdu(wire.send(1, b"a"), pad=b"xyz")
    assert bytes(FPDU(phase=0, pointers=[8]) / SEND)[:6] == b"\0\0\0\x08" + good[:2]
    assert bytes(DDPUntagged(queue=5) / RDMAReadRequest())[6:10] == b"\0\0\0\5"
    assert bytes(MPARequest(pd_length=9, revision=3, s=1))[16:] == b"\x50\3\0\x09"
    assert bytes(RDMATerminate(r=1)) == b"\0\0\x20\0"


def test_a_changed_packet_is_summed_again_when_its_crc_is_deleted():
    packet = FPDU(wire.fpdu(wire.send(1, b"a")))
    packet[DDPUntagged].msn = 2
    assert packet.summary().startswith("FPDU (bad CRC)")
    del packet.crc
    assert bytes(packet) == wire.fpdu(wire.send(2, b"a"))


@pytest.mark.parametrize(
    ("data", "summary"),
    [
        (
            wire.request(data=wire.block(1, 2, "read") + b"hi"),
            "MPA Request revision 2 CRC IRD 1 ORD 2 RTR read + 2 octets",
        ),
        (wire.reply(wire.R, 1), "MPA Reply rejected revision 1"),
        (wire.fpdu(wire.write(7, 16)), "FPDU / DDP STag 0x00000007 TO 0x10 / Write 0 octets"),
        (wire.fpdu(wire.send(3, b"abc"), position=0), "FPDU / DDP QN 0 MSN 3 / Send 3 octets"),
        (
            wire.fpdu(wire.read_request(1, 7, 0, 64), crc=False),
            "Read Request 64 octets from STag 0x00000007 TO 0x0",
        ),
        (wire.fpdu(wire.atomic_request(1, 0, 7, 8, 5)), "FetchAdd 0x5 at STag 0x7 TO 0x8"),
        (
            wire.fpdu(wire.terminate("21020300", b"\0\0" + wire.send(1))),
            "Terminate no buffer available (1/2/2) in siw layout",
        ),
        (
            wire.stream([wire.send(1), wire.write(1, 0, b"ab")]),
            "2 FPDUs (Send 0 octets; Write 2 octets)",
        ),
        (
            wire.stream([wire.send(n, bytes(300)) for n in (1, 2)], position=400),
            "2 FPDUs (Send 300 octets; Send 300 octets)",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_segment_that_stands_alone(data, summary):
    packet = IP(bytes(IP() / TCP(sport=50000, dport=445) / data))
    assert packet.summary().endswith(summary)
    assert "Raw" not in packet.show(dump=True) + packet.show2(dump=True)
    packet.clear_cache()
    assert bytes(packet[TCP].payload) == data


@pytest.mark.parametrize(
    "data", [b"hello, world", wire.fpdu(wire.send(1, bytes(99)))[:64], bytes(40)]
)
def test_other_segments_stay_raw(data):
    assert IP(bytes(IP() / TCP(sport=50000, dport=7471) / data)).layers() == [IP, TCP, Raw]


def test_a_terminate_shows_what_it_quotes():
    read = wire.read_request(4, 0xDEAD, 0, 8)
    for control in "0100e000", "10000700":
        packet = FPDU(wire.fpdu(wire.terminate(control, b"\0\x2e" + read)))
        assert (packet.ddp_header.msn, packet.rdma_header.source_stag) == (4, 0xDEAD)


def test_several_fpdus_are_built_as_one_stream():
    assert bytes(FPDUs(fpdus=[FPDU() / SEND] * 2)) == wire.stream([wire.send(1, b"a")] * 2)


def test_scapys_own_idioms_work():
    sends = FPDU() / DDPUntagged(msn=(1, 3)) / RDMASend()
    assert [bytes(each) for each in sends] == [wire.fpdu(wire.send(msn)) for msn in (1, 2, 3)]
    assert FPDU(bytes(FPDU() / fuzz(DDPTagged(tagged=1)) / RDMAWrite())).crc_is_good
    packet = FPDU(data := wire.fpdu(wire.send(1, b"a"), position=500), phase=500)
    assert bytes(eval(packet.command())) == data


@given(st.binary(max_size=60), st.sampled_from([b"", b"\0\x30\x41\x47", wire.REQUEST_KEY]))
def test_any_octets_dissect_and_show(data, start):
    data = start + data.ljust(4, b"\0")
    packet = (MPARequest if start == wire.REQUEST_KEY else FPDU)(data)
    assert packet.summary()
    assert packet.name in packet.show(dump=True)


@pytest.mark.parametrize("phase", [0, 8, 400])
def test_markers_survive_being_dissected_again(phase):
    built = FPDU(phase=phase) / DDPUntagged() / RDMASend(data=b"a" * 600)
    again = pickle.loads(pickle.dumps(built))
    assert (again.phase, again.crc_is_good, again[RDMASend].data) == (phase, True, b"a" * 600)
    assert "###[ Send ]###" in built.show2(dump=True)


def test_fields_take_what_scapys_own_take():
    assert bytes(FPDU(pad="xyz") / SEND) == bytes(FPDU(pad=b"xyz") / SEND)
    for many in (
        FPDU() / DDPTagged(stag=[1, 2]) / RDMAWrite(),
        FPDU() / DDPUntagged(invalidate_stag=(1, 2)) / RDMASendInv(),
        FPDU() / DDPUntagged() / RDMAReadRequest(source_stag=[1, 2]),
        MPARequest(crc=[0, 1]),
    ):
        assert many.lastlayer().name in many.summary()
        assert len({each.summary() for each in many}) == 2
