"""Nothing is lost to Ctrl-C or a MemoryError, and nothing is kept that should have been let go."""

import gc
import inspect
import itertools
import signal
import sys
import threading
import weakref
from functools import partial

import pytest

import iwarp
from tests import wire
from tests.engine.failing import forked, needs_testcapi, short_of_memory
from tests.fuzz.engines import Play, opening
from tests.peer import wait_until

blocking = pytest.mark.parametrize("api", ["blocking"], indirect=True)
SLEEPS = "poll.poll", "NativeEngine.wait"
RECEIVING = "recv", "recv_into"
TAKERS = *RECEIVING, "wait", "wait_many", "wait_for", "poll"


def taker(name, conn, buffer, timeout):
    """A call that takes what has come. No Python runs around it, where a result could be lost."""
    arguments = {"recv_into": (buffer, timeout), "wait_for": (None, timeout), "poll": ()}
    owner = conn if name in RECEIVING else conn.cq
    return partial(getattr(owner, name), *arguments.get(name, (timeout,)))


def payloads(result, buffer):
    if isinstance(result, int):
        return [bytes(buffer[:result])]
    return [each.data for each in (result if isinstance(result, list) else [result])]


def interrupted(conn, call, point, before_sleep):
    """Raises KeyboardInterrupt at a function's entry or a return from C. Returns None if it did."""
    points = itertools.count()

    def profile(frame, event, function):
        if event == "c_call" and function.__qualname__ in SLEEPS and before_sleep:
            before_sleep.pop()()
        elif event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            pass  # it may be the end of one that was dropped, where no handler runs
        elif event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    gc.disable()  # a finalizer would swallow the exception
    try:
        sys.setprofile(profile)
        return call()
    except KeyboardInterrupt:
        assert not conn._waitq.is_reentrant_call(), "its handler would find the lock held"
        return None
    finally:
        sys.setprofile(None)
        gc.enable()


@blocking
@pytest.mark.parametrize(
    ("name", "when"), [*itertools.product(TAKERS[:-1], ["before", "during"]), ("poll", "before")]
)
def test_ctrl_c_at_any_point_skips_nothing(in_c, rig, name, when):
    options, conn = {} if name in RECEIVING else {"recv_size": 8, "recv_depth": 2}, None
    for point in itertools.count():
        if not conn or conn.error:
            (conn, peer), msns = rig.against_model(**options), itertools.count(1)
        msn, buffer = next(msns), bytearray(8)
        send = [partial(peer.send, wire.send(msn, b"%d" % msn))]
        call = taker(name, conn, buffer, 20)
        if when == "before":
            send.pop()()
            wait_until(lambda conn=conn, msn=msn: conn.counters.messages_received["send"] == msn)
        result = interrupted(conn, call, point, send)
        if result is not None:
            assert payloads(result, buffer) == [b"%d" % msn]
            break
        buffer += b"it is not pinned"
        if conn.error:
            assert not in_c, "Ctrl-C ended a connection of the C engine"
            assert "KeyboardInterrupt" in str(conn.error)
            if when == "during":
                continue
        elif send:
            send.pop()()
        assert payloads(call(), buffer) == [b"%d" % msn]
    assert point > 3


@blocking
@pytest.mark.parametrize("name", ["recv", "wait"])
def test_real_signals_skip_nothing(c_engine, rig, name):
    count, got, interrupts, armed = 20_000, [], 0, []
    options = {"max_unread": 50_000} if name == "recv" else {"recv_size": 8, "recv_depth": count}
    conn, peer = rig.against_model(**options)
    expected, main, done = (
        [b"%d" % n for n in range(count)],
        threading.get_ident(),
        threading.Event(),
    )

    def handler(*_):
        if armed:
            del armed[0]
            raise KeyboardInterrupt

    def pester():
        for start in range(0, count, 50):
            peer.send(*(wire.send(n + 1, expected[n]) for n in range(start, start + 50)))
            signal.pthread_kill(main, signal.SIGURG)
            done.wait(0.0002)

    # The handler stays, as the last signal may come late. By default SIGURG is ignored too.
    signal.signal(signal.SIGURG, handler)
    call = taker(name, conn, None, 20)
    gc.disable()  # a finalizer would swallow the exception
    pestering = rig.later(pester)
    try:
        while len(got) < count:
            try:
                armed += [True]
                got.extend(itertools.islice(iter(call, None), count - len(got)))  # a loop in C
                del armed[:]
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        del armed[:]
        gc.enable()
        done.set()
        pestering.result()
    assert ([each.data for each in got], conn.error) == (expected, None)
    assert interrupts


