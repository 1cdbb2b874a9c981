"""Orderly closes, resets and Terminates."""

import pickle
import socket

import pytest

import iwarp
from iwarp._endpoint.transport import linger
from tests import wire
from tests.peer import wait_until

NOWHERE = iwarp.RemoteBuffer(0xBAD, 0, 1 << 30)


@pytest.mark.rfc(5041, "6.2.1")
@pytest.mark.parametrize("rtr", [None, "send", "write", "read"])
def test_close_delivers_what_was_sent(rig, rtr):
    client, server = rig.pair(rtr=rtr)
    taking = rig.later(lambda: [message.data for message in server])
    messages = [bytes([n]) * 1_000_003 for n in range(24)]
    for message in messages:
        client.send(message)
    client.close()
    assert taking.result() == messages


@pytest.mark.rfc(5044, "7.2")
@pytest.mark.rfc(5041, "6.2.1")
def test_a_close_between_messages_is_orderly(rig):
    client, server = rig.pair()
    client.send(b"last")
    for _ in range(2):
        client.close()  # the server's application makes no call, and yet the close is answered
    assert server.recv(20).data == b"last"
    for call in (server.recv, lambda: server.send(b""), server.flush, client.recv, client.flush):
        with pytest.raises(iwarp.Closed):
            call()
    server.close()
    assert (client.closed, client.counters.errors, server.counters.errors) == (True, 0, 0)


def test_both_ends_close_at_once_with_sends_unread(rig):
    ends = rig.pair({"max_unread": 1}, max_unread=1)
    for end in ends:
        for _ in range(3):
            end.send(bytes(20_000))
    assert [closing.result() for closing in [rig.later(end.close) for end in ends]] == [None, None]


def test_a_close_wakes_other_callers(rig):
    client, _ = rig.pair()
    waiting = [rig.later(client.recv) for _ in range(3)]
    client.flush()
    client.close()
    assert [type(each.exception()) for each in waiting] == [iwarp.Closed] * 3


def test_a_close_releases_the_private_domain_but_not_a_shared_one(rig):
    pd, memory = iwarp.ProtectionDomain(), bytearray(8)
    client, server = rig.pair({"pd": pd})
    private, shared = client.register(memory), pd.register(b"")
    client.close()
    server.close()
    memory.clear()
    assert (private.valid, shared.valid, pd.closed) == (False, True, False)


@pytest.mark.rfc(5044, "8")
@pytest.mark.rfc(5041, "6.2.2")
@pytest.mark.parametrize("end", ["close", "reset"])
def test_a_stream_that_ends_inside_a_message(rig, end):
    conn, peer = rig.against_model()
    peer.send(wire.send(1, b"whole"), wire.send(2, b"half", last=False))
    getattr(peer, end)()
    assert conn.recv(20).data == b"whole"
    with pytest.raises(iwarp.ConnectionLost, match="middle" if end == "close" else "reset"):
        conn.recv(20)


@pytest.mark.rfc(5040, "6.2.1", "7.1")
def test_a_violation_gets_a_terminate_then_a_fin(rig):
    conn, peer = rig.against_model()
    peer.send(wire.send(1, b"whole"), wire.write(0xBAD, 0, b"x"))
    peer.raw(bytes(2 << 20))  # what follows is read and dropped, or it would draw a reset
    assert [segment.code for segment in peer.until_end()] == [(1, 1, 0)]
    assert conn.recv(20).data == b"whole"
    with pytest.raises(iwarp.Terminated, match=r"invalid STag.*0x00000bad") as caught:
        conn.recv(20)
    assert caught.value.sender == "local"


@pytest.mark.rfc(5040, "6.2.1")
def test_a_terminate_reaches_a_peer_whose_window_was_full(rig):
    conn, peer = rig.against_model()
    sending = rig.later(conn.send, bytes(128 << 20))
    peer.next()
    peer.send(wire.send(7))
    assert isinstance(sending.exception(), iwarp.Terminated)
    closing = rig.later(conn.close)
    assert peer.until_end()[-1].code == (1, 2, 3)
    closing.result()


