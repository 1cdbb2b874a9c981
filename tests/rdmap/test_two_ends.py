"""Two state machines over the whole option matrix, with TCP cutting wherever it likes."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iwarp import rdmap
from iwarp.mpa import Offer
from tests import wire

SIZE = 1500
PAIRS = list(itertools.product([False, True], repeat=2))
SET_UPS = [(1, None), (2, None), (2, "send"), (2, "write"), (2, "read")]

steps = st.tuples(
    st.sampled_from([0, 1]),
    st.sampled_from(["send", "write", "read"]),
    st.integers(0, 40) | st.integers(0, SIZE),
)


class End:
    def __init__(self, chance):
        self.conn, self.chance = rdmap.Connection(mulpdu=chance.randint(128, 700)), chance
        self.conn.set_emss(chance.randint(200, 1500))
        self.source, self.sink = chance.randbytes(SIZE), bytearray(SIZE)
        self.readable = self.conn.register(self.source, remote_read=True, offset=2**32 - 99).remote
        self.writable = self.conn.register(self.sink, remote_write=True).remote
        self.wire, self.posted, self.sent, self.written = b"", [], [], bytearray(SIZE)

    def pass_some_to(self, other):
        if data := self.conn.data_to_send():
            piece = bytes(data[: self.chance.choice([1, 2, 3, 5, 17, 100, 511, 9000])])
            self.conn.sent(len(piece))
            self.wire += piece
            other.conn.receive_data(piece, 0)
        return bool(data)

    def post(self, kind, size, other):
        data = self.chance.randbytes(size)
        if kind == "send":
            self.sent.append(data)
            work = rdmap.Send(data)
        elif kind == "write":
            self.written[SIZE - size :] = data
            work = rdmap.Write(data, other.writable[SIZE - size :])
        else:
            work = rdmap.Read(other.readable[:size])
        self.posted.append(work)
        self.conn.post(work)


def settle(a, b):
    while a.pass_some_to(b) | b.pass_some_to(a):
        pass


@pytest.mark.rfc(5044, "4.3", "4.4", "5.1")
@pytest.mark.rfc(5040, "5.5")
@pytest.mark.parametrize(("revision", "rtr"), SET_UPS)
@pytest.mark.parametrize("crc", PAIRS, ids=str)
@pytest.mark.parametrize("markers", PAIRS, ids=str)
@settings(max_examples=settings().max_examples // 12)
@given(st.lists(steps, max_size=12), st.integers(1, 3), st.integers())
def test_they_agree(revision, rtr, crc, markers, script, depth, seed):
    chance = random.Random(seed)
    ends = a, b = End(chance), End(chance)
    common = {"ird": depth, "ord": depth, "rtr": rtr}
    a.conn.initiate(Offer(revision=revision, crc=crc[0], markers=markers[0], **common), 0)
    settle(a, b)
    b.conn.accept(Offer(crc=crc[1], markers=markers[1], **common), 0)
    settle(a, b)
    for who, kind, size in [*script, (0, "send", 1)]:
        ends[who].post(kind, size, ends[1 - who])
        for _ in range(chance.randrange(4)):
            a.pass_some_to(b)
            b.pass_some_to(a)
    settle(a, b)

    for side, (end, other) in enumerate([(a, b), (b, a)]):
        agreed = end.conn.negotiated
        assert (agreed.revision, agreed.rtr, agreed.crc) == (revision, rtr, any(crc))
        assert (agreed.markers_in, agreed.markers_out) == (markers[side], markers[1 - side])
        assert end.conn.error is None
        assert [e for e in end.conn.events if e in end.posted] == end.posted
        assert [e.data for e in end.conn.events if isinstance(e, rdmap.Receive)] == other.sent
        assert end.sink == other.written
        for read in (work for work in end.posted if isinstance(work, rdmap.Read)):
            assert read.data == other.source[: read.length]
        # The model checks every pad, marker and CRC, so the two do not merely share a mistake.
        fpdus = end.wire[24 if revision == 2 else 20 :]
        segments = wire.segments(fpdus, crc=any(crc), position=0 if agreed.markers_out else None)
        assert len(segments) == end.conn.counters.fpdus_sent == other.conn.counters.fpdus_received
