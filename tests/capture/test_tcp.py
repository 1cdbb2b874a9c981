"""The same messages come out, whatever TCP and the capture did to them."""

import struct
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iwarp.capture._mpa import boundaries as _boundaries
from iwarp.capture._tcp import flow as _flow
from iwarp.capture._tcp import reassembler as _reassembler
from tests import wire
from tests.capture import mangling
from tests.capture.packets import CLIENT, SERVER, Result, Talk, pcap, response, send, write

MODES = {
    "crc": wire.C,
    "plain": 0,
    "markers": wire.M,
    "both": wire.C | wire.M,
}


def traffic(random, flags, count=12, room=1000):
    """A connection, and the sender, operation and payload of each of its messages."""
    talk = Talk().start(
        *(f(flags | wire.S, 2, wire.block(1, 1)) for f in (wire.request, wire.reply))
    )
    msns, sent = {}, []
    for index in range(count):
        side, op = index and random.randrange(2), random.choice(["send", "write", "read_request"])
        payload = random.randbytes(random.choice([0, 1, 16, 50, 499, 1000, 3001]))
        msn = msns[side, op] = msns.get((side, op), 0) + 1
        if op == "read_request":
            talk.send(side, wire.read_request(msn, 9, 0, len(payload)))
            sent.append((side, op, None))
            side, op, ulpdus = 1 - side, "read_response", response(payload, room)
        else:
            ulpdus = send(msn, payload, room) if op == "send" else write(7, 0, payload, room)
        for ulpdu in ulpdus:
            talk.send(side, ulpdu)
        sent.append((side, op, payload))
    return talk.close(), sent


def found(result):
    return [(int(each.sender == "responder"), each.op, each.payload) for each in result.messages]


@settings(max_examples=150)
@given(st.integers(), st.sampled_from(sorted(MODES)), st.sampled_from(mangling.HARMLESS))
def test_mangling_changes_nothing(seed, mode, mangle):
    talk, sent = traffic(random := Random(seed), MODES[mode])
    result = Result(mangle(talk.segments, random), max_payload=9999)
    assert (found(result), result.timeless) == (sent, [])
    assert (result.connection.end, result.connection.inferred) == ("closed", False)


@settings(max_examples=200)
@given(st.integers(), st.sampled_from(sorted(MODES)), st.sampled_from(mangling.STRIPPING))
def test_without_a_handshake(seed, mode, mangle):
    talk, sent = traffic(random := Random(seed), MODES[mode])
    result = Result(mangle(talk.segments, random), max_payload=9999)
    for side in 0, 1:
        assert [m for m in found(result) if m[0] == side] == [m for m in sent if m[0] == side]
    assert set(result.timeless) - {"gap"} == {"inferred"}
    assert result.connection.crc == bool(MODES[mode] & wire.C)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("skip", [1, 7, 300, 1021])
def test_a_capture_that_begins_inside_an_fpdu(mode, skip):
    talk, random = Talk().start(wire.request(MODES[mode], 1), wire.reply(MODES[mode], 1)), Random(1)
    payloads = [random.randbytes(1200) for _ in range(6)]
    talk.send(0, *(wire.send(msn, each) for msn, each in enumerate(payloads, 1)))
    whole = talk.segments[-1]
    result = Result(mangling.recut([whole.part(skip, 9999)], random, [536]), max_payload=9999)
    assert [each.payload for each in result.messages] == payloads[1:]
    assert result.rules == ["inferred"]
    assert result.connection.markers_out == bool(MODES[mode] & wire.M)
    assert result.connection.initiator == "192.0.2.1:50000"


@settings(max_examples=150)
@given(st.integers(), st.sampled_from(sorted(MODES)))
def test_lost_packets_cause_no_error_and_cost_only_their_messages(seed, mode):
    talk, sent = traffic(random := Random(seed), MODES[mode], count=25)
    lost = random.sample([each for each in talk.segments[5:] if each.data], 3)
    result = Result([each for each in talk.segments if each not in lost], max_payload=9999)
    assert not result.errors
    assert "gap" in result.rules
    assert len(sent) - 3 <= len(result.messages) <= len(sent)
    assert all(
        m in sent for m, each in zip(found(result), result.messages, strict=True) if not each.cut
    )


def test_a_write_that_the_capture_begins_in_is_not_called_whole():
    talk = Talk().start()
    for ulpdu in write(7, 0, bytes(3000)) * 2:
        talk.send(0, ulpdu)
    messages = Result(talk.segments[6:]).messages
    assert [(each.length, each.cut) for each in messages] == [(2000, True), (3000, False)]


@pytest.mark.parametrize("dropped", [1 << 29, 3 << 29, 5 << 29])
def test_a_gap_of_gigabytes(dropped):
    """A capture of a fast link loses that much in a moment."""
    talk = Talk().start().send(0, wire.send(1))
    talk.next[0] += dropped
    for msn in range(90, 95):
        talk.send(0, wire.send(msn)).raw(1)
    result = talk.close().read()
    assert [each.msn for each in result.messages][-4:] == [91, 92, 93, 94]
    assert (result.rules, result.connection.end) == (["gap", "inferred"], "closed")


