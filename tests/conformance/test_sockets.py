"""The rules that bear on TCP itself, or on queues, against a scripted peer."""

import socket
from collections import Counter

import pytest

import iwarp
from iwarp._endpoint.transport import linger, transport
from iwarp.mpa import _framer
from tests import wire
from tests.endpoint.fronts import plain
from tests.peer import wait_until


def dialled(rig, reply):
    """A socket of the caller's, and the scripted responder that has answered on it."""
    listener = rig.scripted_listener()
    sock = socket.create_connection(listener.address)
    peer = listener.accept()
    peer.raw(reply)
    return sock, peer


@pytest.mark.rfc(5044, "5.1")
def test_nagles_algorithm_is_off(api, rig):
    sock, _ = dialled(rig, wire.reply())
    rig.keep(api.connect(sock=sock, rtr=None))
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.rfc(5044, "4.3", "7.1")
def test_markers_count_from_the_first_fpdu_whatever_came_before(api, rig):
    sock, peer = dialled(rig, b"ready")
    sock.sendall(b"plain talk")
    assert (sock.recv(5), peer.sock.recv(10)) == (b"ready", b"plain talk")
    fpdu = wire.fpdu(wire.send(1, bytes(600)), position=0)
    peer.raw(wire.reply(wire.C | wire.M, 1, b"odd") + fpdu)
    conn = rig.keep(api.connect(sock=sock, revision=1, markers=True))
    conn.send(conn.recv(20).data)
    conn.disconnect()
    with peer.sock.makefile("rb") as stream:
        assert stream.read() == wire.request(wire.C | wire.M, 1) + fpdu


@pytest.mark.rfc(5044, "7.1.1", "7.1.2", "8")
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (wire.request(), iwarp.ProtocolError),
        (wire.reply(wire.C, 3), iwarp.ProtocolError),
        (wire.reply(wire.C, 1, bytes(513)), iwarp.ProtocolError),
        (wire.reply(wire.C | wire.R | wire.S), iwarp.Rejected),
    ],
    ids=["a request", "revision 3", "private data", "rejection"],
)
def test_a_reply_that_is_no_acceptance_closes_tcp_with_no_fpdu(api, rig, reply, error):
    sock, peer = dialled(rig, reply)
    with pytest.raises(error):
        api.connect(sock=sock)
    peer.startup()
    assert peer.until_end(wake_ups=True) == []


@pytest.mark.rfc(5044, "7.1.2")
def test_a_request_that_trickles_gains_no_time(rig):
    peer = rig.scripted_client(rig.listen(timeout=0.1), b"")
    with pytest.raises((EOFError, ConnectionError)):
        for octet in wire.request(wire.C, 1, bytes(512))[:-1]:
            peer.raw(bytes([octet]))
            peer.during(0.01)


@pytest.mark.rfc(5044, "8")
@pytest.mark.rfc(5041, "6.2.2", "7")
@pytest.mark.rfc(5040, "6.2.1", "7")
def test_a_crc_error_is_told_to_both_sides_and_then_tcp_is_torn_down(rig, monkeypatch):
    monkeypatch.setattr(linger, "_FIN_TIMEOUT", 0.05)
    conn, peer = rig.against_model()
    peer.raw(wire.fpdu(wire.send(1), crc=False))
    assert [segment.code for segment in peer.until_end()] == [(2, 0, 2)]
    with pytest.raises(iwarp.Terminated, match="CRC error"):
        conn.recv(20)
    with pytest.raises(ConnectionError):  # though neither the peer nor the application closes
        wait_until(lambda: peer.raw(b"more"))


@pytest.mark.rfc(5040, "5.4", "6.2.1")
def test_the_peers_terminate_is_answered_by_a_fin_alone(rig):
    conn, peer = rig.against_model(receives="none")
    peer.send(wire.terminate("20020000"))
    assert peer.until_end(wake_ups=True) == []
    assert wait_until(lambda: conn.error).sender == "peer"


@pytest.mark.rfc(5040, "7.1")
@pytest.mark.rfc(7306, "8.1")
@pytest.mark.parametrize("call", ["send", "send_immediate"])
def test_a_message_that_cannot_be_built_gives_way_to_a_terminate(rig, monkeypatch, call):
    monkeypatch.setattr(transport, "USES_C", False)  # which needs no memory for a small message
    conn, peer = rig.against_model()
    real = _framer.frame

    def exhausted(header, payload, *rest):
        if payload == b"12345678":
            raise MemoryError
        return real(header, payload, *rest)

    monkeypatch.setattr(_framer, "frame", exhausted)
    with pytest.raises(MemoryError):
        getattr(conn, call)(b"12345678")
    assert [segment.ulpdu for segment in peer.until_end()] == [wire.terminate("00000000")]


@pytest.mark.rfc(5042, "6.4.3.1")
def test_a_peer_that_drains_a_shared_receive_queue_can_be_told_from_the_rest(api, rig):
    cq = rig.keep(api.CompletionQueue())
    srq = api.wrap(iwarp.SharedReceiveQueue(plain(cq)))
    for _ in range(6):
        srq.post_recv(bytearray(1))
    (greedy, its_peer), (modest, other_peer) = (rig.against_model(srq=srq) for _ in range(2))
    its_peer.send(*(wire.send(msn) for msn in range(1, 6)))
    other_peer.send(wire.send(1))
    shares = Counter(cq.wait(20).connection for _ in range(6))
    assert shares == {plain(greedy): 5, plain(modest): 1}


@pytest.mark.rfc(5042, "6.4.3.2", "6.4.6")
def test_a_peer_cannot_overflow_a_completion_queue(api, rig):
    cq = rig.keep(api.CompletionQueue(depth=3))
    flooded, flooder = rig.against_model(receives="posted", cq=cq)
    sharer, its_peer = rig.against_model(receives="posted", cq=cq)
    client, server = rig.pair()
    for n, conn in enumerate([flooded, flooded, sharer]):
        conn.post_recv(bytearray(1), id=n)
    with pytest.raises(iwarp.QueueFull):
        flooded.post_recv(bytearray(1))
    flooder.send(*(wire.send(msn) for msn in range(1, 100)))
    assert flooder.next().code == (1, 2, 2)
    its_peer.send(wire.send(1))
    client.send(b"unharmed")
    assert server.recv(20).data == b"unharmed"
    assert {(each.id, each.error) for each in (cq.wait(20) for _ in range(3))} == {
        (n, None) for n in range(3)
    }
    assert (cq.poll(), sharer.error) == ([], None)
