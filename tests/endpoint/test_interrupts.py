"""Ctrl-C at every point of a blocking call where Python could run a signal's handler."""

import contextlib
import functools
import gc
import itertools
import sys

import pytest

import iwarp
from iwarp._endpoint.transport import transport
from tests import wire
from tests.peer import wait_until

pytestmark = pytest.mark.parametrize("api", ["blocking"], indirect=True)

SLEEPS = "poll.poll", "NativeEngine.wait"
REMOTE = iwarp.RemoteBuffer(1, 0, 1)


def interrupt(call, point, before_sleep):
    """Whether the call got that far. The points are function entries and the returns from C."""
    points = itertools.count()

    def profile(frame, event, function):
        if event == "c_call" and function.__qualname__ in SLEEPS and before_sleep:
            before_sleep.pop()()
        elif event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    gc.disable()  # a finalizer would swallow the exception
    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def receiving(conn, peer, buffer):
    return functools.partial(conn.recv_into, buffer, 20), [lambda: peer.send(wire.send(1, b"x"))]


def resuming(conn, peer, buffer):
    peer.send(wire.send(1, bytes(2000)))
    wait_until(lambda: conn._transport.engine.paused)
    return conn.recv, []


def sending(conn, peer, buffer):
    return lambda: conn.send(buffer), []


def posting(conn, peer, buffer):
    conn.cq.poll()
    return lambda: conn.post_write(b"x", REMOTE), []


def reading(conn, peer, buffer):
    return lambda: conn.read(REMOTE, buffer), [lambda: peer.send(peer.next().response(b"x"))]


@pytest.mark.parametrize("prepare", [receiving, resuming, sending, posting, reading])
def test_the_connection_has_ended_or_works_as_before(rig, monkeypatch, prepare):
    monkeypatch.setattr(transport, "_PROBE_INTERVAL", 0.01)
    for point in itertools.count():
        (conn, peer), buffer = rig.against_model(max_unread=2000), bytearray(1)
        call, before_sleep = prepare(conn, peer, buffer)
        due = 1 + (prepare is resuming)
        if not interrupt(call, point, before_sleep):
            break
        buffer += b"it is not pinned"
        if conn.error:
            assert not transport.USES_C, "Ctrl-C ended a connection of the C engine"
            assert "KeyboardInterrupt" in str(conn.error)
            with contextlib.suppress(ConnectionResetError):
                peer.until_end()
        else:
            has_sent = prepare is receiving and not before_sleep
            peer.send(wire.send(due + has_sent, b"after"))
            if has_sent or prepare is resuming:  # the call did not return it, so it is still there
                assert conn.recv(20).data in (b"x", bytes(2000))
            assert conn.recv(20).data == b"after"
            peer.send(wire.read_request(1, 1, 0, 0))  # which only the service thread can answer
            while peer.next().opcode != wire.READ_RESPONSE:
                pass
        conn.disconnect(abrupt=True)
        peer.close()
    assert point > 5
