"""Sends of one FPDU: their order, their checks, and a socket that takes them slowly."""

import errno
import signal
import socket
import threading
import time

import pytest

import iwarp
from iwarp._endpoint.transport import transport
from tests import wire
from tests.peer import wait_until


def test_small_sends_are_counted(rig):
    conn, peer = rig.against_model()
    before = conn.counters
    for msn, data in enumerate([b"", b"abc", bytearray(b"defg")], 1):
        conn.send(data)
        assert peer.next().ulpdu == wire.send(msn, bytes(data))
        peer.send(wire.send(msn, bytes(data)))
        assert conn.recv(20) == iwarp.Message(data)
    after = conn.counters
    assert after.bytes_sent - before.bytes_sent == 24 + 28 + 28
    assert after.bytes_received - before.bytes_received == 24 + 28 + 28
    assert (after.fpdus_sent, after.fpdus_received) == (3, 4)
    assert after.messages_sent["send"] == after.messages_received["send"] == 3


@pytest.mark.parametrize("piece", [1, 7, 29, 1000])
def test_plain_and_other_messages_keep_their_order(rig, piece):
    conn, peer = rig.against_model()
    stream = wire.stream(
        [
            wire.send(1, b"a"),
            wire.send(2, b"b", wire.SEND_SE),
            wire.send(3, b"c"),
            wire.send(4, b"d", last=False),
            wire.send(4, b"e", mo=1),
            wire.send(5, b"f"),
        ]
    )
    before = conn.counters.bytes_received
    for at in range(0, len(stream), piece):
        peer.raw(stream[at : at + piece])
        end = before + min(at + piece, len(stream))
        wait_until(lambda end=end: conn.counters.bytes_received == end)
    buffer = bytearray(4)
    assert [conn.recv(20)[:2] for _ in range(2)] == [(b"a", False), (b"b", True)]
    assert [bytes(buffer[: conn.recv_into(buffer, 20)]) for _ in range(3)] == [b"c", b"de", b"f"]


def damaged(fpdu):
    return fpdu[:-1] + bytes([fpdu[-1] ^ 1])


@pytest.mark.parametrize(
    ("reads", "code"),
    [
        ([damaged(wire.fpdu(wire.send(2, b"x")))], (2, 0, 2)),
        ([wire.fpdu(wire.send(3, b"x"))], (1, 2, 3)),
        ([wire.fpdu(wire.send(2, bytes(9)))], (1, 2, 5)),
        ([wire.fpdu(wire.send(2, b"x", last=False)), wire.fpdu(wire.send(2, b"y"))], (1, 2, 4)),
    ],
    ids=["CRC", "MSN", "too long", "inside a message"],
)
def test_no_check_is_dropped(rig, reads, code):
    conn, peer = rig.against_model(max_message=8)
    for data in [wire.fpdu(wire.send(1, bytes(8))) + reads[0], *reads[1:]]:
        end = conn.counters.bytes_received + len(data)
        peer.raw(data)
        wait_until(lambda end=end: conn.counters.bytes_received == end)
    assert peer.next().code == code
    assert conn.recv(20).data == bytes(8)
    with pytest.raises(iwarp.Terminated):
        conn.recv(20)


def test_a_send_does_not_overtake_work_that_is_waiting(rig):
    conn, peer = rig.against_model()
    conn.post_read(iwarp.RemoteBuffer(1, 0, 1), bytearray(1))
    conn.post_send(b"fenced", fence=True)
    request = peer.next()
    with pytest.raises(iwarp.Timeout, match="before it began"):
        conn.send(b"too soon", timeout=0.01)
    peer.send(request.response(b"!"))
    conn.send(b"later")
    assert [peer.next().ulpdu for _ in range(2)] == [
        wire.send(1, b"fenced"),
        wire.send(2, b"later"),
    ]


class Grudging(socket.socket):
    """Each `send` takes so many octets, or fails with this error, as the script says."""

    script = ()

    def send(self, data, flags=0):
        step, *self.script = self.script or [len(data)]
        if isinstance(step, OSError):
            raise OSError(*step.args)
        return super().send(data[:step], flags)


def initiator_on(sock, api, rig):
    listener = rig.scripted_listener()
    sock.connect(listener.address)
    peer = listener.accept()
    peer.raw(wire.reply() + wire.fpdu(wire.write(1, 0)))
    conn = rig.keep(api.connect(sock=sock, rtr=None))
    peer.startup()
    return conn, sock, peer


@pytest.fixture
def grudging(api, rig):
    return initiator_on(Grudging(), api, rig)


FULL = OSError(errno.EAGAIN, "Try again")


@pytest.mark.parametrize("script", [[FULL], [5], [5, FULL, 1, FULL]], ids=str)
def test_a_send_that_tcp_does_not_take_at_once_goes_once_and_whole(grudging, script):
    conn, sock, peer = grudging
    sock.script, data = script, bytearray(b"first")
    conn.send(data)
    data[:] = b"reused, and longer"
    conn.send(b"second")
    assert [peer.next().ulpdu for _ in range(2)] == [
        wire.send(1, b"first"),
        wire.send(2, b"second"),
    ]
    assert conn.counters.messages_sent["send"] == 2


