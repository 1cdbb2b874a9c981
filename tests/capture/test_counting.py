"""The short ways change nothing: that of a whole message, and only counting one for a summary."""

import io
from random import Random
from unittest import mock

import pytest

from iwarp.capture import Message
from iwarp.capture._detail import Detail
from iwarp.capture._dissect import Dissection
from iwarp.capture._rdmap.assembly import Assembler
from iwarp.capture._ulp import upper
from tests import wire
from tests.capture import mangling
from tests.capture.packets import PCAPS, Result, Talk, pcap, send, write


def same_without_messages(data):
    def read(messages):
        detail = Detail(0, True, None, messages)
        return list(Dissection([io.BytesIO(data)], [], detail, None).records())

    full, brief = read(True), read(False)
    with mock.patch.object(Assembler, "whole", return_value=None):
        assert read(True) == full
    assert brief == [each for each in full if not isinstance(each, Message)] != []
    return brief


@pytest.mark.parametrize("path", sorted(PCAPS.glob("*.pcap")), ids=lambda path: path.name)
def test_recordings(path):
    same_without_messages(path.read_bytes())


def step(talk, msns, random):
    side, stag, roll = random.randrange(2), random.randrange(1, 4), random.random()
    if roll < 0.45:
        talk.send(side, *write(stag, 0, bytes(random.choice([0, 9, 9, 9, 2000]))))
    elif roll < 0.95:
        msns[side] += 1 + (roll > 0.93)
        talk.send(side, *send(msns[side], b"a" * random.choice([0, 9, 9, 9, 2000])))
    elif roll < 0.96:
        talk.send(side, wire.write(stag, 0, b"a", last=False))
    elif roll < 0.97:
        msns[side] += 1
        talk.send(side, wire.send(msns[side], b"a", wire.SEND_INV, stag=stag))
    elif roll < 0.98:
        talk.raw(side, wire.fpdu(wire.write(stag, 0, b"a"))[:-1] + b"?")
    else:
        talk.send(side, wire.write(stag, 0, b"lost")).segments.pop()


@pytest.mark.parametrize("seed", range(40))
def test_faults_among_counted_messages(seed, monkeypatch):
    monkeypatch.setattr(upper, "MAX_UNRECOGNISED", 3)
    talk, msns, random = Talk().start(), [0, 0], Random(seed)
    for _ in range(80):
        step(talk, msns, random)
    same_without_messages(pcap(talk.segments))
    same_without_messages(pcap(talk.segments, snap=100))
    same_without_messages(pcap(mangling.recut(talk.segments, random)))


@pytest.mark.parametrize("blamed", [wire.write(9, 0, b"a"), wire.send(7, b"a")])
def test_a_terminate_finds_a_counted_message(blamed, monkeypatch):
    monkeypatch.setattr(upper, "MAX_UNRECOGNISED", 3)
    talk = Talk().start()
    for n in range(1, 7):
        talk.send(0, wire.write(n, 0, b"a"), wire.send(n, b"a"))
    quoted = len(blamed).to_bytes(2) + blamed[:-1]
    talk.send(0, blamed).send(1, wire.terminate("1100c000", quoted))
    assert "sent in packet 12" in same_without_messages(pcap(talk.segments))[-2].text


def test_the_totals_in_json_count_the_messages_that_only_signal():
    totals = Result(PCAPS / "self-rtr-write.pcap").connection.as_dict()["totals"]
    assert (totals["initiator"]["rtr"], totals["initiator"]["empty"]["write"]) == ("write", 1)
    assert totals["responder"]["rtr"] is None