def test_one_segment_beyond_any_window_is_ignored():
    talk = Talk().start().send(0, wire.send(1))
    talk.segments += [talk.segments[-1].but(seq=3 << 29)] * 2
    result = talk.send(0, wire.send(2)).read()
    assert (result.ops, result.rules) == ({"send": 2}, [])


def test_two_writes_to_one_buffer_are_not_spliced_across_a_gap():
    talk = Talk().start()
    for ulpdu in write(7, 0, b"a" * 2000) + write(7, 0, b"b" * 2000):
        talk.send(0, ulpdu)
    del talk.segments[6:8]
    [message] = Result(talk.segments, max_payload=9999).messages
    assert (message.cut, message.payload) == (True, b"a" * 1000)


def test_a_gap_inside_a_message():
    talk = Talk().start()
    for ulpdu in write(7, 100, bytes(range(250)) * 16):
        talk.send(0, ulpdu)
    del talk.segments[6]
    [message] = talk.read(max_payload=9999).messages
    assert (message.length, message.cut, message.fpdus) == (4000, True, 3)
    assert message.payload == bytes(range(250)) * 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("handshake", [True, False])
def test_cut_to_128_octets_a_packet(mode, handshake):
    """As adapters' tracers do. Every message whose header survives is counted."""
    talk, sent = traffic(random := Random(5), MODES[mode], count=30)
    segments = talk.segments if handshake else mangling.strip(talk.segments, random)
    result = Result(pcap(segments, snap=128))
    assert [(side, op) for side, op, _ in found(result)] == [(side, op) for side, op, _ in sent]
    for message, (_, _, payload) in zip(result.messages, sent, strict=True):
        if payload is not None:
            assert message.length == len(payload)
            # Where markers are unknown, a Write that follows a cut may have begun in it.
            in_doubt = (mode, handshake, message.op) == ("markers", False, "write")
            assert message.cut == (len(payload) > 16) or (in_doubt and message.cut)
    assert "snap-length" in result.rules
    assert not result.errors


def test_a_cut_request_still_gives_its_flags():
    talk = Talk().start(wire.request(data=wire.block(30, 4) + bytes(200))).send(0, wire.send(1))
    result = Result(pcap(talk.segments, snap=128))
    assert (result.connection.request.ird, result.ops, result.errors) == (30, {"send": 1}, [])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("side", [0, 1])
def test_one_direction_only(mode, side):
    talk, sent = traffic(Random(3), MODES[mode], count=30)
    kept = [each for each in talk.segments if each.source == talk.ends[side]]
    result = Result(kept, max_payload=9999)
    assert found(result) == [each for each in sent if each[0] == side]
    assert not result.findings


@pytest.mark.parametrize("isn", [(1000, 5000), (900_000, 77)])
@pytest.mark.parametrize("end", [Talk.close, lambda talk: talk.reset(1)])
def test_a_reused_port_pair(isn, end):
    first = end(Talk().start().send(0, wire.send(1, b"one")))
    second = Talk(isn=isn, time=1).start().send(0, wire.send(1, b"two")).close()
    result = Result(first.segments + second.segments, max_payload=9)
    assert [(each.connection, each.payload) for each in result.messages] == [
        (1, b"one"),
        (2, b"two"),
    ]
    assert (len(result.connections), result.findings) == (2, [])


def test_connections_that_xor_alike_stay_apart():
    ends = [(("10.0.0.1", 5), ("10.0.0.2", 6)), (("10.0.0.1", 6), ("10.0.0.2", 5))]
    talks = [
        Talk(*pair).start().send(0, wire.send(1, bytes([n]) * 99)) for n, pair in enumerate(ends)
    ]
    cut = [mangling.recut(talk.segments, Random(1)) for talk in talks]
    result = Result([each for pair in zip(*cut, strict=True) for each in pair], max_payload=99)
    assert [each.payload for each in result.messages] == [b"\0" * 99, b"\1" * 99]


def test_a_late_retransmission_fills_its_hole():
    talk = Talk().start()
    for msn in range(1, 300):
        talk.send(0, wire.send(msn))
    talk.segments.append(talk.segments.pop(6).but(time=30.0))
    result = talk.read()
    assert ([each.msn for each in result.messages], result.rules) == (
        list(range(1, 300)),
        ["stall", "packet-loss"],
    )


def test_mpa_after_other_talk():
    talk = Talk().raw(0, b"login, please\n").raw(1, b"welcome\n").start().send(0, wire.send(1))
    assert (talk.read().ops, talk.read().findings) == ({"send": 1}, [])