def test_a_send_that_meets_a_reset_raises(grudging):
    conn, sock, _ = grudging
    sock.script = [OSError(errno.ECONNRESET, "Connection reset by peer")]
    with pytest.raises(iwarp.ConnectionLost, match="reset"):
        conn.send(b"x")


def test_the_loss_of_a_half_taken_send_is_told_once(grudging):
    conn, sock, _ = grudging
    sock.script = [5, OSError(errno.ECONNRESET, "Connection reset by peer")]
    with pytest.raises(iwarp.ConnectionLost):
        conn.send(b"x")
    conn.close()


def test_a_bad_timeout_is_refused_even_where_none_is_needed(rig):
    conn, _ = rig.against_model()
    with pytest.raises(ValueError, match="timeout"):
        conn.send(b"x", timeout=-1)
    assert conn.counters.fpdus_sent == 0


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
def test_a_recv_outlasts_a_signal_handler_that_waits_too(rig):
    conn, peer = rig.against_model()

    def handler(*_):
        with pytest.raises(iwarp.Timeout):
            conn.recv(0.01)
        peer.send(wire.send(1, b"read by the service thread"))
        wait_until(lambda: conn.counters.messages_received["send"])

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        rig.later(lambda: wait_until(lambda: conn._poller._leader) and interrupt())
        assert conn.recv().data == b"read by the service thread"
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
@pytest.mark.parametrize(("busy_poll", "sleeps"), [(0, True), (0.001, True), (60, False)])
def test_busy_polling_lasts_only_as_long_as_was_asked(rig, monkeypatch, busy_poll, sleeps):
    monkeypatch.setattr(transport, "USES_C", False)  # tests/engine has its counterpart
    conn, peer = rig.against_model(busy_poll=busy_poll)
    real, waits = iwarp._blocking.waker.select.poll, []

    class Watched:
        def __init__(self):
            self._poll = real()
            self.register, self.unregister = self._poll.register, self._poll.unregister

        def poll(self, milliseconds):
            waits.append(milliseconds)
            return self._poll.poll(milliseconds)

    monkeypatch.setattr(iwarp._blocking.waker.select, "poll", Watched)
    receiving = rig.later(conn.recv)
    wait_until(lambda: None in waits if sleeps else len(waits) > 100)
    peer.send(wire.send(1, b"x"))
    assert receiving.result().data == b"x"
    assert (0 in waits, None in waits) == (busy_poll > 0, sleeps)


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
def test_a_busy_wait_still_times_out_and_sees_a_close(rig):
    conn, _ = rig.against_model(busy_poll=3600)
    with pytest.raises(iwarp.Timeout):
        conn.recv(0.01)
    receiving = rig.later(conn.recv)
    time.sleep(0.01)
    conn.disconnect(abrupt=True)
    with pytest.raises(iwarp.Closed):
        receiving.result()


@pytest.mark.parametrize("api", ["asyncio"], indirect=True)
def test_asyncio_refuses_busy_polling(api):
    with pytest.raises(ValueError, match="busy_poll"):
        api.Connection(busy_poll=0.001)


class Piecemeal(Grudging):
    """Each read gives one of the pieces, of which a poll knows nothing."""

    pieces = ()

    def recv_into(self, buffer):
        if not self.pieces:
            return super().recv_into(buffer)
        piece, *self.pieces = self.pieces
        buffer[: len(piece)] = piece
        return len(piece)


def test_messages_found_behind_a_reset_keep_their_order(api, rig):
    conn, sock, _ = initiator_on(Piecemeal(), api, rig)
    sock.pieces = [wire.fpdu(wire.send(1, b"a", wire.SEND_SE)), wire.fpdu(wire.send(2, b"b"))]
    sock.script = [OSError(errno.ECONNRESET, "Connection reset by peer")]
    with pytest.raises(iwarp.ConnectionLost):
        conn.send(b"x")
    assert [conn.recv(20).data for _ in range(2)] == [b"a", b"b"]


def test_a_send_does_not_overtake_the_reply(rig):
    listener, sock = rig.scripted_listener(), Grudging()
    sock.connect(listener.address)
    peer = listener.accept()
    peer.raw(wire.request() + wire.fpdu(wire.write(1, 0)))
    sock.send = lambda data, flags: 0 if data[:3] == b"MPA" else Grudging.send(sock, data, flags)
    conn = rig.keep(rig.listen(sock=sock).next_request(20).accept())
    with pytest.raises(iwarp.Timeout, match="before it began"):
        conn.send(b"too soon", timeout=0.01)
    del sock.send
    conn.send(b"later")
    assert (peer.startup(), peer.next().ulpdu) == (wire.reply(), wire.send(1, b"later"))
