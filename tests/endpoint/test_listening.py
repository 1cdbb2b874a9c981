"""The responder's set-up, mostly against scripted initiators."""

import errno
import socket
import time

import pytest

import iwarp
import iwarp._log as log
from iwarp._endpoint.cm import rejects
from tests import wire
from tests.peer import wait_until
from tests.wire import C, R, S, block


def is_rejected(peer):
    return peer.startup()[16] & R and peer.until_end() == []


@pytest.mark.rfc(6581, "9.1")
def test_a_request_shows_what_the_peer_sent(rig):
    listener = rig.listen()
    peer = rig.scripted_client(listener, wire.request(data=block(3, 4, "read") + b"mine"))
    request = listener.next_request(20)
    assert (request.peer, request.private_data) == (peer.sock.getsockname(), b"mine")
    assert (request.revision, request.ird, request.ord) == (2, 3, 4)
    request.reject()
    with pytest.raises(ValueError, match="already been rejected"):
        request.accept()
    with pytest.raises(iwarp.Timeout):
        listener.next_request(0)


@pytest.mark.rfc(5044, "7.1.2")
@pytest.mark.rfc(6581, "9.1")
def test_a_rejection_reaches_the_initiator(api, rig):
    listener = rig.listen(private_data=b"only for those accepted")
    rig.later(lambda: listener.next_request(20).reject(b"why", ord=99))
    with pytest.raises(iwarp.Rejected, match="b'why'") as caught:
        api.connect(*listener.address)
    assert (caught.value.private_data, caught.value.ird, caught.value.ord) == (b"why", 16, 99)


def test_options_belong_to_a_connection(rig):
    listener = rig.listen(crc=False, ird=5)
    old = rig.connect_to(listener, revision=1, crc=True)
    new = rig.connect_to(listener, {"ird": 2}, crc=False, rtr=["read"])
    for (client, server), expected in ((old, (1, True, None, 5)), (new, (2, False, "read", 2))):
        client.send(b"x")
        agreed = server.negotiated
        assert (agreed.revision, agreed.crc, agreed.rtr, agreed.ird) == expected
        assert server.recv(20).data == b"x"


@pytest.mark.rfc(6581, "10")
def test_a_revision_1_listener_resets(rig):
    with pytest.raises(ConnectionResetError):
        rig.scripted_client(rig.listen(revision=1)).startup()


def test_our_initiator_falls_back_and_the_responder_may_still_speak_first(rig):
    client, server = rig.connect_to(rig.listen(revision=1))
    server.send(b"first")
    assert (client.negotiated.fell_back, client.recv(20).data) == (True, b"first")


@pytest.mark.rfc(5044, "7.1.2", "8")
@pytest.mark.parametrize(
    "nonsense",
    [b"GET / HTTP/1.1\r\n\r\n", wire.reply(), wire.request(C, 3), wire.request(C, 1, bytes(513))],
    ids=["HTTP", "a reply", "revision 3", "private data"],
)
def test_a_malformed_request_is_closed_with_no_reply(rig, caplog, nonsense):
    """RFC 5044 section 7.1.2, rule 2"""
    listener = rig.listen()
    assert rig.scripted_client(listener, nonsense).until_end() == []
    assert "dropped" in caplog.text
    assert rig.connect_to(listener)[0].error is None


def test_slow_and_silent_clients_hold_nobody_up(rig):
    listener = rig.listen(timeout=None)
    slow = [rig.scripted_client(listener, wire.request()[:cut]) for cut in range(20)]
    rig.scripted_client(listener, wire.request(data=block(rtr="write")))  # and it sends no RTR
    rig.keep(listener.next_request(20).accept()).post_send(b"hello")
    assert rig.connect_to(listener)[0].error is None
    slow[7].raw(wire.request()[7:])
    assert rig.keep(listener.next_request(20).accept()).peer == slow[7].sock.getsockname()


@pytest.mark.rfc(5044, "7.1.2")
def test_a_client_that_sends_no_request_is_dropped(rig):
    assert rig.scripted_client(rig.listen(timeout=0.05), b"MPA").until_end() == []