@pytest.mark.parametrize("name", TAKERS)
@needs_testcapi
@forked
def test_a_memory_error_at_any_point_loses_nothing(in_c, name):
    failed = []
    with Play(opening(*[] if name in RECEIVING else ["ring"]), in_c=in_c) as play:
        for point in range(60):
            buffer, payload = bytearray(1000), b"%3d" % point * 100
            play.peer.sendall(wire.fpdu(wire.send(point + 1, payload), crc=False))
            play.progress()
            call = taker(name, play.conn, buffer, 0)
            try:
                result = short_of_memory(point, call)
            except MemoryError:
                failed.append(point)
                result = call()
            assert (payloads(result, buffer), play.conn.error) == ([payload], None), point
    assert failed
    assert max(failed) < 55, "the last points were not reached"


class Memory(bytearray):
    """It can be weakly referred to."""


def unconnected(memory, rig):
    iwarp.Connection(receives="posted").post_recv(memory)


def shared(memory, rig):
    iwarp.SharedReceiveQueue(iwarp.CompletionQueue()).post_recv(memory)


def in_a_cycle(memory, rig):
    with iwarp.CompletionQueue() as cq:
        (srq := iwarp.SharedReceiveQueue(cq)).post_recv(memory, id=srq)


def once_used(memory, rig, *, takes=True):
    with iwarp.CompletionQueue() as cq, iwarp.listen() as listener:
        srq = iwarp.SharedReceiveQueue(cq)
        for buffer in bytearray(9), memory:
            srq.post_recv(buffer, id=(srq, memory))
        peer = rig.scripted_client(listener, wire.request() + wire.fpdu(wire.send(1)))
        conn = listener.next_request(20).accept(srq=srq, cq=cq)
        wait_until(lambda: conn.counters.messages_received["send"])
        if takes:
            cq.wait(20)
        conn.disconnect(abrupt=True)
        peer.close()


def never_taken(memory, rig):
    once_used(memory, rig, takes=False)


@blocking
@pytest.mark.parametrize("use", [unconnected, shared, in_a_cycle, once_used, never_taken])
def test_the_garbage_collector_sees_posted_receives(in_c, rig, use):
    use(memory := Memory(100), rig)
    alive = weakref.ref(memory)
    del memory
    assert wait_until(lambda: gc.collect() >= 0 and alive() is None)


@blocking
def test_no_buffer_stays_pinned_after_its_call(in_c, rig):
    """With no GIL, a view that another thread drops is not freed at once. So several threads share
    the connection, and each often finishes another's work."""
    client, server = rig.pair({"receives": "posted"})
    remote = server.register(bytearray(64), remote_read=True, remote_write=True).remote

    def call():
        for _ in range(150):
            buffer = bytearray(64)
            client.read(remote, buffer)
            buffer.pop()
            client.write([buffer, buffer[:1]], remote)
            buffer.pop()
            server.post_recv(buffer, id=(id := object()))
            client.send(other := bytearray(8))
            other.pop()
            server.cq.wait_for(id, 20)
            buffer.pop()
            server.post_send(buffer, id=id)
            server.cq.wait_for(id, 20)
            buffer.pop()
            other = bytearray(64)
            assert client.recv_into(other, 20) == 61
            other.pop()

    assert [each.result() for each in [rig.later(call) for _ in range(3)]] == [None] * 3
