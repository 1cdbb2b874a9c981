"""Each FPDU that an engine refuses, between two that it takes: both use the same words for it."""

import re
import socket
import struct
from pathlib import Path

import pytest

import iwarp
from iwarp._checks import Check
from tests import wire
from tests.fuzz.engines import REMOTE, check, opening, script
from tests.peer import wait_until

# The STags of a play's regions, and of its first Read.
OWN, SHARED, READ_ONLY, NO_RIGHTS, FOREIGN = (0x01020102 + 0x00010001 * n for n in (0, 2, 3, 5, 6))
SINK = 0x5101
REQUEST = wire.read_request(1, OWN, 0x1000, 8)
ATOMIC = wire.atomic_request(1, 0, OWN, 0x1010, 1)


def with_octet(ulpdu, at, value):
    return ulpdu[:at] + bytes([value]) + ulpdu[at + 1 :]


def response(offset, data, stag=SINK, **flags):
    return wire.tagged(wire.READ_RESPONSE, stag, offset, data, **flags)


def immediate(data, **fields):
    return wire.send(1, data, wire.IMMEDIATE, **fields)


def invalidation(stag):
    return wire.send(1, b"", wire.SEND_INV, stag=stag)


def atomic_response(identifier, msn=1):
    return wire.untagged(wire.ATOMIC_RESPONSE, 3, msn, struct.pack(">IQ", identifier, 42))


