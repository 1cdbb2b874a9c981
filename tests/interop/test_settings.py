"""Under each of siw's settings, each side Sends, Writes and Reads."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp
from tests.interop import matrix
from tests.interop.guest import LARGEST_MTU, PATIENCE
from tests.interop.witness import Witness, digest, exchange, noise, region_of

crcs = pytest.mark.parametrize("crc", [True, False], ids=["crc", "no-crc"])


def mean_fpdus(conn):
    """The mean size of ours, and of siw's."""
    counters = conn.counters
    return (
        counters.bytes_sent / counters.fpdus_sent,
        counters.bytes_received / counters.fpdus_received,
    )


@matrix.settings("Revision {revision}")
@crcs
@pytest.mark.parametrize("revision", [1, 2])
def test_revision(siw, role, revision, crc):
    if role == "initiator":
        conn = exchange(siw, role, revision=revision, rtr=None, crc=crc)
    else:
        siw.configure(mpa_version=revision)
        conn = exchange(siw, role, crc=crc)
    agreed = conn.negotiated
    assert (agreed.revision, agreed.rtr, agreed.fell_back) == (revision, None, False)
    assert agreed.crc == crc


@matrix.settings("Peer-to-peer, with Write RTR and Read RTR")
@pytest.mark.parametrize("rtr", ["write", "read"])
def test_peer_to_peer(siw, role, rtr):
    siw.configure(peer_to_peer=role == "responder")
    assert exchange(siw, role, greet=False, rtr=rtr).negotiated.rtr == rtr


@matrix.settings("CRC off")
@pytest.mark.parametrize("strict", [False, True], ids=["stock", "strict"])
def test_crc_off(siw, role, strict):
    siw.configure(mpa_crc_strict=strict)
    assert not exchange(siw, role, crc=False).negotiated.crc


@matrix.settings("CRC on, at our wish or at siw's")
@pytest.mark.parametrize("asker", ["us", "siw", "both"])
def test_crc_on(siw, role, asker):
    siw.configure(mpa_crc_required=asker != "us")
    # As responder siw repeats the Request's flag, even where it is built to require CRCs.
    expected = (role, asker) != ("initiator", "siw")
    assert exchange(siw, role, crc=asker != "siw").negotiated.crc == expected


@matrix.settings("CRC refused by siw")
def test_crc_refused(siw, role):
    siw.configure(mpa_crc_strict=True)
    if role == "initiator":
        witness = Witness.listen(siw)
        with pytest.raises(iwarp.Rejected, match="CRC") as caught:
            iwarp.connect(*witness.address)
        assert not caught.value.crc
        with iwarp.connect(*witness.address, crc=False) as conn:
            conn.send(b"second try", timeout=PATIENCE)
        assert witness.report()["messages"] == digest(b"second try")
    else:
        with iwarp.listen(siw.host) as listener:
            witness = Witness.connect(siw, listener)
            with listener.next_request(PATIENCE).accept() as conn, pytest.raises(iwarp.Closed):
                conn.recv(PATIENCE)
        assert (witness.report()["end"], conn.counters.fpdus_received) == ("REJECTED", 0)


@matrix.settings("IPv{version}, MTU {mtu:,}")
@crcs
@pytest.mark.parametrize("mtu", [1500, 9000])
@pytest.mark.parametrize("version", [4, 6])
def test_link(siw, role, version, mtu, crc):
    siw.use_ip(version)
    siw.set_mtu(mtu)
    conn = exchange(siw, role, 1_000_003, crc=crc)
    assert (conn.address[0], conn.peer[0]) == (siw.host, siw.address)
    assert all(0.8 * mtu < mean < mtu for mean in mean_fpdus(conn)), mean_fpdus(conn)


@matrix.settings("Large FPDUs: an MTU of 65,520")
@crcs
def test_large_fpdus(siw, role, crc):
    siw.set_mtu(LARGEST_MTU)
    conn = exchange(siw, role, 4_000_003, crc=crc)
    assert min(mean_fpdus(conn)) > 32768


@matrix.settings("Large FPDUs: siw's offer of them, declined")
def test_gso_declined(siw, role):
    siw.configure(try_gso=True)
    assert max(mean_fpdus(exchange(siw, role))) < 1500


def relay(source, sink, flag=0):
    """Copies a stream, and sets a flag in its startup frame."""
    header = bytearray(source.recv(20, socket.MSG_WAITALL))
    header[16] |= flag
    sink.sendall(header + source.recv(int.from_bytes(header[18:]), socket.MSG_WAITALL))
    while data := source.recv(1 << 20):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)


@matrix.settings("Large FPDUs: siw's, of many TCP segments each")
def test_gso_agreed(siw, role):
    """It takes a reserved flag, which we never set (RFC 5044 section 7.1.1). So a relay does."""
    siw.configure(try_gso=True)
    data = noise(4 << 20)  # with no pad in any FPDU, since the relay may cut ours anywhere
    theirs = {"region": len(data), "steps": ["read:1", "send:0+4"]}
    with socket.create_server((siw.host, 0)) as door:
        door.settimeout(PATIENCE)
        ours = socket.create_connection(door.getsockname())
        near, _ = door.accept()
        if role == "initiator":
            witness = Witness.listen(siw, **theirs)
            far = socket.create_connection(witness.address)
        else:
            witness = Witness(siw, "connect", door.getsockname(), theirs)
            far, _ = door.accept()
    with near, far, ThreadPoolExecutor() as pool:
        for sock in near, far:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", PATIENCE, 0))
        relays = [pool.submit(relay, near, far, 0x08), pool.submit(relay, far, near)]
        with iwarp.Connection() as conn:
            source = conn.register(data, remote_read=True).remote.pack()
            if role == "initiator":
                conn.connect(sock=ours, private_data=source)
            else:
                with iwarp.listen(sock=ours) as listener:
                    conn.accept(listener.next_request(PATIENCE), private_data=source)
            assert conn.recv(PATIENCE).data == data[:4]
            assert digest(conn.read(region_of(conn), timeout=PATIENCE)) == digest(data)
        for each in relays:
            each.result()
    assert conn.negotiated.crc
    assert mean_fpdus(conn)[1] > 1500
    assert witness.report()["reads"] == 1
