"""The tolerance `swollen-empty-read`: siw mistakes an empty Read that comes while it is sending."""

from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.witness import pair, region_of

DATA = bytes(range(256)) * 4096


@matrix.transfers("An empty Read behind another")
def test_an_empty_read_behind_another(siw, role):
    conn, witness = pair(siw, role, {"region": len(DATA)})
    with conn:
        remote, sink, untouched = region_of(conn), bytearray(len(DATA)), bytearray(8)
        conn.write(DATA, remote)
        with conn.batch() as batch:
            batch.post_read(remote, sink)
            batch.post_read(remote[:0], untouched)
        conn.flush(PATIENCE)
        assert [(each.length, each.error) for each in conn.cq.poll()] == [
            (len(DATA), None),
            (0, None),
        ]
        assert (sink == DATA, untouched) == (True, bytes(8))
        assert conn.counters.bytes_received > 2 * len(DATA)  # siw did send it all again
    assert witness.report()