def other_traffic():
    random, inner = Random(9), traffic(Random(2), wire.C, count=40)[0].segments
    yield "random", random.randbytes(600_000)
    yield "zeros", bytes(50_000)
    yield "text", b"GET /MPA ID Req Frame HTTP/1.1\r\n" + b"AC AB A@ AG " * 4000
    yield "control octets", b"\x00\x20\xc1\x40" * 5000
    for first in 520, 8700:  # each ends in 81 40 or c1 40
        numbers = [first + random.randrange(6000) / 256 for _ in range(4000)]
        yield f"doubles from {first}", struct.pack("<4000d", *numbers)
    yield "whole doubles", struct.pack("<5000d", *random.choices(range(8000, 10000), k=5000))
    yield "a capture file", b"HTTP/1.1 200 OK\r\n\r\n" + pcap(inner)


@pytest.mark.parametrize("data", [pytest.param(data, id=name) for name, data in other_traffic()])
@pytest.mark.parametrize("syn", [True, False])
def test_other_traffic_is_never_iwarp(data, syn):
    segments = mangling.recut(Talk().raw(0, data).close().segments, Random(1), [1448])
    assert Result(segments[0 if syn else 4 :]).records == []


@pytest.mark.parametrize("step", [0, 1], ids=["one STag", "many"])
def test_writes_alone_with_no_crc_are_iwarp(step):
    ulpdus = [wire.write(0x100 + step * n, 0, bytes(2000)) for n in range(9)]
    whole = Talk().raw(0, wire.stream(ulpdus, crc=False)).segments[-1]
    assert Result(mangling.recut([whole.part(99, 99999)], Random(1), [1448])).ops == {"write": 8}


@pytest.mark.parametrize("length", [0, 20, 4000])
def test_zeros_are_not_each_tried_as_a_marker(length, monkeypatch):
    walks, walk = [], _boundaries._walk
    monkeypatch.setattr(_boundaries, "_walk", lambda *given: walks.append(1) or walk(*given))
    records = (length.to_bytes(2) + b"AC").ljust(64, b"\0") * 20
    assert Result(Talk().raw(0, b"id" + records).segments[3:]).records == []
    assert len(walks) < 200


def test_random_packets_cut_short_are_not_iwarp():
    segments = Talk().raw(0, Random(4).randbytes(1_500_000)).segments[3:]
    assert Result(pcap(mangling.recut(segments, Random(1), [300]), snap=128)).records == []


def test_a_hole_is_given_up_at_the_limit(monkeypatch):
    monkeypatch.setattr(_flow, "MAX_HELD", 10_000)
    talk = Talk().start()
    for msn in range(1, 40):
        talk.send(0, wire.send(msn, bytes(1000)))
    talk.segments.append(talk.segments.pop(6))
    assert (talk.read().ops, talk.read().rules) == ({"send": 38}, ["gap", "inferred"])


def test_all_connections_together_have_a_limit(monkeypatch):
    monkeypatch.setattr(_reassembler, "MAX_BUFFERED", 100_000)
    fpdu, first, rest = wire.fpdu(wire.send(1, bytes(5000))), [], []
    for port in range(200):
        talk = Talk((CLIENT[0], 1000 + port)).start().raw(0, fpdu[:4000]).raw(0, fpdu[4000:])
        first, rest = first + talk.segments[:-1], rest + talk.segments[-1:]
    result = Result(first + rest)
    assert (result.ops, result.errors) == ({"send": 200}, [])
    assert 100 < sum(each.cut for each in result.messages) < 200


def test_too_many_connections(monkeypatch):
    monkeypatch.setattr(_reassembler, "MAX_FLOWS", 16)
    ours = Talk().start()
    others = [Talk(("10.0.0.1", port), SERVER).raw(0, b"hello, world") for port in range(100)]
    before = len(ours.segments)
    ours.send(0, wire.send(1))
    noise = [each for talk in others for each in talk.segments]
    result = Result(ours.segments[:before] + noise + ours.segments[before:])
    assert (result.ops, result.findings) == ({"send": 1}, [])

    talks = [Talk(("10.0.0.1", port)).start() for port in range(40)]
    result = Result([each for talk in talks for each in talk.segments])
    assert (len(result.connections), result.rules) == (40, ["limit"])


@settings(max_examples=300)
@given(st.integers(), st.sampled_from(sorted(MODES)), st.sampled_from([1 << 18, 100]))
def test_damage_anywhere_raises_nothing(seed, mode, snap):
    talk, _ = traffic(random := Random(seed), MODES[mode], count=6, room=90)
    frames = [bytearray(each.ethernet()) for each in talk.segments]
    for _ in range(random.randrange(1, 12)):
        frame = random.choice(frames[: random.choice([7, 99])])
        frame[random.randrange(12, min(len(frame), 96))] = random.choice([0, 1, 0x47, 0x81, 255])
    result = Result(pcap(map(bytes, frames), snap=snap), max_payload=50)
    ids = {each.id for each in result.connections}
    assert all(each.as_dict()["connection"] in ids for each in result.messages)