ANSWER = response(0, bytes(300))
# A Read of 300 octets is outstanding, and behind it an atomic whose identifier is 2.
# Each case is C's name for the check that fails, the Terminate's code, and the ULPDUs.
CASES = {
    "reserved DDP bit": (None, None, with_octet(wire.send(1), 0, 0x45)),
    "reserved RDMAP bit": (None, None, with_octet(wire.send(1), 1, 0x53)),
    "DDP version": ("HEADER", (1, 2, 6), wire.send(1, ddp=2)),
    "RDMAP version": ("HEADER", (0, 2, 5), wire.send(1, rdmap=2)),
    "short header": ("HEADER", (0, 2, 7), wire.send(1)[:17]),
    "reserved opcode": ("HEADER", (0, 2, 6), wire.send(1, b"", 12)),
    "tagged Send": ("HEADER", (0, 2, 6), wire.tagged(wire.SEND, SINK, 0)),
    "untagged Write": ("HEADER", (0, 2, 6), wire.untagged(wire.WRITE, 0, 1)),
    "wrong queue": ("HEADER", (1, 2, 1), wire.untagged(wire.SEND, 1, 1)),
    "wrong MSN": ("MSN", (1, 2, 3), wire.send(2)),
    "wrong MO": ("MO", (1, 2, 4), wire.send(1, b"x", mo=1)),
    "long Send": ("FIT", (1, 2, 5), wire.send(1, bytes(101))),
    "Send that grows long": (
        *("FIT", (1, 2, 5)),
        *(wire.send(1, bytes(40), mo=at, last=False) for at in (0, 40, 80)),
    ),
    "short Immediate Data": ("IMMEDIATE", (0, 2, 7), immediate(bytes(7))),
    "long Immediate Data": ("IMMEDIATE", (0, 2, 7), immediate(bytes(9), last=False)),
    "Immediate Data with an MO": ("MO", (1, 2, 4), immediate(bytes(8), mo=1)),
    "Immediate Data inside a Send": (
        *("IMMEDIATE", (0, 2, 7)),
        *(wire.send(1, b"x", last=False), immediate(bytes(8), mo=1)),
    ),
    "Send inside Immediate Data": (
        *("MO", (1, 2, 4)),
        *(immediate(b"half", last=False), wire.send(1, b"more", mo=4)),
    ),
    "invalidation of nothing": ("INVALIDATE", (0, 1, 9), invalidation(5)),
    "invalidation of what is shared": ("INVALIDATE", (0, 1, 9), invalidation(SHARED)),
    "invalidation of what is not open": ("INVALIDATE", (0, 1, 9), invalidation(NO_RIGHTS)),
    "Write below": ("ACCESS", (1, 1, 1), wire.write(OWN, 0xFFF, b"xx")),
    "Write beyond": ("ACCESS", (1, 1, 1), wire.write(OWN, 0x1000 + 1999, b"xx")),
    "Write larger": ("ACCESS", (1, 1, 1), wire.write(OWN, 0x1000, bytes(2001))),
    "Write that wraps": ("ACCESS", (1, 1, 3), wire.write(SHARED, 2**64 - 1, b"xx")),
    "Write with no right": ("ACCESS", (0, 1, 2), wire.write(READ_ONLY, 0, b"x")),
    "Write to another's": ("ACCESS", (1, 1, 2), wire.write(FOREIGN, 0, b"x")),
    "Write that changes its STag": (
        *("ACCESS", (1, 1, 0)),
        *(wire.write(OWN, 0x1010, b"x", last=False), wire.write(5, 0x1011, b"x")),
    ),
    "request with an STag": (None, None, with_octet(REQUEST, 5, 1)),
    "request with an MO": ("MO", (1, 2, 4), with_octet(REQUEST, 17, 1)),
    "short request": ("SIZE", (0, 2, 7), REQUEST[:-1]),
    "long request": ("FIT", (1, 2, 5), REQUEST + b"x"),
    "request in two": (
        *(None, None),
        *(with_octet(REQUEST[:30], 0, 1), wire.untagged(1, 1, 1, REQUEST[30:], mo=12)),
    ),
    "requests beyond IRD": (
        *("IRD", (1, 2, 2)),
        *(wire.read_request(n, OWN, 0x1000, 1) for n in range(1, 18)),
    ),
    "atomics beyond IRD": (
        *("IRD", (1, 2, 2)),
        *(wire.atomic_request(n, 0, OWN, 0x1010, 1) for n in range(1, 18)),
    ),
    "Read beyond": ("ACCESS", (0, 1, 1), wire.read_request(1, OWN, 0x1000, 2001)),
    "atomic with no right": ("ACCESS", (0, 1, 2), wire.atomic_request(1, 0, READ_ONLY, 0, 1)),
    "reserved atomic": ("ATOMIC_OPERATION", (0, 2, 6), with_octet(ATOMIC, 21, 1)),
    "crooked atomic": ("ATOMIC_ALIGNMENT", (0, 2, 7), wire.atomic_request(1, 0, OWN, 0x1011, 1)),
    "response to another STag": ("READ_STAG", (1, 1, 0), response(0, bytes(300), stag=SINK + 1)),
    "response with a gap": ("READ_OFFSET", (1, 1, 1), response(1, b"x", last=False)),
    "response that wraps": ("READ_WRAP", (1, 1, 3), response(2**64 - 1, b"xx")),
    "short response": ("READ_LENGTH", (1, 1, 1), response(0, bytes(299))),
    "long response": ("READ_LENGTH", (1, 1, 1), response(0, bytes(301), last=False)),
    "second response": ("READ_ASKED", (1, 1, 0), ANSWER, ANSWER),
    "empty response": ("EMPTY_READ_ASKED", (0, 2, 6), ANSWER, atomic_response(2), response(0, b"")),
    "early atomic response": ("ATOMIC_ASKED", (1, 2, 2), atomic_response(2)),
    "second atomic response": (
        *("ATOMIC_ASKED", (1, 2, 2)),
        *(ANSWER, atomic_response(2), atomic_response(2, 2)),
    ),
    "wrong atomic response": ("ATOMIC_ORDER", (0, 2, 7), ANSWER, atomic_response(3)),
    "Terminate": ("TERMINATE", None, wire.terminate("12020000")),
    "Terminate with an MO": ("TERMINATE", None, with_octet(wire.terminate("12020000"), 17, 1)),
}
OF_THEIR_OWN = "CRC", "MARKER", "RECEIVE", "RTR", "WITHDRAWN", "END", "MEMORY"
differential = pytest.mark.usefixtures("c_engine")