def test_an_rtr_that_never_comes(rig):
    listener = rig.listen()
    peer = rig.scripted_client(listener, wire.request(data=block(rtr="read")))
    conn = rig.keep(listener.next_request(20).accept(timeout=0.05))
    peer.startup()
    assert [segment.code for segment in peer.until_end()] == [(2, 0, 5)]
    with pytest.raises(iwarp.Timeout, match="no RTR"):
        conn.recv(20)


@pytest.mark.rfc(6581, "8")
@pytest.mark.parametrize("code", [5, 6, 7])
def test_the_initiators_set_up_terminates(rig, code):
    conn, peer = rig.against_model(silent=True)
    peer.send(wire.terminate(f"200{code}0000"))
    with pytest.raises(iwarp.Terminated, match=rf"\(2/0/{code}\)$"):
        conn.recv(20)


def test_a_request_that_nobody_answers_is_rejected(rig):
    listener = rig.listen(timeout=0.3)
    taken = rig.scripted_client(listener)
    request = listener.next_request(20)
    assert is_rejected(rig.scripted_client(listener))
    assert is_rejected(taken)
    with pytest.raises(iwarp.Timeout, match=r"no answer within 0\.3 s"):
        request.accept()
    with pytest.raises(iwarp.Timeout, match="no request"):
        listener.next_request(0)


@pytest.mark.parametrize(
    "options", [{"private_data": bytes(509)}, {"ird": -1}, {"revision": 1}], ids=list
)
def test_an_accept_that_fails_rejects(rig, options):
    listener = rig.listen(timeout=None)
    peer = rig.scripted_client(listener)
    with pytest.raises(ValueError, match=r"509|ird|revision 2 reply"):
        listener.next_request(20).accept(**options)
    assert is_rejected(peer)


def test_after_a_failed_accept_another_answer_may_follow_at_once(rig):
    listener = rig.listen()
    peer = rig.scripted_client(listener)
    request = listener.next_request(20)
    with pytest.raises(TypeError):
        request.accept(private_data="text")
    request.reject(b"sorry")
    assert peer.startup() == wire.reply(C | R | S, 2, block() + b"sorry")


def test_the_backlog_bounds_waiting_requests_and_half_open_clients(rig):
    listener = rig.listen(backlog=2)
    silent = [rig.scripted_client(listener, b"") for _ in range(3)]
    assert silent[0].until_end() == []
    for peer in silent[1:]:
        peer.raw(wire.request())
    wait_until(lambda: len(listener._requests._untaken) == 2)
    assert is_rejected(rig.scripted_client(listener))


def test_closing_a_listener(rig):
    listener = rig.listen()
    first = rig.scripted_client(listener)
    request = listener.next_request(20)
    second = rig.scripted_client(listener)
    wait_until(lambda: listener._requests._untaken)
    for _ in range(2):
        listener.close()
    assert is_rejected(second)
    rig.keep(request.accept())  # one that was taken is still the application's to answer
    assert not first.startup()[16] & R
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(listener.address)
    assert rig.listen(*listener.address).address == listener.address


def test_closing_wakes_those_who_wait_for_a_request(rig):
    listener = rig.listen()
    waiting = rig.later(list, listener)
    listener.close()
    assert waiting.result() == []


def test_a_port_in_use(api, rig):
    host, port = rig.listen().address
    with pytest.raises(iwarp.ListenError) as caught:
        api.listen(host, port)
    assert str(caught.value) == f"cannot listen on 127.0.0.1:{port}: address already in use"
    assert caught.value.errno == errno.EADDRINUSE


def test_a_connected_socket_that_is_no_initiator(rig):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"GET / HTTP/1.1\r\n")
        with pytest.raises(iwarp.ProtocolError, match="HTTP"):
            rig.listen(sock=ours).next_request(20)


@pytest.mark.rfc(5044, "7.1.2")
def test_a_rejected_client_may_close_first(rig, monkeypatch):
    """The tolerance `lingering-rejection`"""
    monkeypatch.setattr(rejects, "LINGERING_REJECTION", 3600)
    listener = rig.listen()
    peer = rig.scripted_client(listener)
    listener.next_request(20).reject(b"why")
    assert peer.startup().endswith(b"why")
    assert peer.during(0.05) == []  # a FIN would raise
    peer.sock.shutdown(socket.SHUT_WR)
    assert peer.until_end() == []


