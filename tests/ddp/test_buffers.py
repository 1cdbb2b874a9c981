"""Sources and sinks: where a message's octets come from, and where they go."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwarp.ddp._sinks import Collector
from iwarp.ddp._sources import source_of
from iwarp.mpa._deframer import Deframer
from iwarp.mpa._framer import Framer
from tests import wire

DATA = bytes(range(1, 251)) * 20


def run_of(payload):
    [run] = Deframer(crc=False, markers=False).feed(wire.fpdu(wire.send(1, payload), crc=False))
    return run


@given(st.lists(st.tuples(st.sampled_from(["place", "lend", "reclaim"]), st.integers(0, 1200))))
def test_a_collector_keeps_its_payload_through_any_loans(steps):
    collector, expected, loans = Collector(1 << 20), b"", []
    for step, size in steps:
        if step == "place":
            collector.place(run_of(DATA[size : 2 * size]))
            expected += DATA[size : 2 * size]
        elif step == "lend":
            loans.append(block := bytearray(b"\xff" * (size + 2)))
            collector.lend(memoryview(block)[1:-1])
            assert block[1:-1].startswith(expected) == (len(expected) <= size)
        else:
            collector.reclaim()
            for block in loans:
                block[1:-1] = bytes(len(block) - 2)  # the owner's again
    assert (collector.data(), collector.length) == (expected, len(expected))
    assert all(block[0] == block[-1] == 0xFF for block in loans)


def test_tiny_segments_are_kept_together():
    collector = Collector(1000)
    for octet in DATA[:1000]:
        collector.place(run_of(bytes([octet])))
    assert (len(collector._pieces), collector.data()) == (2, DATA[:1000])


@pytest.mark.parametrize("gathered", [False, True])
def test_a_detached_source_goes_on_from_its_own_copy(gathered):
    buffer = bytearray(DATA[:100])
    copy = source_of([b"", buffer] if gathered else buffer).detached(40)
    buffer.clear()
    framer = Framer(crc=True, markers=False, emss=1460)
    copy.frame(framer, wire.write(7, 50), 50, 100)
    assert framer.take() == [wire.fpdu(wire.write(7, 50, DATA[50:100]))]
