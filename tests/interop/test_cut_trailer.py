"""siw reports a false CRC error if TCP cuts an FPDU inside its pad and CRC, so we never let it."""

import random
import zlib

import pytest

from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.witness import digest, pair, region_of

COUNT, LARGEST = 600, 6000


def payloads(generator):
    """Mostly small, so that many trailers lie near the end of a segment."""
    limits = generator.choices([40, 400, LARGEST], [5, 4, 1], k=COUNT)
    return [generator.randbytes(generator.randint(1, limit)) for limit in limits]


def back_to_back(conn, work):
    for message, data, remote in work:
        conn.write(data, remote, timeout=PATIENCE)
        conn.send(message, timeout=PATIENCE)


def in_batches(conn, work):
    for start in range(0, len(work), 200):
        with conn.batch() as batch:
            for message, data, remote in work[start : start + 200]:
                batch.post_write(data, remote, signalled=False)
                batch.post_send(message, signalled=False)


@matrix.transfers("Odd Sends and Writes, mixed, at odd MTUs and `mulpdu`")
@pytest.mark.parametrize("post", [back_to_back, in_batches])
@pytest.mark.parametrize(("mtu", "mulpdu"), [(1500, None), (1500, 333), (1450, None), (1451, 1001)])
def test_odd_sizes_arrive_whole(siw, role, mtu, mulpdu, post):
    siw.set_mtu(mtu)
    generator = random.Random(mtu)
    messages, writes = payloads(generator), payloads(generator)
    writes.append(generator.randbytes(300_001))  # full FPDUs, which may share a large record
    messages.append(b"end")
    memory = b"".join(writes)
    room = {"receives": len(messages), "size": LARGEST, "region": len(memory)}
    conn, witness = pair(siw, role, room, mulpdu=mulpdu, send_depth=2 * len(messages))
    with conn:
        assert conn.negotiated.crc
        work, rest = [], region_of(conn)
        for message, data in zip(messages, writes, strict=True):
            work.append((message, data, rest[: len(data)]))
            rest = rest[len(data) :]
        post(conn, work)
        conn.flush(PATIENCE)
    report = witness.report()
    assert report["messages"] == digest(*messages)
    assert report["region"] == zlib.crc32(memory)
