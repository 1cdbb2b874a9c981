"""`corrupt`, and faults in the Request and Reply. tests/wire.py writes and judges the octets."""

import pytest

import iwarp
from iwarp.testing import Relay
from iwarp.testing._relay.faults import parse
from tests import wire
from tests.relay.test_stream import Bench, sends
from tests.wire import C, M, R, S

BLOCK = wire.block(4, 8, "read")
FRAMES = {
    "request": ("initiator", wire.request(data=BLOCK + b"mine")),
    "reply": ("responder", wire.reply(data=BLOCK + b"mine")),
}

each_frame = pytest.mark.parametrize("op", FRAMES)


@pytest.mark.parametrize(
    ("keys", "payload"),
    [("", b"\x9bata"), ("at=2", b"da\x8ba"), ("at=-1", b"dat\x9e"), ("at=99", b"dat\x9e")],
)
def test_corrupt_inverts_one_octet_under_a_good_crc(keys, payload):
    bench = Bench(f"corrupt:nth=2,{keys}").shake()
    assert bench.ulpdus(sends(3)) == [sends(1)[0], wire.send(2, payload), sends(3)[2]]


def test_corrupt_passes_over_what_has_no_data():
    others = [wire.read_request(1, 5, 0, 4), wire.send(1, b""), wire.write(1, 0)]
    bench = Bench("corrupt:nth=1").shake()
    assert bench.ulpdus([*others, wire.write(1, 0, b"\0")]) == [*others, wire.write(1, 0, b"\xff")]
    assert bench.faults() == [4]


def test_corrupt_is_not_made_in_an_fpdu_with_no_payload():
    message = [wire.send(1, b"data", last=False), wire.send(1, b"", mo=4)]
    bench = Bench("corrupt:fpdu=last").shake()
    assert (bench.ulpdus(message), bench.faults()) == (message, [])


def passed(op, fault):
    bench, (sender, frame) = Bench(fault), FRAMES[op]
    if op == "reply":
        assert bench.feed(*FRAMES["request"]) == FRAMES["request"][1]
    return bench, bench.records(sender, frame), frame


@each_frame
@pytest.mark.parametrize(
    ("fault", "pieces"),
    [
        ("drop:", lambda frame: []),
        ("duplicate:", lambda frame: [frame * 2]),
        ("cut:at=17,", lambda frame: [frame[:17], frame[17:]]),
        ("close:at=-2,", lambda frame: [frame[:-2]]),
        ("reset:", lambda frame: []),
        ("corrupt:", lambda frame: [b"\xb2" + frame[1:]]),
        ("corrupt:at=-1,", lambda frame: [frame[:-1] + b"\x9a"]),
    ],
)
def test_a_fault_in_a_frame(op, fault, pieces):
    bench, records, frame = passed(op, f"{fault}op={op}")
    assert records == pieces(frame)
    [event] = [each for each in bench.events if each["type"] == "fault"]
    assert (event["op"], event["sender"], event["fpdu"]) == (op, FRAMES[op][0], None)
    ends = {each.outbox.end for each in bench.conversation.of.values()}
    assert ends == {fault[:5] if fault[:5] in ("close", "reset") else None}


@each_frame
@pytest.mark.parametrize(
    ("keys", "flags", "revision", "block"),
    [
        ("markers=1", M | C | S, 2, BLOCK),
        ("crc=0,rejected=1", R | S, 2, BLOCK),
        ("enhanced=0,revision=129", C, 129, BLOCK),
        ("ird=0x3fff,ord=-1", C | S, 2, wire.block(0x3FFF, 7, "read")),
    ],
)
def test_set_changes_only_the_fields_of_a_frame_that_it_names(op, keys, flags, revision, block):
    _, records, _ = passed(op, f"set:op={op},{keys}")
    assert records == [getattr(wire, op)(flags, revision, block + b"mine")]


def test_a_wrong_pd_length_adds_no_octets():
    _, records, frame = passed("reply", "set:op=reply,pd_length=+512")
    assert records == [frame[:18] + (520).to_bytes(2) + frame[20:]]


def test_a_depth_is_set_only_where_there_is_one():
    bench = Bench("set:op=request,ird=1")
    assert bench.feed("initiator", frame := wire.request(C, 1, b"four")) == frame
    assert bench.faults() == []


def test_fpdus_are_followed_by_the_frame_that_their_sender_got():
    bench = Bench("set:op=reply,markers=1", "drop:nth=1").shake()
    out = bench.feed("initiator", wire.stream(sends(2), position=0))
    assert out == wire.stream(sends(2)[1:], position=0)


def test_a_fault_that_names_no_frame_spares_both():
    assert Bench("drop").shake().faults() == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("bad-crc:op=request", "is no FPDU"),
        ("terminate:op=reply", "is no FPDU"),
        ("drop:op=reply,fpdu=last", "is no FPDU"),
        ("drop:op=reply,sender=initiator", "only by the responder"),
        ("set:op=reply,stag=1", "has no stag"),
        ("set:op=send,revision=1", "needs op=request or op=reply"),
        ("set:ird=1", "needs op=request or op=reply"),
        ("set:op=reply,crc=2", "from 0 to 1"),
        ("corrupt:op=empty", "has no payload"),
    ],
)
def test_a_fault_that_could_never_be_made_is_refused(fault, words):
    with pytest.raises(ValueError, match=words):
        parse(fault)


def echo(conn):
    for message in conn:
        conn.send(message.data)


def test_an_endpoint_falls_back_and_takes_the_corrupt_data_for_good():
    faults = ["reset:op=request,nth=1", "corrupt:op=send,nth=1", "drop:op=atomic"]
    with iwarp.serve(echo) as server, Relay(*server.address, faults=faults) as relay:
        assert relay.unmade == faults
        with iwarp.connect(*relay.address) as conn:
            conn.send(b"\0\0")
            assert (conn.negotiated.fell_back, conn.recv(20).data) == (True, b"\xff\0")
        assert relay.unmade == faults[2:]
