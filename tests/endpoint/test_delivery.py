"""What a call returned for reaches a living peer, through closes and timeouts."""

import sys
import time

import pytest

import iwarp
from iwarp._endpoint.queues.cq import RecvStall
from iwarp._endpoint.transport import linger
from tests import wire
from tests.endpoint.delivering import HUGE, MESSAGES, against_narrow_model, linux_only, whole
from tests.endpoint.fronts import plain
from tests.peer import wait_until

ANYWHERE = iwarp.RemoteBuffer(7, 0, 1 << 30)
WITH_RTR = wire.request(data=wire.block(rtr="write"))


def give(conn, opcode, data, **options):
    return (
        conn.send(data, **options) if opcode == wire.SEND else conn.write(data, ANYWHERE, **options)
    )


either_kind = pytest.mark.parametrize("opcode", [wire.SEND, wire.WRITE], ids=["send", "write"])


@linux_only
@either_kind
@pytest.mark.parametrize("timeout", [0, 0.05, None])
def test_a_close_that_gives_up_goes_on_delivering(rig, monkeypatch, opcode, timeout):
    monkeypatch.setattr(linger, "_DATA_TIMEOUT", 0.05)
    conn, peer = against_narrow_model(rig)
    sock = plain(conn)._transport.sock
    for message in MESSAGES:
        give(conn, opcode, message)
    with pytest.raises(iwarp.Timeout, match="not yet taken"):
        conn.close(timeout)
    conn.close()  # it has been said once
    peer.send(wire.send(1, b"this would reset a closed socket"))
    assert whole(peer.until_end(), opcode) == MESSAGES
    peer.close()
    wait_until(lambda: sock.fileno() < 0)


@linux_only
def test_a_close_that_gives_up_flushes_only_what_no_call_returned_for(rig):
    conn, peer = against_narrow_model(rig)
    for message in MESSAGES:
        conn.send(message)
    conn.post_send(bytes(HUGE))
    with pytest.raises(iwarp.Timeout, match="left unsent"):
        conn.close(0.05)
    assert [done.status for done in conn.cq.poll()] == [iwarp.Status.FLUSHED]
    peer.send(wire.send(1))
    segments = peer.until_end()
    assert (whole(segments), segments[-1].opcode) == (MESSAGES, wire.TERMINATE)


@linux_only
def test_an_interrupted_with_block_goes_on_delivering(rig, monkeypatch):
    monkeypatch.setattr("iwarp._endpoint.connection.QUICK_CLOSE_TIMEOUT", 0.01)
    conn, peer = against_narrow_model(rig)
    with pytest.raises(KeyboardInterrupt), conn:
        for message in MESSAGES:
            conn.send(message)
        raise KeyboardInterrupt
    peer.send(wire.send(1))
    assert whole(peer.until_end()) == MESSAGES


@linux_only
def test_a_peer_that_never_reads_does_not_keep_the_socket_for_ever(rig, monkeypatch):
    monkeypatch.setattr(linger, "_LAST_TIMEOUT", 0.05)
    monkeypatch.setattr(linger, "_BACKGROUND_INTERVAL", 0.01)
    conn, peer = against_narrow_model(rig)
    sock = plain(conn)._transport.sock
    for message in MESSAGES:
        conn.send(message)
    with pytest.raises(iwarp.Timeout):
        conn.close(0)
    wait_until(lambda: sock.fileno() < 0)
    assert whole(peer.until_end()) == MESSAGES  # from TCP, since that was no reset


@either_kind
def test_a_timeout_half_sent_gives_the_whole_messages_and_then_a_terminate(rig, opcode):
    conn, peer = against_narrow_model(rig)
    for message in MESSAGES:
        give(conn, opcode, message)
    with pytest.raises(iwarp.Timeout, match="half sent"):
        give(conn, opcode, bytes(HUGE), timeout=0.1)
    conn.close()
    peer.send(wire.send(1))
    segments = peer.until_end()
    assert (whole(segments, opcode), segments[-1].code) == (MESSAGES, (0, 0, 0))


@pytest.mark.parametrize("ending", ["close", "half sent"])
def test_a_slow_receiver_gets_every_send_that_returned(rig, ending):
    client, server = rig.pair({"max_unread": 1})
    client.flush()
    sent, got = 0, []
    with pytest.raises(iwarp.Timeout):
        while True:
            size = 32 << 20 if ending == "half sent" and sent == 5 else 20_000
            client.send(sent.to_bytes(4) + bytes(size), timeout=0.1)
            sent += 1
    try:
        client.close(0.05)
    except iwarp.Timeout:
        assert ending == "close"
    server.send(b"this would reset a closed socket")
    with pytest.raises(iwarp.Terminated if ending == "half sent" else iwarp.Error):
        while True:
            got.append(int.from_bytes(server.recv(20).data[:4]))
    assert got == list(range(sent))


def test_a_violation_of_the_peers_does_not_cost_it_our_earlier_messages(rig):
    conn, peer = against_narrow_model(rig)
    for message in MESSAGES:
        conn.send(message)
    peer.send(wire.write(0xBAD, 0, b"x"))
    with pytest.raises(iwarp.Terminated):
        conn.recv(20)
    conn.disconnect()
    peer.send(wire.send(1))
    segments = peer.until_end()
    assert (whole(segments), segments[-1].code) == (MESSAGES, (1, 1, 0))


