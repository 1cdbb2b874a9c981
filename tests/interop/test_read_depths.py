"""IRD and ORD: what is agreed (RFC 6581 section 9.1), and that each side keeps to it."""

import socket
import zlib

import pytest

import iwarp
from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.witness import Witness, digest, expose, join, noise, pair, region_of

READS, PART = 256, 2003

# Our IRD and ORD; those of siw's application; ours as agreed when initiator, and when responder.
# As responder siw raises its IRD to our ORD, up to 128.
DEPTHS = {
    "one": ((1, 1), (1, 1), (1, 1), (1, 1)),
    "uneven": ((8, 2), (2, 8), (8, 2), (8, 2)),
    "ours-deeper": ((32, 32), (4, 2), (32, 32), (32, 4)),
    "siws-deeper": ((2, 4), (64, 64), (2, 4), (2, 4)),
    "siws-most": ((128, 128), (128, 128), (128, 128), (128, 128)),
    "beyond-siws-most": ((128, 1000), (128, 128), (128, 128), (128, 128)),
}


@matrix.set_up("IRD and ORD from 1 to 128, with 256 Reads posted by each side")
@pytest.mark.parametrize("depths", DEPTHS)
def test_more_reads_than_the_depth(siw, role, depths):
    """Either side would terminate a peer that had more outstanding than was agreed."""
    (ird, ord), (their_ird, their_ord), *agreed = DEPTHS[depths]
    data, sink = noise(READS * PART), memoryview(bytearray(READS * PART))
    theirs = {"ird": their_ird, "ord": their_ord, "region": len(data)}
    theirs["steps"] = [f"read:{READS}", "send:0+1"]
    with iwarp.Connection(ird=ird, ord=ord) as conn:
        witness = join(siw, role, conn, theirs, private_data=expose(conn, bytearray(data)))
        assert (conn.negotiated.ird, conn.negotiated.ord) == agreed[matrix.ROLES.index(role)]
        assert conn.recv(PATIENCE).data == data[:1]
        with conn.batch() as batch:
            for start in range(0, len(data), PART):
                batch.post_read(region_of(conn)[start : start + PART], sink[start : start + PART])
        assert [conn.cq.wait(PATIENCE).error for _ in range(READS)] == [None] * READS
    report = witness.report()
    assert (report["reads"], report["region"]) == (READS, zlib.crc32(data))
    assert digest(sink) == digest(data)
    # siw's application is told our depths: crosswise in a Request, and as they are in a Reply.
    told = (report["ord"], report["ird"]) if role == "initiator" else (report["ird"], report["ord"])
    assert told == (conn.negotiated.ird, conn.negotiated.ord)


@matrix.set_up("IRD and ORD of 0: Sends pass, and no Read is sent")
def test_no_reads_at_all(siw, role):
    steps = ["await:1", "echo"]
    conn, witness = pair(siw, role, {"ird": 0, "ord": 0, "steps": steps}, ird=0, ord=0, rtr="write")
    with conn:
        agreed = conn.negotiated
        assert (agreed.ird, agreed.ord, agreed.peer_ird, agreed.peer_ord) == (0, 0, 0, 0)
        with pytest.raises(ValueError, match="ORD"):
            conn.read(region_of(conn), timeout=PATIENCE)
        conn.send(b"still usable", timeout=PATIENCE)
        assert conn.recv(PATIENCE).data == b"still usable"
    assert conn.counters.messages_sent["read_request"] == 0
    assert witness.report()["messages"] == digest(b"still usable")


def join_narrowly(siw, role, conn, theirs, **options):
    """No response fits our socket, so all of siw's Reads are outstanding at once."""
    if role == "initiator":
        witness = Witness.listen(siw, **theirs)
        sock = socket.create_connection(witness.address)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
        conn.connect(sock=sock, **options)
        return witness
    sock = socket.create_server(
        (siw.host, 0), family=socket.AF_INET6 if ":" in siw.host else socket.AF_INET
    )
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
    with iwarp.listen(sock=sock) as listener:
        witness = Witness.connect(siw, listener, **theirs)
        conn.accept(listener.next_request(PATIENCE), **options)
    return witness


@matrix.set_up("An IRD of 3, which siw rounds up")
def test_siw_may_round_its_ord_up(siw, role):
    data = noise(4 << 20)
    theirs = {"region": len(data), "steps": ["read:8", "disconnect"]}
    with iwarp.Connection(ird=3) as conn:
        witness = join_narrowly(siw, role, conn, theirs, private_data=expose(conn, bytearray(data)))
        assert conn.negotiated.ird == 3
        report = witness.report()
    assert (report["reads"], report["region"]) == (8, zlib.crc32(data))


@matrix.set_up("More Reads than our IRD, in revision 1, end in 1/2/2")
def test_siw_exceeds_our_ird(siw, role):
    """Revision 1 does not tell siw our IRD."""
    siw.configure(mpa_version=1 if role == "responder" else 2)
    memory = bytearray(8 << 20)
    theirs = {"region": len(memory), "steps": ["send:0+1", "await:1", "read:8"]}
    with iwarp.Connection(revision=1, ird=2) as conn:
        witness = join_narrowly(siw, role, conn, theirs, private_data=expose(conn, memory))
        conn.recv(PATIENCE)
        with pytest.raises(iwarp.Terminated) as caught:
            conn.send(b"read it", timeout=PATIENCE)
            conn.recv(PATIENCE)
        report = witness.report()
    error = caught.value
    assert (error.sender, error.layer, error.etype, error.code) == ("local", 1, 2, 2)
    assert report["reads"] < 8
    assert siw.kernel_log() == ["siw: got TERMINATE. layer 2, type 1, code 2"]