def outcome(play):
    """C's name for the check that failed, and the code of the Terminate that was sent."""
    refusal, last = play.engine.refusal(), play.sent[-1] if play.sent else None
    code = last.code if last and last.opcode == wire.TERMINATE else None
    return refusal and refusal["check"], code


def memory_of(play):
    return next(facts[0] for facts in reversed(play.trace) if type(facts[0]) is list)


def test_every_check_has_a_case():
    sources = (Path(__file__).parents[2] / "accel" / "engine").glob("*.c")
    named = {name for each in sources for name in re.findall(r'"([A-Z_]{2,})"', each.read_text())}
    formats = {"OO", "OOO", "OKKK"}  # for `PyArg_ParseTuple`
    covered = {name for name, *_ in CASES.values() if name} | set(OF_THEIR_OWN)
    assert named - formats == covered >= Check.__members__.keys()


@differential
@pytest.mark.parametrize("name", CASES)
def test_a_refusal(name):
    refusal, code, *ulpdus = CASES[name]
    traffic = [wire.write(OWN, 0x1000, b"before"), *ulpdus, wire.write(OWN, 0x1008, b"after")]
    # If they were cut, each request would be answered before the next came.
    for cuts in [b"\0\0\0"] if refusal == "IRD" else [b"\0\0\0", b"\7\1\x29"]:
        start = opening("crc", "small", cuts=cuts) + script("post_read", "post_fetch_add")
        play = check(start, lambda play: play.say(*traffic))
        assert outcome(play) == (refusal, code)
        memory = memory_of(play)[1]
        assert (memory[16:22], b"after" in memory) == (b"before", refusal is None)


@differential
@pytest.mark.parametrize(("name", "at", "code"), [("CRC", -1, 2), ("MARKER", 491, 3)])
def test_a_damaged_fpdu(name, at, code):
    def then(play):
        play.frame([wire.write(OWN, 0x1000, b"damaged" * 100)])
        play.pending = bytearray(play.pending)
        play.pending[at] ^= 4

    play = check(opening("crc" if name == "CRC" else "markers_in"), then)
    assert outcome(play) == (name, (2, 0, code))
    assert b"damaged" not in memory_of(play)[1]


@differential
@pytest.mark.parametrize("flags", [["deaf"], ["posted"], ["shared"], ["ring"], ["ring", "shared"]])
def test_a_send_that_finds_no_receive(flags):
    play = check(opening(*flags) + script("send") * 7)
    assert outcome(play) == ("RECEIVE", (1, 2, 2))
    assert sum(not each.error for each in play.completions) == (6 if "ring" in flags else 0)


RTRS = {
    "send": wire.send(1),
    "write": wire.write(1, 0),
    "read": wire.read_request(1, 1, 0, 0),
    "long send": wire.send(1, b"x"),
    "unfinished write": wire.write(1, 0, last=False),
    "long read": REQUEST,
    "short read": REQUEST[:-1],
}


@differential
@pytest.mark.parametrize("agreed", ["send", "write", "read"])
def test_nothing_may_come_before_the_rtr(agreed):
    start = opening("responder", rtr=agreed, heard=False)
    for name, ulpdu in RTRS.items():
        play = check(start, lambda play, ulpdu=ulpdu: play.say(ulpdu))
        assert outcome(play) == ((None, None) if name == agreed else ("RTR", (2, 0, 7)))
    play = check(start, lambda play: play.say(wire.send(1, mo=1)))
    assert outcome(play)[0] == ("MO" if agreed == "send" else "RTR")


@differential
def test_an_fpdu_is_heard_though_the_rest_of_its_run_is_refused():
    run = [wire.write(OWN, 0x1000 + at, bytes(1500), last=False) for at in (0, 1500)]
    play = check(opening("responder", heard=False), lambda play: play.say(*run))
    assert (outcome(play), play.engine.heard) == (("ACCESS", (1, 1, 1)), True)


