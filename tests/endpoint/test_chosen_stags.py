"""Regions for peers that have their STags and offsets fixed in advance."""

import pytest

import iwarp
from tests import wire

ALL = {"remote_read": True, "remote_write": True, "remote_atomic": True}


def test_each_connection_can_have_the_same_stag(rig):
    pairs = [rig.against_model() for _ in range(3)]
    for number, (conn, _) in enumerate(pairs):
        assert conn.register(bytes([number]), remote_read=True, stag=0x1234).stag == 0x1234
    for number, (_, peer) in enumerate(pairs):
        peer.send(wire.read_request(1, 0x1234, 0, 1))
        assert peer.next().payload == bytes([number])


@pytest.mark.parametrize("ended_by", ["us", "the peer"])
def test_an_stag_is_free_again_once_its_region_has_ended(rig, ended_by):
    client, server = rig.pair()
    first = server.register(b"one", remote_read=True, stag=7)
    with pytest.raises(ValueError, match="0x00000007 is already in use"):
        server.pd.register(b"two", stag=7)
    if ended_by == "the peer":
        client.send(b"", invalidate=7)
        client.flush()
    else:
        first.close()
    second = server.register(b"two", remote_read=True, stag=7)
    first.close()
    if ended_by == "the peer":
        assert server.recv(20).invalidated == 7
    assert (client.read(second.remote), first.valid, second.valid) == (b"two", False, True)


@pytest.mark.parametrize(
    ("stag", "error"), [(0, ValueError), (2**32, ValueError), ("7", TypeError)]
)
def test_what_is_no_stag(stag, error):
    with pytest.raises(error, match="stag must be"):
        iwarp.ProtectionDomain().register(b"", stag=stag)


@pytest.mark.parametrize("size", [8, 200_000])
def test_a_region_can_end_with_the_last_offset(rig, size):
    client, server = rig.pair()
    region = server.register(memory := bytearray(size), offset=2**64 - size, **ALL)
    remote = iwarp.RemoteBuffer.unpack(region.remote.pack())
    client.write(b"\1" * size, remote)
    assert client.read(remote) == memory == b"\1" * size
    assert client.fetch_add(remote[-8:], 0) == 0x0101010101010101
    assert client.read(remote[size:]) == client.read(region.window(size, 0).remote) == b""


def test_one_octet_more_wraps(rig):
    conn, peer = rig.against_model()
    stag = conn.register(memory := bytearray(8), offset=2**64 - 8, **ALL).stag
    peer.send(wire.write(stag, 2**64 - 8, b"123456789"))
    assert (peer.next().code, memory) == ((1, 1, 3), bytes(8))