def test_a_rejected_client_that_stays_is_closed_all_the_same(rig):
    listener = rig.listen()
    peer = rig.scripted_client(listener)
    listener.next_request(20).reject()
    assert is_rejected(peer)


@pytest.mark.parametrize("answer", ["accept", "reject"])
@pytest.mark.parametrize(
    ("flags", "revision", "size", "refused"),
    [
        (C | S, 2, 252, False),
        (C | S, 2, 253, True),
        (C, 1, 256, False),
        (C, 1, 257, True),
        (C | wire.M, 1, 512, False),
    ],
)
def test_a_reply_that_would_crash_siw_is_refused(rig, answer, flags, revision, size, refused):
    """The tolerance `large-reply`"""
    listener = rig.listen()
    peer = rig.scripted_client(listener, wire.request(flags, revision))
    give = getattr(listener.next_request(20), answer)
    if refused:
        with pytest.raises(ValueError, match=f"{size} octets.*siw.*large_reply=True"):
            give(private_data=b"x" * size)
    if conn := give(private_data=bytes(size), **{"large_reply": True} if refused else {}):
        rig.keep(conn)
    assert peer.startup().endswith(bytes(size))
    peer.close()


@pytest.mark.parametrize("leave", ["reject", "close", "reset"])
def test_a_client_holds_a_place_from_its_request_until_its_socket_closes(api, rig, leave):
    listener = rig.listen(max_connections=1)
    peer = rig.scripted_client(listener)
    request = listener.next_request(20)
    assert is_rejected(rig.scripted_client(listener))
    if leave == "reject":
        request.reject()
    else:
        rig.keep(api.Connection().accept(request))
        assert is_rejected(rig.scripted_client(listener))
        peer.startup()
        getattr(peer, leave)()
        wait_until(lambda: not listener._requests._shared.present)
    assert rig.connect_to(listener)[0].error is None


def test_warnings_about_clients_are_rationed(rig, caplog, monkeypatch):
    monkeypatch.setattr(log, "_LINES", 2)
    listener = rig.listen()
    for _ in range(2):
        rig.scripted_client(listener, b"GET / HTTP/1.1\r\n").until_end()
        peer = rig.scripted_client(listener, wire.request() + wire.fpdu(wire.send(9)))
        rig.keep(listener.next_request(20).accept())
        peer.startup()
        peer.until_end()
    monkeypatch.setattr(log, "now", lambda: time.monotonic() + 60)
    rig.scripted_client(listener, b"GET / HTTP/1.1\r\n").until_end()
    words = ["dropped", "ended", "leaving out further", "2 warnings about clients", "dropped"]
    assert all(word in line for word, line in zip(words, caplog.messages, strict=True))


@pytest.mark.parametrize(
    ("offered", "needed", "stated"),
    [
        ("write read", None, 2),
        ("write read", 99, 2),
        ("read", 1, 1),
        ("send write read", None, 2),
        ("send write read", 99, 99),
    ],
)
def test_a_rejection_has_no_ord_that_irdma_would_reset(rig, offered, needed, stated):
    """The tolerance `rejection-ord`"""
    listener = rig.listen()
    peer = rig.scripted_client(listener, wire.request(data=wire.block(2, 2, offered)))
    listener.next_request(20).reject(ord=needed)
    reply = peer.startup()
    peer.close()
    assert (bool(reply[16] & wire.R), int.from_bytes(reply[22:24]) & 0x3FFF) == (True, stated)


def test_nor_has_one_that_the_listener_makes(rig):
    ours, theirs = socket.socketpair()
    theirs.sendall(wire.request(data=wire.block(2, 2, "write read")))
    rig.listen(sock=ours, timeout=0.01)
    with theirs:
        reply = theirs.recv(4096)
    assert (bool(reply[16] & wire.R), int.from_bytes(reply[22:24]) & 0x3FFF) == (True, 2)