@differential
@pytest.mark.parametrize(
    ("phrases", "code"),
    [
        (["stall", "read", "register again", "unstall"], (0, 1, 0)),
        (["stall", "fetch_add", "register again", "unstall"], (0, 1, 0)),
        ([], (1, 1, 0)),
    ],
    ids=["read", "atomic", "write"],
)
def test_a_transfer_does_not_go_on_in_a_new_region_with_its_stag(phrases, code):
    def write_across(play):
        play.say(wire.write(OWN, 0x1000, b"old", last=False))
        play.register_again()
        play.say(wire.write(OWN, 0x1003, b"new"))

    play = check(opening() + script(*phrases), None if phrases else write_across)
    assert outcome(play) == ("WITHDRAWN", code)
    assert {each.opcode for each in play.sent} <= {wire.WRITE, wire.TERMINATE}
    assert play.conn.counters.fpdus_sent == len(play.sent)
    assert memory_of(play)[-1] == (b"before!" * 300)[:2032]


UNFINISHED = {
    "nothing": b"",
    "FPDU": wire.fpdu(wire.send(1))[:-1],
    "Write": wire.fpdu(wire.write(OWN, 0x1000, b"x", last=False)),
    "Send": wire.fpdu(wire.send(1, last=False)),
    "Immediate Data": wire.fpdu(immediate(b"x", last=False)),
    "request": wire.fpdu(with_octet(REQUEST[:30], 0, 1)),
    "response": wire.fpdu(response(0, b"x", last=False)),
}


@differential
@pytest.mark.parametrize("name", UNFINISHED)
@pytest.mark.parametrize("receives", ["posted", "ring"])
def test_a_fin_inside_a_message(name, receives):
    def then(play):
        play.append(UNFINISHED[name])
        play.deliver()
        play.peer.shutdown(socket.SHUT_WR)
        play.settle()

    error = check(opening("crc", receives) + script("post_read", "post_recv"), then).conn.error
    assert ("in the middle of a message" in str(error)) == (name != "nothing")
    assert type(error) is (iwarp.Closed if name == "nothing" else iwarp.ConnectionLost)


@differential
def test_whatever_answers_an_empty_read_is_dropped():
    """The tolerance `swollen-empty-read`"""

    def then(play):
        play.due.add("empty")
        play.conn.post_read(REMOTE[:0], play.guarded(0), id="empty")
        play.settle()
        play.say(play.sent[-1].response(b"swollen"))

    play = check(opening(), then)
    assert [(each.length, each.error) for each in play.completions] == [(0, None)]


@pytest.mark.parametrize("spoiled", [0, 1], ids=["first", "second"])
def test_nothing_is_placed_from_an_fpdu_with_a_bad_crc(in_c, rig, spoiled):
    conn, peer = rig.against_model()
    stag = conn.register(memory := bytearray(8), remote_write=True).stag
    fpdus = [bytearray(wire.fpdu(wire.write(stag, at, b"data", last=at > 0))) for at in (0, 4)]
    fpdus[spoiled][-1] ^= 1
    peer.raw(b"".join(fpdus))
    assert (peer.next().code, memory) == ((2, 0, 2), (b"data" * spoiled).ljust(8, b"\0"))


def test_a_send_where_nothing_receives(in_c, rig):
    _, peer = rig.against_model(receives="none")
    peer.send(wire.send(1))
    assert peer.next().code == (1, 2, 2)


def test_an_answer_overtakes_a_write_that_fills_the_socket(in_c, rig):
    (conn, peer), remote = rig.against_model(), iwarp.RemoteBuffer(1, 0, 1 << 30)
    conn.post_write(b"first", remote, id="small")
    conn.post_read(remote[:2], sink := bytearray(2), id="read")
    conn.post_write(bytes(32 << 20), remote, id="large")
    request = [peer.next() for _ in range(2)][1]
    peer.send(request.response(b"ok"))
    assert [conn.cq.wait(20).id for _ in range(2)] == ["small", "read"]
    assert sink == b"ok"
    peer.send(request.response(b"no"))
    assert conn.cq.wait(20).error.code == 0  # invalid STag
    assert sink == b"ok"


@pytest.mark.parametrize("room", [0, 3, 6, 8])
def test_recv_into_begins_when_a_send_has_half_come(in_c, rig, room):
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
