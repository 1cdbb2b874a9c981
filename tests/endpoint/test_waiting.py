"""Timeouts, and pushing back on a peer whose Sends are not taken."""

import pytest

import iwarp
from iwarp._endpoint.queues.cq import RecvStall
from tests import wire
from tests.peer import wait_until

REMOTE = iwarp.RemoteBuffer(9, 0, 4)


@pytest.mark.rfc(5044, "7.1.2")
@pytest.mark.parametrize("into", [False, True])
def test_a_recv_that_times_out_loses_nothing(rig, into):
    conn, peer = rig.against_model()
    buffer = bytearray(8)
    peer.send(wire.send(1, b"abcd", last=False))
    for timeout in (0.05, 0):
        with pytest.raises(iwarp.Timeout):
            conn.recv_into(buffer, timeout) if into else conn.recv(timeout)
    buffer[:] = b"new"
    peer.send(wire.send(1, b"efgh", mo=4))
    assert (conn.recv(20).data, buffer) == (b"abcdefgh", b"new")


def test_a_read_that_times_out_never_touches_its_buffer_again(rig):
    conn, peer = rig.against_model()
    buffer = bytearray(4)
    reading = rig.later(conn.read, REMOTE, buffer, timeout=0.3)
    stag, offset, *_ = peer.next().read
    peer.send(wire.tagged(wire.READ_RESPONSE, stag, offset, b"ab", last=False))
    with pytest.raises(iwarp.Timeout, match="Read timed out: the peer has not answered"):
        reading.result()
    buffer[:] = b"new"
    peer.send(wire.tagged(wire.READ_RESPONSE, stag, offset + 2, b"cd"))
    reading = rig.later(conn.read, REMOTE)
    peer.send(peer.next().response(b"next"))
    assert (reading.result(), buffer) == (b"next", b"new")


def test_a_call_that_times_out_before_it_begins_sends_nothing(rig):
    conn, peer = rig.against_model(ord=1)
    first = rig.later(conn.read, REMOTE)
    request = peer.next()
    with pytest.raises(iwarp.Timeout, match="before it began"):
        conn.read(REMOTE, timeout=0.05)
    peer.send(request.response(b"data"))
    conn.send(b"next")
    assert (first.result(), peer.next().payload) == (b"data", b"next")


def test_a_timeout_with_a_message_half_sent_aborts(rig):
    conn, peer = rig.against_model()
    with pytest.raises(iwarp.Timeout, match=r"half sent.*not reading"):
        conn.send(bytes(128 << 20), timeout=0.2)
    with pytest.raises(iwarp.ConnectionLost, match="aborted"):
        conn.send(b"")
    *segments, terminate = peer.until_end()
    assert not any(segment.last for segment in segments)
    assert terminate.code == (0, 0, 0)


def test_small_sends_that_time_out_go_whole_or_not_at_all(rig):
    conn, peer = rig.against_model()
    sent = 0
    with pytest.raises(iwarp.Timeout, match="before it began"):
        while True:
            conn.send(sent.to_bytes(4) * 5000, timeout=0.05)
            sent += 1
    closing = rig.later(conn.close)
    assert [each.payload for each in peer.until_end()] == [
        n.to_bytes(4) * 5000 for n in range(sent)
    ]
    peer.close()
    closing.result()


def flood(conn):
    """Sends until TCP pushes back."""
    for sent in range(100_000):
        try:
            conn.send(sent.to_bytes(4) * 4096, timeout=0.3)
        except iwarp.Timeout:
            return sent
    raise AssertionError("there was no push-back")


def test_unread_sends_are_bounded_and_none_is_lost(rig):
    client, server = rig.pair({"max_unread": 1 << 20})
    sent = flood(client)
    assert server.counters.bytes_received < 2 << 20
    assert all(server.recv(20).data == n.to_bytes(4) * 4096 for n in range(sent))


def test_empty_sends_count_towards_the_bound(rig):
    conn, peer = rig.against_model(max_unread=10_000)
    peer.send(*(wire.send(msn) for msn in range(1, 101)))
    wait_until(lambda: conn.counters.messages_received["send"] >= 20)
    with pytest.raises(iwarp.Timeout, match="unread Sends"):
        conn.flush(0.1)


@pytest.mark.parametrize("timeout", [0.1, None])
def test_a_wait_behind_unread_sends_names_them(rig, monkeypatch, timeout):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 0.1)
    client, server = rig.pair(max_unread=3000)
    remote = server.register(b"data", remote_read=True).remote
    for _ in range(2):
        server.send(bytes(1000))
    wait_until(lambda: client.counters.messages_received["send"] == 2)
    with pytest.raises(iwarp.Timeout, match=r"stuck behind 2 unread Sends.*recv\(\)"):
        client.read(remote, timeout=timeout)
    client.post_read(remote, bytearray(4))
    with pytest.raises(iwarp.Timeout, match="stuck behind 2 unread Sends"):
        client.cq.wait(timeout)
    assert [client.recv(0).data for _ in range(2)] == [bytes(1000)] * 2
    assert client.cq.wait().status == "done"
    assert client.read(remote) == b"data"


def test_two_ends_that_only_send_do_not_hang(rig, monkeypatch):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 0.2)

    def only_send(conn):
        with pytest.raises(iwarp.Error) as caught:
            while True:
                conn.send(bytes(1 << 20))
        return str(caught.value)

    sending = [rig.later(only_send, end) for end in rig.pair({"max_unread": 1}, max_unread=1)]
    assert "unread Sends" in " ".join(each.result() for each in sending)


def test_a_wait_goes_on_while_another_caller_takes_the_sends(rig):
    client, server = rig.pair(max_unread=1)
    remote = server.register(b"data", remote_read=True).remote
    server.send(b"one")
    wait_until(lambda: client.counters.messages_received["send"])
    reading = rig.later(client.read, remote)
    wait_until(lambda: server.counters.messages_sent["read_response"] == 2)
    assert not reading.done()
    assert (client.recv(0).data, reading.result()) == (b"one", b"data")


@pytest.mark.rfc(5044, "7.1.2")
def test_a_responders_send_is_held_for_the_first_fpdu(rig):
    conn, peer = rig.against_model(silent=True)
    greeting = bytearray(b"hello")
    conn.send(greeting)
    greeting.clear()
    assert peer.during(0.3) == []
    with pytest.raises(iwarp.Timeout, match="send_first"):
        conn.send(bytes(1 << 20), timeout=0.05)
    peer.send(wire.send(1))
    assert peer.next().payload == b"hello"


def test_send_first(rig):
    conn, peer = rig.against_model(silent=True, send_first=True)
    conn.send(b"hello")
    assert peer.next().payload == b"hello"


def test_a_reset_is_noticed_behind_unread_sends(rig):
    conn, peer = rig.against_model(max_unread=1)
    peer.send(wire.send(1, b"one"))
    wait_until(lambda: conn.counters.messages_received["send"])
    peer.reset()
    assert isinstance(wait_until(lambda: conn.error), iwarp.ConnectionLost)
    assert conn.recv(0).data == b"one"
