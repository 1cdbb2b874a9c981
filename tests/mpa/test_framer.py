import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwarp.ddp._segmentation import Outbound
from iwarp.ddp._sources import Source
from iwarp.mpa._framer import Framer, mulpdu_for
from tests import wire


@pytest.mark.rfc(5044, "4.5")
@pytest.mark.parametrize("vector", wire.vectors("mulpdu"), ids=lambda v: v["emss"])
def test_mulpdu(vector):
    assert mulpdu_for(vector["emss"], markers=False) == vector["without_markers"]
    assert mulpdu_for(vector["emss"], markers=True) == vector["with_markers"]


def records(framer, sizes, uncut=False):
    for size in sizes:
        message = Outbound.untagged(0x43, 0, 0, 1, Source(bytes(size)))
        message.uncut = uncut
        while not message.frame(framer):
            yield from reversed(framer.take())
    yield from reversed(framer.take())


def trailers(record):
    """Where each FPDU's pad and CRC begin and end."""
    at = 0
    while at < len(record):
        start = at + 2 + int.from_bytes(record[at : at + 2])
        at = start + -start % 4 + 4
        yield start, at


@given(
    st.lists(
        st.integers(0, 60) | st.integers(0, 9000) | st.integers(300_000, 700_000),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from([536, 1398, 1448, 1460, 1461, 8949, 32768, 64776, 65464, 65483]),
    st.none() | st.integers(128, 1500) | st.integers(128, 64768),
)
def test_tcp_cannot_cut_a_trailer(sizes, emss, mulpdu):
    """The tolerance `whole-trailer`. A small MSS is steady, and a large one may grow."""
    total, framer = 0, Framer(crc=True, markers=False, emss=emss, mulpdu=mulpdu)
    for record in records(framer, sizes):
        assert record
        if len(record) > emss and emss < 16384:
            assert emss % 4 == 0
            assert all(end - start == 4 for start, end in trailers(record))
        elif len(record) > emss:
            inside = {at for start, end in trailers(record) for at in range(start + 1, end)}
            for mss in range(emss - 40, 65496):
                assert inside.isdisjoint(range(mss, len(record), mss))
        total += sum(len(segment.payload) for segment in wire.segments(record))
    assert total == sum(sizes)


@pytest.mark.parametrize(("mulpdu", "counts"), [(None, [8, 8, 1]), (1442, [225, 137, 1])])
def test_on_loopback_a_record_spans_several_segments(mulpdu, counts):
    framer = Framer(crc=True, markers=False, emss=65483, mulpdu=mulpdu)
    found = records(framer, [sum(counts[:-1]) * (framer.mulpdu - 18) + 1])
    assert [len(list(trailers(record))) for record in found] == counts


def test_full_fpdus_go_in_large_records():
    *large, padded = records(Framer(crc=True, markers=False, emss=1448), [300_001])
    assert [len(record) // 1448 for record in large] == [210]
    assert len(wire.segments(padded)) == 1


def test_small_padded_messages_share_a_segment():
    sizes = [
        len(record) for record in records(Framer(crc=True, markers=False, emss=1448), [1] * 60)
    ]
    assert sizes == [51 * 28, 9 * 28]


def test_without_crc_any_fpdus_share_a_record():
    assert len(list(records(Framer(crc=False, markers=False, emss=1461), [1, 5001, 3]))) == 1


def test_a_request_is_never_cut():
    """The tolerance `uncut-request`"""
    found = list(records(Framer(crc=False, markers=False, emss=1448), [28] * 100, uncut=True))
    assert [len(record) // 52 for record in found] == [27, 27, 27, 19]


@pytest.mark.rfc(5044, "4.5")
def test_a_tiny_mss_still_gives_the_least_mulpdu():
    found = list(records(Framer(crc=True, markers=False, emss=88), [251]))
    assert [len(wire.segments(record)[0].ulpdu) for record in found] == [128, 128, 49]