@pytest.mark.parametrize("close", [False, True])
def test_a_stalled_send_goes_on_from_a_copy(rig, monkeypatch, close):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 0.05)
    conn, peer = against_narrow_model(rig, max_unread=1)
    peer.send(wire.send(1, b"unread"))
    wait_until(lambda: conn.counters.messages_received["send"])
    conn.send(data := bytearray(b"x" * HUGE))
    data.clear()
    if close:
        with pytest.raises(iwarp.Timeout, match="left unsent"):
            conn.close(0.05)
    else:
        conn.disconnect()
    assert whole(peer.until_end()) == [b"x" * HUGE]


# A responder, which may not send first


def responder(rig, request):
    listener = rig.listen()
    peer = rig.scripted_client(listener, request)
    conn = rig.keep(listener.next_request(20).accept())
    peer.startup()
    return conn, peer


@either_kind
def test_a_responders_call_waits_for_an_agreed_rtr(rig, opcode):
    conn, peer = responder(rig, WITH_RTR)
    giving = rig.later(give, conn, opcode, b"first")
    assert (peer.during(0.05), giving.done()) == ([], False)
    peer.send(wire.write(1, 0))
    giving.result()
    assert peer.next().payload == b"first"


def test_a_responders_call_fails_if_the_rtr_never_comes(rig):
    listener = rig.listen()
    rig.scripted_client(listener, WITH_RTR)
    conn = rig.keep(listener.next_request(20).accept(handshake_timeout=1.2))
    with pytest.raises(iwarp.Error, match="sent no RTR"):
        conn.send(b"first")


@pytest.mark.parametrize("close", [False, True])
def test_a_responder_with_no_rtr_goes_on_from_a_copy(rig, close):
    conn, peer = responder(rig, wire.request())
    data = bytearray()
    for message in MESSAGES:
        data[:] = message
        conn.send(data)
    data.clear()
    if close:
        with pytest.raises(iwarp.Timeout, match="may not send before"):
            conn.close(0.02)
    else:
        conn.disconnect()
    peer.send(wire.write(1, 0))
    segments = peer.until_end()
    assert (whole(segments), segments[-1].opcode) == (MESSAGES, wire.SEND)


def test_a_responder_keeps_copies_of_only_256_kib(rig):
    conn, peer = responder(rig, wire.request())
    conn.send(bytes(255 << 10))
    with pytest.raises(iwarp.Timeout, match=r"before it began.*may not send"):
        conn.send(bytes(1 << 10), timeout=0.02)
    sending = rig.later(conn.send, b"y" * 1024)
    peer.send(wire.write(1, 0))
    sending.result()
    conn.disconnect()
    assert whole(peer.until_end()) == [bytes(255 << 10), b"y" * 1024]


# Atomics behind unread Sends

ATOMICS = {
    "fetch_add": lambda conn, remote: conn.fetch_add(remote, 1),
    "cmp_swap": lambda conn, remote: conn.cmp_swap(remote, 0, 1),
}


@pytest.mark.parametrize("name", ATOMICS)
def test_a_stalled_atomic_is_applied_once_and_answered(rig, monkeypatch, name):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 0.05)
    client, server = rig.pair(max_unread=1)
    remote = server.register(counter := bytearray(8), remote_atomic=True).remote
    server.send(b"unread")
    wait_until(lambda: client.counters.messages_received["send"])
    for message in MESSAGES[:3]:
        server.send(message)
    assert ATOMICS[name](client, remote) == 0
    assert int.from_bytes(counter, sys.byteorder) == 1
    assert [client.recv(20).data for _ in range(4)] == [b"unread", *MESSAGES[:3]]


def test_a_stalled_atomic_that_times_out_was_not_sent(rig, monkeypatch):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 0.05)
    client, server = rig.pair(max_unread=1, ord=1)
    remote = server.register(counter := bytearray(8), remote_atomic=True, remote_read=True).remote
    server.send(b"unread")
    wait_until(lambda: client.counters.messages_received["send"])
    client.post_read(remote, bytearray(8))  # which uses up the ORD
    with pytest.raises(iwarp.Timeout, match="before it began"):
        client.fetch_add(remote, 1)
    client.recv(20)
    assert client.fetch_add(remote, 1) == 0
    assert int.from_bytes(counter, sys.byteorder) == 1


def test_an_atomic_that_stays_stalled_does_not_invite_a_second_try(rig, monkeypatch):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 0.05)
    conn, peer = rig.against_model(max_unread=1, max_message=50_000)
    peer.send(wire.send(1))
    wait_until(lambda: conn.counters.messages_received["send"])
    adding = rig.later(conn.fetch_add, ANYWHERE, 1)
    assert peer.next().opcode == wire.ATOMIC_REQUEST
    rig.later(peer.send, *(wire.send(msn, bytes(50_000)) for msn in range(2, 350)))
    assert type(adding.exception()) is iwarp.Error
    assert "do not repeat" in str(adding.exception())


def test_a_responder_that_does_not_echo_the_revision_gets_no_wake_up_writes(rig):
    listener = rig.scripted_listener()
    connecting = rig.later(rig.api.connect, *listener.address)
    peer = listener.accept()
    peer.startup()
    peer.raw(wire.reply(wire.C, 1))
    conn = rig.keep(connecting.result())
    conn.send(b"question")
    time.sleep(0.1)  # in which siw would get five
    conn.disconnect()
    assert [each.payload for each in peer.until_end(wake_ups=True)] == [b"question"]