@pytest.mark.parametrize("size", [1, 200 << 20])
@pytest.mark.parametrize("call", ["flush", "recv", "close"])
def test_a_refused_write_raises_from_a_later_call(rig, call, size):
    client, _ = rig.pair()
    with pytest.raises(iwarp.Terminated, match="Write to STag 0x00000bad") as caught:
        client.write(bytes(size), NOWHERE)
        getattr(client, call)()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.layer, error.etype, error.code, error.sender) == (1, 1, 0, "peer")
    client.close()  # it has been said once


def test_a_terminate_is_found_behind_a_reset(rig):
    conn, peer = rig.against_model(max_unread=1)
    peer.send(wire.send(1, b"one"))
    wait_until(lambda: conn.counters.messages_received["send"])
    peer.send(wire.send(2, b"two"), wire.terminate("20020000"))
    peer.reset()
    with pytest.raises(iwarp.Terminated, match="CRC error"):
        while True:
            conn.send(b"x")
    assert [conn.recv(0).data for _ in range(2)] == [b"one", b"two"]


def test_an_exception_in_a_with_block_is_not_masked(rig):
    client, _ = rig.pair()
    with pytest.raises(KeyError), client:
        client.write(b"x", NOWHERE)
        raise KeyError


def test_a_send_beyond_max_message_gets_1_2_5(rig):
    client, server = rig.pair({"max_message": 100_000})
    client.send(bytes(100_000))
    client.send(bytes(100_001))
    assert len(server.recv(20).data) == 100_000
    for end in (server, client):
        with pytest.raises(iwarp.Terminated, match="too long") as caught:
            end.recv(20)
        assert (caught.value.layer, caught.value.etype, caught.value.code) == (1, 2, 5)


def test_a_peer_that_never_closes_does_not_hold_us(rig, monkeypatch):
    monkeypatch.setattr(linger, "_FIN_TIMEOUT", 0.05)
    conn, peer = rig.against_model()
    conn.send(b"x")
    conn.close()
    assert [segment.payload for segment in peer.until_end()] == [b"x"]


def test_reads_that_the_peer_never_answers_are_flushed(rig, monkeypatch):
    monkeypatch.setattr(linger, "_ANSWER_TIMEOUT", 0.05)
    conn, peer = rig.against_model()
    reading = rig.later(conn.read, NOWHERE[:4])
    peer.next()
    conn.close()
    assert (type(reading.exception()), peer.until_end()) == (iwarp.Closed, [])


@pytest.mark.parametrize("timeout", [0.1, None])
def test_a_close_that_cannot_deliver_says_so(rig, monkeypatch, timeout):
    monkeypatch.setattr(linger, "_DATA_TIMEOUT", 0.1)
    conn, _ = rig.against_model()
    conn.post_send(bytes(128 << 20))
    with pytest.raises(iwarp.Timeout, match="left unsent"):
        conn.close(timeout)


def test_held_sends_that_never_go_are_reported(rig):
    conn, peer = rig.against_model(silent=True)
    conn.send(b"held")
    peer.close()
    with pytest.raises(iwarp.Closed):
        wait_until(lambda: conn.error)
        conn.close()


@pytest.mark.rfc(5041, "3")
@pytest.mark.skipif(
    not hasattr(socket, "TCP_INFO"), reason="only Linux tells what is unacknowledged"
)
@pytest.mark.parametrize("end", ["reset", "stall"])
def test_what_tcp_took_but_did_not_deliver_is_reported(api, rig, end):
    listener = rig.scripted_listener()
    listener.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock = socket.create_connection(listener.address)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
    peer = listener.accept()
    peer.raw(wire.reply())
    conn = rig.keep(api.connect(sock=sock, rtr=None))
    conn.send(bytes(50_000))
    if end == "reset":
        peer.reset()
    with pytest.raises(iwarp.ConnectionLost if end == "reset" else iwarp.Timeout, match="the last"):
        conn.close(0.2)


def test_an_abrupt_disconnect_resets(rig):
    conn, peer = rig.against_model()
    conn.disconnect(abrupt=True)
    with pytest.raises(ConnectionResetError):
        peer.next()
    assert isinstance(conn.error, iwarp.Closed)
