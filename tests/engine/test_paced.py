"""Paced receives, `terminate` and `allow`, against a model of a peer."""

import queue
import time

import pytest

import iwarp
from tests import wire
from tests.peer import wait_until

pytestmark = pytest.mark.usefixtures("in_c")


@pytest.fixture
def paced(rig):
    """A paced responder, its peer, and the queue of its events after ESTABLISHED."""
    events = queue.Queue()
    conn, peer = rig.against_model(receives="paced", on_event=lambda event: events.put(event.kind))
    assert events.get(timeout=20) == "established"
    return conn, peer, events


def assert_no_completion(conn):
    with pytest.raises(iwarp.Timeout):
        conn.cq.wait(0.05)


@pytest.mark.parametrize("together", [True, False])
def test_nothing_is_executed_behind_a_send_until_resume(paced, together):
    conn, peer, events = paced
    stag = conn.register(memory := bytearray(4), remote_write=True).stag
    halves = wire.send(1, b"ab", last=False), wire.send(1, b"cd", mo=2)
    peer.send(*halves, *[wire.write(stag, 0, b"late")] * together)
    assert events.get(timeout=20) == "receive_wanted"
    if not together:
        peer.send(wire.write(stag, 0, b"late"))
    conn.post_recv(buffer := bytearray(4))
    assert_no_completion(conn)
    conn.resume()
    assert (conn.cq.wait(20).length, buffer) == (4, b"abcd")
    assert_no_completion(conn)
    assert memory == bytes(4)
    conn.resume()
    wait_until(lambda: memory == b"late")
    assert events.empty()


def test_each_send_needs_its_own_resume(paced):
    conn, peer, events = paced
    for id in range(3):
        conn.post_recv(bytearray(9), id=id)
    peer.send(*(wire.send(1 + id, bytes(id)) for id in range(3)))
    for id in range(3):
        done = conn.cq.wait(20)
        assert (done.id, done.length, conn.cq.poll()) == (id, id, [])
        conn.resume()
    assert events.empty()


def test_a_resume_with_no_receive_asks_again(paced):
    conn, peer, events = paced
    peer.send(wire.send(1))
    for _ in range(3):
        assert events.get(timeout=20) == "receive_wanted"
        conn.resume()


def test_it_still_sends_while_it_waits(paced):
    conn, peer, events = paced
    peer.send(wire.send(1))
    assert events.get(timeout=20) == "receive_wanted"
    conn.send(b"meanwhile")
    assert peer.next().payload == b"meanwhile"


def test_no_more_is_read_while_it_waits(paced):
    conn, peer, events = paced
    peer.send(wire.send(1))
    assert events.get(timeout=20) == "receive_wanted"
    before = conn.counters.bytes_received
    peer.send(wire.send(2, bytes(999)))
    time.sleep(0.05)
    assert conn.counters.bytes_received == before


def test_a_reset_is_noticed_while_it_waits(paced):
    _, peer, events = paced
    peer.send(wire.send(1))
    assert events.get(timeout=20) == "receive_wanted"
    peer.reset()
    assert events.get(timeout=20) == "error"


def test_a_paced_connection_needs_no_handler(rig):
    client, server = rig.pair({"receives": "paced"})
    client.send(b"hello")
    wait_until(lambda: server.counters.bytes_received == client.counters.bytes_sent)
    server.post_recv(bytearray(5))
    server.resume()
    assert server.cq.wait(20).length == 5


def test_a_close_drops_the_send_that_waits(paced):
    conn, peer, events = paced
    peer.send(wire.send(1), wire.send(2))
    assert events.get(timeout=20) == "receive_wanted"
    conn.disconnect()
    assert peer.until_end() == []
    peer.close()
    assert events.get(timeout=20) == "disconnected"


def test_a_terminate_quotes_the_send_that_waits(paced):
    conn, peer, events = paced
    peer.send(first := wire.send(1, b"ab", last=False), wire.send(1, b"cd", mo=2))
    assert events.get(timeout=20) == "receive_wanted"
    conn.terminate(1, 2, 2, reason="we gave up")
    [terminate] = peer.until_end()
    assert (terminate.code, terminate.payload[4:]) == ((1, 2, 2), (20).to_bytes(2) + first[:18])
    assert (conn.error.code, "we gave up" in str(conn.error)) == (2, True)


def test_a_terminate_comes_behind_what_was_sent(rig):
    client, server = rig.pair()
    client.send(b"first")
    with pytest.raises(ValueError, match="layer"):
        client.terminate(16, 0, 0)
    client.terminate(1, 1, 1)
    client.terminate(0, 0, 0)
    assert server.recv(20).data == b"first"
    with pytest.raises(iwarp.Terminated) as raised:
        server.recv(20)
    assert (raised.value.etype, raised.value.code, raised.value.quoted) == (1, 1, b"")


def test_a_terminate_needs_a_connection(api, rig):
    conn = rig.keep(api.Connection())
    conn.resume()
    with pytest.raises(ValueError, match="established"):
        conn.terminate(0, 0, 0)


def test_the_error_has_what_a_terminate_quotes(rig):
    client, _ = rig.pair()
    with pytest.raises(iwarp.Terminated) as raised:
        client.read(iwarp.RemoteBuffer(0x77, 0x88, 9))
    assert raised.value.quoted[18 + 12 :] == bytes.fromhex("00000009 00000077 0000000000000088")


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("right", ["remote_read", "remote_write", "remote_atomic"])
def test_a_connection_allows_less_than_a_region(api, rig, right, early):
    rights = dict.fromkeys(["remote_read", "remote_write", "remote_atomic"], True)
    server, listener = rig.keep(api.Connection()), rig.listen()
    remote = server.register(memory := bytearray(8), **rights).remote
    if early:
        server.allow(**rights | {right: False})
    accepted = rig.later(lambda: server.accept(listener.next_request(20)))
    client = rig.keep(iwarp.connect(*listener.address))
    accepted.result()
    if not early:
        server.allow(**rights | {right: False})
    uses = {
        "remote_read": lambda: client.read(remote),
        "remote_write": lambda: (client.write(b"x", remote), client.flush()),
        "remote_atomic": lambda: client.fetch_add(remote, 1),
    }
    refused = uses.pop(right)
    for use in uses.values():
        use()
    before = bytes(memory)
    with pytest.raises(iwarp.Terminated, match="access rights"):
        refused()
    assert memory == before


def test_a_request_knows_the_address_that_was_asked_for(rig):
    listener = rig.listen("0.0.0.0")
    rig.keep(iwarp.connect("127.0.0.2", listener.address[1], wait=False))
    request = listener.next_request(20)
    request.reject()
    assert request.address == ("127.0.0.2", listener.address[1])
