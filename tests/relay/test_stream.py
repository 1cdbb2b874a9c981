"""What the relay makes of a stream, with no socket. tests/wire.py writes and judges the octets."""

from dataclasses import replace
from itertools import pairwise
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwarp.testing import Segment
from iwarp.testing._relay.conversation import Conversation
from iwarp.testing._relay.faults import SIDES
from iwarp.testing._relay.handshake import Limits
from iwarp.testing._relay.rules import Rules
from tests import wire
from tests.wire import C, M, S


class Bench:
    def __init__(self, *faults, rule=None, seed=0, rules=None, number=1, **limits):
        self.events = []
        limits = Limits(**dict.fromkeys(["revision", "rtr", "ird", "ord"]) | limits)
        rules, ends = rules or Rules(faults, rule, seed), dict.fromkeys(SIDES, "host:1")
        self.conversation = Conversation(number, ends, rules, limits, self.events.append)

    def records(self, sender, data, mss=1460):
        self.conversation.feed(sender, data, 0)
        outbox = self.conversation.of[sender].outbox
        return list(iter(lambda: outbox.take(inf, mss), b""))

    def feed(self, sender, data):
        return b"".join(self.records(sender, data))

    def shake(self, flags=C | S, data=None):
        self.feed("initiator", wire.request(flags, data=data))
        self.feed("responder", wire.reply(flags, data=data))
        return self

    def ulpdus(self, ulpdus, sender="initiator"):
        return [each.ulpdu for each in wire.segments(self.feed(sender, wire.stream(ulpdus)))]

    def faults(self):
        return [event["fpdu"] for event in self.events if event["type"] == "fault"]


def pieces(draw, data):
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[at:to] for at, to in pairwise([0, *cuts, len(data)]) if at < to]


def sends(count):
    return [wire.send(msn, b"data") for msn in range(1, count + 1)]


payloads = st.builds(
    lambda size, octet: bytes([octet]) * size, st.integers(1, 1400), st.integers(0, 255)
)
flags = st.sampled_from([0, C, M, C | M])


@given(st.data(), st.sampled_from([1, 2]), flags, flags)
def test_with_no_fault_no_octet_changes(data, revision, asked, answered):
    """Nor does a wrong pad, CRC or marker, a cut header, or half an FPDU at the end."""
    enhanced, streams = S * (revision == 2), {}
    for side, frame, own, other in (
        ("initiator", wire.request, asked, answered),
        ("responder", wire.reply, answered, asked),
    ):
        private = wire.block(rtr="read") * bool(enhanced) + data.draw(st.binary(max_size=9))
        ulpdus = data.draw(st.lists(st.binary(max_size=60) | payloads, max_size=8))
        position = 0 if other & M else None
        fpdus = bytearray(wire.stream(ulpdus, crc=(own | other) & C, position=position))
        for at in data.draw(st.lists(st.integers(0, 3000), max_size=2)):
            fpdus[at : at + 1] = b"\xa5"
        startup = frame(own | enhanced | data.draw(st.integers(0, 15)), revision, private)
        streams[side] = startup + bytes(fpdus)
    bench, out = Bench(), dict.fromkeys(SIDES, b"")
    waiting = {side: pieces(data.draw, stream) for side, stream in streams.items()}
    order = [side for side in SIDES for _ in waiting[side]]
    for side in data.draw(st.permutations(order)):
        out[side] += bench.feed(side, waiting[side].pop(0))
    for side in SIDES:
        bench.conversation.ended(side, 0, reset=False)
        out[side] += bench.feed(side, b"")
    assert out == streams
    assert [event["type"] for event in bench.events].count("connection") == 1


@given(st.data(), st.lists(payloads, min_size=1, max_size=10), flags, st.sampled_from(SIDES))
def test_drop_duplicate_and_set_keep_markers_and_crcs_right(data, bodies, flags, side):
    actions = [data.draw(st.sampled_from(["drop", "duplicate", "set", ""])) for _ in bodies]
    faults, due = [], []
    for nth, (action, body) in enumerate(zip(actions, bodies, strict=True), 1):
        faults += [f"{action}:nth={nth}" + ",stag=9,offset=-1" * (action == "set")] * bool(action)
        write = wire.write(9, 99, body) if action == "set" else wire.write(7, 100, body)
        due += [write] * {"drop": 0, "duplicate": 2}.get(action, 1)
    how = {"crc": flags & C, "position": 0 if flags & M else None}
    stream = wire.stream([wire.write(7, 100, body) for body in bodies], **how)
    bench = Bench(*faults).shake(flags | S)
    out = b"".join(bench.feed(side, piece) for piece in pieces(data.draw, stream))
    assert out == wire.stream(due, **how)


