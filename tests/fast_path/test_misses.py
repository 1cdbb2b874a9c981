"""Each kind of FPDU that the fast path leaves to Python, between two that it carries."""

import pytest

import iwarp
from tests import wire
from tests.fuzz import fast_path as fuzzer
from tests.fuzz.fast_path import PHRASES, Play, opening
from tests.peer import wait_until

OWN, SINK = 0x01020102, 0x5101  # the STags of the script's first region, and of its first Read
REQUEST = wire.read_request(1, OWN, 0x1000, 8)


def with_octet(ulpdu, at, value):
    return ulpdu[:at] + bytes([value]) + ulpdu[at + 1 :]


def response(offset, data, stag=SINK, **flags):
    return wire.tagged(wire.READ_RESPONSE, stag, offset, data, **flags)


# Each is the ULPDUs, and the Terminate's code if Python refuses them.
CASES = {
    "reserved DDP bit": ([with_octet(wire.send(1), 0, 0x45)], None),
    "reserved RDMAP bit": ([with_octet(wire.send(1), 1, 0x53)], None),
    "DDP version": ([wire.send(1, ddp=2)], (1, 2, 6)),
    "RDMAP version": ([wire.send(1, rdmap=2)], (0, 2, 5)),
    "short header": ([wire.send(1)[:17]], (0, 2, 7)),
    "tagged Send": ([wire.tagged(wire.SEND, SINK, 0)], (0, 2, 6)),
    "untagged Write": ([wire.untagged(wire.WRITE, 0, 1)], (0, 2, 6)),
    "wrong queue": ([wire.untagged(wire.SEND, 1, 1)], (1, 2, 1)),
    "wrong MSN": ([wire.send(2)], (1, 2, 3)),
    "wrong MO": ([wire.send(1, b"x", mo=1)], (1, 2, 4)),
    "long Send": ([wire.send(1, bytes(4001))], (1, 2, 5)),
    "Write below": ([wire.write(OWN, 0xFFF, b"xx")], (1, 1, 1)),
    "Write beyond": ([wire.write(OWN, 0x1000 + 1999, b"xx")], (1, 1, 1)),
    "Write larger": ([wire.write(OWN, 0x1000, bytes(2001))], (1, 1, 1)),
    "request with an STag": ([with_octet(REQUEST, 5, 1)], None),
    "request with an MO": ([with_octet(REQUEST, 17, 1)], (1, 2, 4)),
    "short request": ([REQUEST[:-1]], (0, 2, 7)),
    "request in two": (
        [with_octet(REQUEST[:30], 0, 1), wire.untagged(1, 1, 1, REQUEST[30:], mo=12)],
        None,
    ),
    "requests beyond IRD": (
        [wire.read_request(n, OWN, 0x1000, 1) for n in range(1, 18)],
        (1, 2, 2),
    ),
    "response to another STag": ([response(0, bytes(300), stag=SINK + 1)], (1, 1, 0)),
    "response with a gap": ([response(1, b"x", last=False)], (1, 1, 1)),
    "short response": ([response(0, bytes(299))], (1, 1, 1)),
    "long response": ([response(0, bytes(301), last=False)], (1, 1, 1)),
    "second response": ([response(0, bytes(300))] * 2, (1, 1, 0)),
}


@pytest.mark.parametrize("cuts", [b"\0\0\0", b"\7\1\x29"], ids=["whole", "cut"])
@pytest.mark.parametrize("name", CASES)
def test_a_miss_ends_as_it_would_with_no_fast_path(monkeypatch, name, cuts):
    ulpdus, code = CASES[name]
    if name == "requests beyond IRD":
        cuts = b"\0\0\0"  # or each would be answered before the next came
    traffic = [wire.write(OWN, 0x1000, b"before"), *ulpdus, wire.write(OWN, 0x1008, b"after")]
    monkeypatch.setattr(fuzzer, "KINDS", [*fuzzer.KINDS[:11], lambda *_: traffic])
    script = opening(2, cuts) + bytes([*PHRASES["post_read"], 11, 13])
    assert fuzzer.check(script) >= 2
    play = Play(script, fast=True)
    play.run()
    sent = wire.segments(play.output[24:])
    assert (sent[-1].code if sent[-1].opcode == wire.TERMINATE else None) == code
    memory = next(facts[0][1] for facts in reversed(play.trace) if isinstance(facts[0], list))
    assert (b"before" in memory[16:22], b"after" in memory) == (True, code is None)


@pytest.mark.parametrize("spoiled", [0, 1], ids=["first", "second"])
def test_nothing_is_placed_from_an_fpdu_with_a_bad_crc(rig, spoiled):
    conn, peer = rig.against_model()
    stag = conn.register(memory := bytearray(8), remote_write=True).stag
    fpdus = [bytearray(wire.fpdu(wire.write(stag, at, b"data", last=at > 0))) for at in (0, 4)]
    fpdus[spoiled][-1] ^= 1
    assert conn._fast.lent
    peer.raw(b"".join(fpdus))
    assert (peer.next().code, memory) == ((2, 0, 2), (b"data" * spoiled).ljust(8, b"\0"))


def test_a_send_where_nothing_receives(rig):
    conn, peer = rig.against_model(receives="none")
    assert conn._fast.lent
    peer.send(wire.send(1))
    assert peer.next().code == (1, 2, 2)


def test_an_answer_overtakes_a_write_that_fills_the_socket(rig):
    (conn, peer), remote = rig.against_model(), iwarp.RemoteBuffer(1, 0, 1 << 30)
    conn.post_write(b"first", remote, id="small")
    conn.post_read(remote[:2], sink := bytearray(2), id="read")
    conn.post_write(bytes(32 << 20), remote, id="large")
    request = [peer.next() for _ in range(2)][1]
    peer.send(request.response(b"ok"))
    assert [conn.cq.wait(20).id for _ in range(2)] == ["small", "read"]
    assert (sink, conn._fast.lent) == (b"ok", True)
    peer.send(request.response(b"no"))
    assert conn.cq.wait(20).error.code == 0  # invalid STag
    assert sink == b"ok"


@pytest.mark.parametrize("room", [0, 3, 6, 8])
def test_recv_into_begins_when_a_send_has_half_come(rig, room):
    (conn, peer), buffer = rig.against_model(), bytearray(room)
    peer.send(wire.send(1, b"half", last=False))
    wait_until(lambda: conn.counters.fpdus_received == 2)
    with pytest.raises(iwarp.Timeout):
        conn.recv_into(buffer, 0.002)
    buffer[:] = bytes(room)
    peer.send(wire.send(1, b"more", mo=4))
    if room < 8:
        with pytest.raises(ValueError, match="still there"):
            conn.recv_into(buffer, 20)
        assert conn.recv(20).data == b"halfmore"
    else:
        assert (conn.recv_into(buffer, 20), buffer) == (8, b"halfmore")
