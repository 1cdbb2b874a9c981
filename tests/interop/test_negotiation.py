"""Where siw's set-up has limits of its own."""

import random
import socket
import zlib

import pytest

import iwarp
from tests.interop.guest import PATIENCE
from tests.interop.witness import Witness, digest


def assert_first_to_reach(witness, **options):
    """The witness takes one connection, so no earlier attempt can have reached it."""
    with iwarp.connect(*witness.address, **options) as conn:
        conn.send(b"hello", timeout=PATIENCE)
    report = witness.report()
    assert report["messages"] == digest(b"hello")
    assert bytes.fromhex(report["private_data"]) == options.get("private_data", b"")
    return conn.negotiated


def test_siw_rejects_a_request_for_markers(siw):
    witness = Witness.listen(siw)
    with pytest.raises(iwarp.Rejected, match="markers, which Linux siw refuses"):
        iwarp.connect(*witness.address, markers=True)
    assert_first_to_reach(witness)


def test_siw_hangs_up_on_a_reply_that_asks_for_markers(siw):
    with iwarp.listen(siw.host, markers=True) as listener:
        witness = Witness.connect(siw, listener)
        with listener.next_request(PATIENCE).accept() as conn, pytest.raises(iwarp.Closed):
            conn.recv(PATIENCE)
    assert witness.report()["end"] == "REJECTED"


def test_251_octets_of_private_data_arrive(siw):
    data = random.Random(0).randbytes(251)
    negotiated = assert_first_to_reach(Witness.listen(siw), private_data=data)
    assert (negotiated.revision, negotiated.fell_back) == (2, False)


def test_253_octets_of_private_data_fail_with_no_fallback(siw):
    witness, data = Witness.listen(siw), random.Random(0).randbytes(253)
    with pytest.raises(iwarp.ConnectionLost, match="likely cause is the 253 octets of private"):
        iwarp.connect(*witness.address, private_data=data)
    # A fallback would have got through.
    assert_first_to_reach(witness, private_data=data, revision=1)


def test_siw_may_round_its_ord_up(siw):
    reads, data = 8, random.Random(0).randbytes(4 << 20)
    sock = socket.create_server((siw.host, 0))
    # No response fits this, so all of siw's Reads are outstanding at once.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
    with iwarp.listen(sock=sock) as listener, iwarp.Connection(ird=3) as conn:
        witness = Witness.connect(siw, listener, reads=reads, region=len(data))
        source = conn.register(data, remote_read=True)
        conn.accept(listener.next_request(PATIENCE), private_data=source.remote.pack())
        assert conn.negotiated.ird == 3
        with pytest.raises(iwarp.Closed):
            conn.recv(PATIENCE)
    report = witness.report()
    assert (report["reads"], report["region"]) == (reads, zlib.crc32(data))