def test_a_senders_wrong_crc_stays_wrong_when_its_markers_move():
    first = wire.fpdu(wire.send(1, bytes(100)), position=0)
    second = wire.fpdu(ulpdu := wire.send(2, bytes(600)), position=len(first))
    out = Bench("drop:nth=1").shake(C | M | S).feed("initiator", first + second[:-1] + b"?")
    right = wire.fpdu(ulpdu, position=0)
    assert (out[:-1], out[-1] ^ right[-1]) == (right[:-1], ord("?") ^ second[-1])


@pytest.mark.parametrize("markers", [0, M])
def test_bad_crc_spoils_only_the_crc_of_the_third_write(markers):
    ulpdus = [wire.write(1, 0, bytes(600)), wire.write(1, 0), *sends(1)] * 4
    position = 0 if markers else None
    out = (
        Bench("bad-crc:op=write,nth=3")
        .shake(C | S | markers)
        .feed("initiator", stream := wire.stream(ulpdus, position=position))
    )
    end = len(wire.stream(ulpdus[:7], position=position))
    assert [at for at in range(len(stream)) if out[at] != stream[at]] == [end - 4]


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ("", range(1, 11)),
        ("nth=3", [3]),
        ("every=4", [4, 8]),
        ("nth=2, every=4", [2, 6, 10]),
        ("OP=Send,sender=initiator,nth=010", [10]),
        ("sender=responder", []),
        ("op=write", []),
        ("op=send-se", []),
        ("connection=2", []),
        ("chance=0", []),
    ],
)
def test_the_keys_choose_the_place(keys, chosen):
    left = Bench(f"drop:{keys}").shake().ulpdus(sends(10))
    assert left == [send for n, send in enumerate(sends(10), 1) if n not in chosen]


@pytest.mark.parametrize(
    ("key", "chosen"),
    [("", [5]), ("fpdu=2", [6]), ("fpdu=last", [7]), ("fpdu=all", [5, 6, 7]), ("fpdu=4", [])],
)
def test_nth_counts_messages_however_many_fpdus_they_have(key, chosen):
    write = [wire.write(1, at, b"x", last=at == 2) for at in range(3)]
    bench = Bench(f"drop:op=write,nth=2,{key}").shake()
    bench.ulpdus([*write, *sends(1), *write, *write])
    assert bench.faults() == chosen


@pytest.mark.parametrize(("op", "chosen"), [("", [5]), ("op=rtr", [1]), ("op=empty", [2, 3, 4])])
def test_an_rtr_and_empty_messages_count_only_when_named(op, chosen):
    bench = Bench(f"delay:{op}").shake(data=wire.block(rtr="send"))
    empty = wire.write(1, 0), wire.read_request(1, 1, 0, 0), wire.tagged(wire.READ_RESPONSE, 1, 0)
    bench.ulpdus([wire.send(1), *empty, wire.send(2)])
    assert bench.faults() == chosen


@pytest.mark.parametrize(
    ("key", "chosen"), [("", [[], [1], []]), ("connection=each", [[], [], [3]])]
)
def test_the_count_runs_through_all_connections_unless_told(key, chosen):
    rules = Rules(f"drop:nth=3,{key}", None, 0)
    benches = [Bench(rules=rules, number=number).shake() for number in (1, 2, 3)]
    for bench, count in zip(benches, (2, 2, 3), strict=True):
        bench.ulpdus(sends(count))
    assert [bench.faults() for bench in benches] == chosen


def test_a_seed_fixes_the_chances_whatever_the_other_direction_does():
    def dropped(seed, others):
        bench = Bench("drop:chance=0.25", seed=seed).shake()
        bench.ulpdus(sends(others), "responder")
        return set(sends(400)) - set(bench.ulpdus(sends(400)))

    assert dropped(1, 0) == dropped(1, 7) != dropped(2, 0)
    assert 70 < len(dropped(1, 0)) < 130


