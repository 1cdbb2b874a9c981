"""Memory that connections share, and connections that must not harm each other."""

import contextlib
import threading

import pytest

import iwarp
from tests import wire
from tests.peer import wait_until

OPEN = {"remote_read": True, "remote_write": True}


def refusal(conn, call):
    with pytest.raises(iwarp.Terminated) as caught:
        call()
        conn.flush(20)
    return caught.value.layer, caught.value.etype, caught.value.code


@pytest.fixture
def pd():
    with iwarp.ProtectionDomain() as pd:
        yield pd


@pytest.mark.rfc(5041, "8.2")
@pytest.mark.rfc(5042, "6.1.1", "6.4.5")
def test_a_domains_region_is_open_to_its_connections_alone(rig, pd):
    remote = pd.register(bytearray(4), **OPEN).remote
    (writer, leaving), (reader, _) = rig.pair({"pd": pd}), rig.pair({"pd": pd})
    writer.write(b"data", remote)
    writer.flush()
    leaving.close()
    assert reader.read(remote) == b"data"
    outsider, _ = rig.pair()
    assert refusal(outsider, lambda: outsider.write(b"evil", remote)) == (1, 1, 2)
    assert refusal(reader, lambda: reader.send(b"", invalidate=remote)) == (0, 1, 9)
    assert rig.pair({"pd": pd})[0].read(remote) == b"data"


@pytest.mark.rfc(5041, "8.2")
@pytest.mark.rfc(5040, "8.1.1")
@pytest.mark.parametrize("kind", ["region", "window"])
def test_memory_bound_to_one_connection_of_a_domain(rig, pd, kind):
    """RFC 5040 section 8.1.1, rules 2 and 7"""
    (owner, server), (other, its_server) = rig.pair({"pd": pd}), rig.pair({"pd": pd})
    whole = pd.register(bytearray(b"abcdefgh"), **OPEN)
    if kind == "window":
        bound = server.window(whole, 2, 4, remote_read=True)
    else:
        bound = server.register(b"cdef", remote_read=True)
    with pytest.raises(ValueError, match="another"):
        its_server.window(bound, 0, 1)
    assert refusal(other, lambda: other.read(bound.remote)) == (0, 1, 3)
    assert owner.read(bound.remote) == b"cdef"
    owner.send(b"", invalidate=bound.remote)
    assert (server.recv(20).invalidated, bound.valid) == (bound.stag, False)
    assert owner.read(whole.remote) == b"abcdefgh"
    assert refusal(owner, lambda: owner.read(bound.remote)) == (0, 1, 0)


@pytest.mark.rfc(5041, "8.3")
def test_local_invalidation(rig):
    client, server = rig.pair()
    region = server.register(bytearray(4), **OPEN)
    region.invalidate()
    assert refusal(client, lambda: client.write(b"x", region.remote)) == (1, 1, 0)


@pytest.mark.rfc(5040, "8.1.1")
def test_a_stalled_reader_cannot_delay_deregistration(rig):
    conn, peer = rig.against_model()
    memory = bytearray(64 << 20)
    region = conn.register(memory, remote_read=True)
    peer.send(wire.read_request(1, region.stag, 0, len(memory)))
    peer.next()
    region.close()
    memory[:] = b"secret"  # which also shows that the buffer is no longer pinned
    *responses, terminate = peer.until_end()
    assert terminate.code == (0, 1, 0)
    assert not any(response.payload.strip(b"\0") for response in responses)


@pytest.mark.rfc(5042, "6.2.2")
@pytest.mark.parametrize("turn", range(5))
def test_nothing_is_written_once_deregistration_returns(rig, turn):
    client, server = rig.pair()
    memory = bytearray(4 << 20)
    region = server.register(memory, remote_write=True)

    def keep_writing():
        while True:
            client.write(b"\xff" * len(memory), region.remote)

    writing = rig.later(keep_writing)
    wait_until(lambda: memory[-1])
    region.close()
    memory.clear()
    memory += bytes(4 << 20)
    assert isinstance(writing.exception(), iwarp.Terminated)
    assert memory == bytes(4 << 20)


def test_a_connection_that_fails_or_floods_leaves_the_others_running(rig, pd):
    remote = pd.register(bytearray(1 << 20), **OPEN).remote
    listener, stop = rig.listen(pd=pd, max_unread=1 << 20), threading.Event()
    (good, _), (failing, _), (writer, _), (sender, _) = (rig.connect_to(listener) for _ in range(4))

    def flood(call):
        while not stop.is_set():
            with contextlib.suppress(iwarp.Timeout):
                call()

    floods = [
        rig.later(flood, lambda: writer.write(bytes(1 << 19), remote[1 << 19 :])),
        rig.later(flood, lambda: sender.send(bytes(1000), timeout=0.05)),
    ]
    try:
        assert refusal(failing, lambda: failing.read(iwarp.RemoteBuffer(1, 0, 1))) == (0, 1, 0)
        for n in range(50):
            good.write(bytes([n]), remote)
            assert good.read(remote[:1], timeout=20) == bytes([n])
    finally:
        stop.set()
    assert [each.result() for each in floods] == [None, None]
