"""Each kind of FPDU that the fast path leaves to Python, between two that it carries."""

import pytest

from tests import wire
from tests.fuzz import fast_path as fuzzer
from tests.fuzz.fast_path import PHRASES, Play, opening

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
def test_python_has_the_last_word(monkeypatch, name, cuts):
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