@pytest.mark.parametrize(
    ("keys", "before", "after"),
    [
        ("msn=+2", wire.send(1, b"x"), wire.send(3, b"x")),
        ("msn=-2", wire.send(1, b"x"), wire.send(0xFFFFFFFF, b"x")),
        ("msn=5", wire.write(1, 2, b"x"), wire.write(1, 2, b"x")),
        ("stag=0xBAD,last=0", wire.write(1, 2, b"x"), wire.write(0xBAD, 2, b"x", last=False)),
        ("offset=8,queue=7", wire.send(1, b"x"), wire.untagged(wire.SEND, 7, 1, b"x", mo=8)),
        ("opcode=15,ddp-version=2", wire.send(1, b"x"), wire.send(1, b"x", 15, ddp=2)),
        ("rdmap_version=0", wire.send(1, b"x"), wire.send(1, b"x", rdmap=0)),
        ("stag=9,offset=+1,length=4", wire.read_request(1, 2, 3, 8), wire.read_request(1, 9, 4, 4)),
        (
            "sink_stag=5,sink_offset=6",
            wire.read_request(1, 2, 3, 8),
            wire.read_request(1, 2, 3, 8, (5, 6)),
        ),
        (
            "stag=9,offset=+4",
            wire.atomic_request(1, 0, 2, 8, 1),
            wire.atomic_request(1, 0, 9, 12, 1),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_set(keys, before, after):
    assert Bench(f"set:{keys}").shake().feed("initiator", wire.fpdu(before)) == wire.fpdu(after)


@pytest.mark.parametrize(("at", "size"), [("", 14), ("at=1", 1), ("at=-2", 26), ("at=999", 27)])
def test_cut_begins_a_new_record(at, size):
    stream = wire.stream(sends(3))
    records = Bench(f"cut:nth=2,{at}").shake().records("initiator", stream)
    assert records == [stream[: 28 + size], stream[28 + size :]]


def test_no_record_lets_tcp_cut_a_trailer():
    """The first FPDU would be cut two octets before its end."""
    stream = wire.stream([wire.send(1, bytes(977)), *sends(60)])
    records = Bench().shake().records("initiator", stream, mss=1002)
    assert (b"".join(records), list(map(len, records))) == (stream, [972, 984, 728])


def test_a_rule_passes_replaces_adds_and_acts():
    def rule(fpdu):
        assert (fpdu.connection, fpdu.sender, fpdu.segment.msn) == (1, "initiator", fpdu.number)
        other = replace(fpdu.segment, payload=b"other")
        return [None, other, [], "drop", (fpdu.segment, Segment("write")), [other, "set:msn=9"]][
            fpdu.number - 1
        ]

    bench = Bench(rule=rule).shake()
    first, *_, fifth, _ = sent = sends(6)
    due = [first, wire.send(2, b"other"), fifth, wire.write(0, 0), wire.send(9, b"other")]
    assert (bench.ulpdus(sent), bench.faults()) == (due, [2, 3, 4, 5, 6, 6])


def test_a_rules_segment_with_no_msn_takes_that_of_the_one_it_replaces():
    answers = [None, Segment("send", b"new"), Segment("send", b"new", msn=1), Segment("write")]
    bench = Bench(rule=lambda fpdu: answers[fpdu.number - 1]).shake()
    due = [wire.send(1, b"data"), wire.send(2, b"new"), wire.send(1, b"new"), wire.write(0, 0)]
    assert bench.ulpdus(sends(4)) == due


def test_set_passes_over_a_message_whose_field_is_too_narrow():
    bench = Bench("set:offset=0x100000000").shake()
    sent = [wire.send(1, b"data"), wire.write(1, 0, b"data")]
    assert (bench.ulpdus(sent), bench.faults()) == ([sent[0], wire.write(1, 1 << 32, b"data")], [2])


@pytest.mark.parametrize(
    "greeting", [b"GET / HTTP/1.1\r\n\r\n", wire.request(revision=129), wire.reply()]
)
def test_what_cannot_be_followed_passes_with_a_word(greeting):
    bench = Bench("drop")
    assert bench.feed("initiator", greeting) == greeting
    assert bench.feed("responder", b"what?") == b"what?"
    assert [event["type"] for event in bench.events] == ["error"]


@pytest.mark.parametrize(
    ("limits", "request_block", "reply_block"),
    [
        ({"ird": 2}, (2, 16, "write read"), (16, 16, "read")),
        ({"ord": 3, "ird": 99}, (16, 3, "write read"), (3, 16, "read")),
        ({"rtr": "send,read"}, (16, 16, "read"), (16, 16, "read")),
        ({"rtr": "write"}, (16, 16, "write"), (16, 16, "")),
        ({"rtr": "none"}, (16, 16, None), (16, 16, None)),
    ],
)
def test_a_rewrite_changes_only_the_enhanced_block(limits, request_block, reply_block):
    bench = Bench(**limits)
    for side, frame, before, after in (
        ("initiator", wire.request, wire.block(rtr="write read"), wire.block(*request_block)),
        ("responder", wire.reply, wire.block(rtr="read"), wire.block(*reply_block)),
    ):
        assert bench.feed(side, frame(S | 7, 2, before + b"app")) == frame(S | 7, 2, after + b"app")
