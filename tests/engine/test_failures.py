"""What the C engine does when an allocation or a system call fails, or a copy is slow."""

import _imp
import contextlib
import errno
import importlib.util
import itertools
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import iwarp
from iwarp import Completion, rdmap
from iwarp._blocking.service import service
from iwarp._endpoint.engine.native import NativeEngine
from iwarp._endpoint.queues.cq import BaseCompletionQueue
from iwarp._endpoint.queues.rq import posted_receive
from iwarp._endpoint.transport import transport
from iwarp.accel._backend import native
from tests import wire
from tests.endpoint import fronts
from tests.endpoint.rig import Rig
from tests.engine.failing import (
    Plan,
    failing,
    forked,
    held_up,
    instrumented,
    needs_testcapi,
    persist,
    short_of_memory,
)
from tests.fuzz import fakes
from tests.fuzz.engines import ALL, Play, check, opening, script
from tests.peer import wait_until

pytestmark = pytest.mark.usefixtures("c_engine")
blocking = pytest.mark.parametrize("api", ["blocking"], indirect=True)

SENDS = (
    *("send in pieces", "invalidating send", "solicited invalidating send", "immediate data"),
    "deliver",
)
WORK = (
    *("fenced scattered post_read", "post_fetch_add", "gathered post_write", "read elsewhere"),
    *("atomic elsewhere", *["answer"] * 4, "call send", "read", "fetch_add", "cancel", "answer"),
)
SCRIPTS = {
    "work": opening("crc", rtr="read") + script("answer", *WORK, "post_read", "disconnect", "fin"),
    "recv": opening() + script(*SENDS, "recv", "recv_into", "recv_into elsewhere", "recv"),
    "loans": opening(cuts=b"\x7f\x7f\x7f")
    + script("recv_into elsewhere", "send", "send in pieces", "deliver most", "recv")
    + script("end of recv_into", "recv", "cramped recv_into elsewhere", "long send", "recv")
    + script("end of recv_into", "recv_into elsewhere", "send", "send", "end of recv_into"),
    "posted": opening("posted")
    + script("scattered post_recv", "batch with a receive", *["post_recv"] * 3, *SENDS),
    "ring": opening("ring", "responder", "early") + script(*SENDS),
    "stalled": opening() + script("stall", "send elsewhere", "read", "register again", "unstall"),
    "refused": opening("crc") + script("post_read", "read elsewhere") + bytes([2, 8, 0, 0, 8]),
}

# Python's allocations


def persistent_engine(failures):
    """A C engine that is given each call again and again, with its next allocation failing."""

    def again(name):
        return lambda self, *given: persist(
            getattr(NativeEngine, name), self, *given, failures=failures
        )

    class Persistent(NativeEngine):
        __slots__ = ()
        take_news, refusal, counts, detach, drain, flush, stop = map(
            again, ["take_news", "refusal", "counts", "detach", "drain", "flush", "stop"]
        )

        def __new__(cls, *parts):
            self = persist(super().__new__, cls, *parts[:-1], int, failures=failures)
            self.on_news = parts[-1]
            return self

        def _accept(self, call, works, is_accepted):
            """A request that is refused has lost its views, as a caller's would be dropped."""
            views, on_news, self.on_news = [work.buffers for work in works], self.on_news, int
            for point in itertools.count():
                for work, buffers in zip(works, views, strict=True):
                    work.buffers = buffers
                try:
                    short_of_memory(point, call)
                    break
                except MemoryError:
                    failures.append(point)
                    if is_accepted():
                        break
            self.on_news = on_news
            on_news()

        def take(self, taken, *rest):
            self._accept(partial(super().take, taken, *rest), [], lambda: taken)

        def perform(self, work, deadline):
            def is_done():
                self.take_news()
                return work.done

            self._accept(partial(super().perform, work, deadline), [work], is_done)

        def post(self, sends, *receives):
            cq, works = self._resources.send_cq, [*sends, *itertools.chain(*receives)]
            before = cq.reserved
            self._accept(
                partial(super().post, sends, *receives), works, lambda: cq.reserved > before
            )

    return Persistent


@pytest.mark.parametrize("name", SCRIPTS)
@needs_testcapi
@forked
def test_a_call_that_raises_memory_error_can_be_made_again(name):
    """And then all is as it is on Python's engine, where nothing failed."""

    def poll(cq):
        persist(cq._channel.completions.take, taken := [], 99, failures=failures)
        return taken

    failures = []
    with fakes.changed(
        (transport, "NativeEngine", persistent_engine(failures)),
        (BaseCompletionQueue, "poll", poll),
    ):
        check(SCRIPTS[name], post_after_the_end)
    assert len(failures) > 20


def post_after_the_end(play):
    play.deliver()
    play.attempt(play.conn.post_recv, [play.guarded(1)] * 5)
    for end in partial(play.conn.disconnect, abrupt=True), int:
        play.attempt(play.conn.post_send, (play.guarded(1),) * 5)
        end()


@needs_testcapi
@forked
def test_an_import_that_runs_out_of_memory_can_be_tried_again():
    failures = []
    for point in range(400):
        module = importlib.util.module_from_spec(native.__spec__)
        try:
            short_of_memory(point, _imp.exec_dynamic, module)
        except MemoryError:
            failures.append(point)
    assert 0 < max(failures) < 390
    assert (module.Budget(7).left, module.next_reported()) == (7, None)


@needs_testcapi
@forked
def test_the_queues_lose_nothing_to_a_memory_error():
    failures, buffer = [], bytearray(300)
    again = partial(persist, failures=failures)
    cq = again(native.Completions, 300, Completion)
    rq, ring = (
        again(native.Receives, cq, 1, make) for make in (None, partial(rdmap.Receive, limit=300))
    )
    again(lambda: rq.post([posted_receive([buffer, buffer], "id")]))
    receive = again(rq.take)
    assert (receive.context, list(map(len, receive.buffers)), rq.take()) == ("id", [300] * 2, None)
    assert (again(ring.take).limit, ring.take()) == (300, None)
    again(cq.push, Completion("pushed", "recv", None))
    again(cq.insert, Completion("inserted", "recv", None), True)
    assert (again(cq.ids), cq.reserved) == (["inserted", "pushed"], 2)
    assert again(native.Budget, 300).left == 300
    region = again(native.register, 1, 0, 7, 1, 1, 1, 0, buffer)
    del region, receive
    buffer.clear()
    assert len(failures) > 10


# The C's own allocations


def messages(play):
    found = [facts[0] for facts in play.trace if isinstance(facts[0], iwarp.Message | bytearray)]
    lent = [facts[1] for facts in play.trace if facts[0] in (bytes, memoryview)]
    return found, lent


@instrumented
@pytest.mark.parametrize("count", [1, 1 << 30], ids=["once", "for good"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_failed_malloc_is_raised_or_ends_the_connection_or_changes_nothing(name, count):
    """Each play also checks that all work completes, and that what it sends is sound."""
    reference = check(SCRIPTS[name])
    for skipped in itertools.count():
        with (
            Play(SCRIPTS[name], in_c=True) as play,
            failing("memory", errno.ENOMEM, skipped=skipped, count=count) as plan,
        ):
            try:
                play.follow_script()
                play.deliver()
            except MemoryError:  # in the event loop, which tries again
                assert play.conn.error
        if not plan.reached:
            break
        is_told = any("MemoryError" in str(facts) for facts in play.trace)
        assert is_told or play.output == reference.output, skipped
        assert is_told or messages(play) == messages(reference), skipped
        if "MemoryError" in str(play.conn.error):
            assert isinstance(play.conn.error, iwarp.ConnectionLost)
    assert skipped > 2


@instrumented
@pytest.mark.parametrize("flags", [[], ["responder", "early"]])
def test_a_failed_malloc_during_set_up_ends_the_connection(monkeypatch, flags):
    def open_then_fail(self, *arguments, open=transport.Transport.open):
        stream = open(self, *arguments)
        plan.set(0, 1, errno.ENOMEM)
        return stream

    plan = Plan("memory")
    monkeypatch.setattr(transport.Transport, "open", open_then_fail)
    monkeypatch.setattr("tests.fuzz.hostile.Listener.segments", lambda *_: ())
    with Play(opening(*flags, rtr="write"), in_c=True) as play:
        assert str(play.conn.error) == "the connection was broken off by MemoryError"


@instrumented
@pytest.mark.parametrize("action", [Play.progress, Play.write])
def test_a_thread_that_cannot_have_its_buffer_ends_the_connection(action):
    with Play(opening(), in_c=True) as play, ThreadPoolExecutor(1) as new_thread:
        with failing("memory", errno.ENOMEM, skipped=action is Play.write):
            new_thread.submit(play.attempt, action, play).result()
        assert str(play.conn.error) == "the connection was broken off by MemoryError"
        assert (play.transport.sock, play.sent) == (None, [])


@instrumented
def test_a_failed_malloc_leaves_what_it_was_for_undone():
    cq, buffer = native.Completions(1, Completion), bytearray(8)
    for skipped in range(2):
        with failing("memory", errno.ENOMEM, skipped=skipped, count=1), pytest.raises(MemoryError):
            iwarp.ProtectionDomain().register(buffer)
    with failing("memory", errno.ENOMEM), pytest.raises(MemoryError):
        cq.insert(Completion(1, "recv", None), True)
    assert (cq.count, cq.reserved) == (0, 0)


@instrumented
def test_work_that_cannot_be_copied_keeps_its_buffers_and_goes_on():
    with Play(opening() + script("stall"), in_c=True) as play:
        play.follow_script()
        play.engine.perform(work := rdmap.Send(buffer := bytearray(b"kept")), 0)
        with failing("memory", errno.ENOMEM), pytest.raises(MemoryError):
            play.engine.detach(work)
        with pytest.raises(BufferError):
            buffer.clear()
    assert (play.sent[-1].payload, work.done, work.error) == (b"kept", True, None)


@instrumented
def test_a_send_that_cannot_leave_a_callers_buffer_ends_the_connection():
    with Play(opening(), in_c=True) as play:
        play.engine.take([], 0, view := memoryview(bytearray(8)))
        play.say(wire.send(1, b"lost"), wire.send(2, b"next"))
        with failing("memory", errno.ENOMEM), pytest.raises(SystemError):
            play.engine.take(None, 0, view)  # which cannot be given the message
        play.transport.attend()
        with pytest.raises(iwarp.ConnectionLost, match="MemoryError"):
            play.conn.recv(0)


# System calls


def is_served(conn, peer, msn=1):
    """Whether the progress thread does it. Whoever does, the peer's Read is answered."""
    peer.send(wire.read_request(msn, 1, 0, 0))
    assert peer.next().opcode == wire.READ_RESPONSE
    return conn._transport.engine.served


@contextlib.contextmanager
def rig_of_its_own():
    with contextlib.ExitStack() as stack:
        yield Rig(fronts.Blocking(), stack)


@contextlib.contextmanager
def no_more_descriptors(spare):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 512), limits[1]))
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(2))
    for _ in range(spare):
        os.close(taken.pop())
    try:
        yield
    finally:
        for fd in taken:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def check_thread_starts_later(shortage):
    with rig_of_its_own() as rig:
        peer = rig.scripted_client(listener := rig.listen())
        request = listener.next_request(20)
        with shortage:
            conn = rig.keep(request.accept())
        peer.startup()
        assert not is_served(conn, peer)
        assert is_served(*rig.against_model())
        assert native.start_thread() == native.start_thread()


@pytest.mark.parametrize("spare", range(3))
@forked
def test_a_shortage_of_descriptors_does_not_turn_the_progress_thread_off_for_good(spare):
    check_thread_starts_later(no_more_descriptors(spare))


@instrumented
@pytest.mark.parametrize("call", ["epoll_ctl", "pthread_create"])
@forked
def test_nor_does_any_other_failure(call):
    check_thread_starts_later(failing(call, errno.ENOMEM))


@instrumented
@blocking
def test_the_service_watches_a_socket_that_the_progress_thread_has_no_room_for(rig):
    served, its_peer = rig.against_model()
    with failing("epoll_ctl", errno.ENOSPC):
        conn, peer = rig.against_model()
        assert not is_served(conn, peer)
        with pytest.raises(iwarp.Timeout):
            conn.recv(0.001)
        assert not is_served(conn, peer, 2)
    assert is_served(served, its_peer)


@instrumented
@blocking
@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("setsockopt", errno.EINVAL),
        ("ioctl", errno.EINVAL),
        ("recv", errno.EINTR),
        ("poll", errno.EINTR),
    ],
)
def test_a_wait_survives_a_call_that_fails(rig, call, code):
    conn, peer = rig.against_model()
    with failing(call, code, count=1) as plan:
        receiving = rig.later(conn.recv, 20)
        wait_until(lambda: plan.reached)
    peer.send(wire.send(1, b"still"))
    assert receiving.result().data == b"still"


@instrumented
@blocking
def test_a_sockets_error_is_the_connections(rig):
    conn, peer = rig.against_model()
    with failing("recv", errno.EHOSTUNREACH):
        peer.send(wire.send(1))
        with pytest.raises(iwarp.ConnectionLost, match="TCP failed: no route to host"):
            conn.recv(20)


# A copy that takes its time


@instrumented
@blocking
def test_only_its_own_region_waits_for_a_copy(rig):
    (conn, peer), (other, _) = rig.against_model(), rig.against_model(receives="posted")
    region, yields = conn.register(memory := bytearray(4), **ALL), Plan("sched_yield")
    with held_up("place") as copy:
        peer.send(wire.write(region.stag, 0, b"slow"))
        wait_until(lambda: copy.reached)
        for each in conn, other:
            each.register(bytearray(4), **ALL).close()
        other.post_recv(bytearray(4))
        closing = rig.later(region.close)
        wait_until(lambda: yields.reached > 100)
        assert not closing.done()  # to read the memory here would be a race with the copy
    closing.result()
    assert memory == b"slow"


@instrumented
@blocking
def test_callers_that_find_the_engine_busy_take_their_turns(rig):
    conn, peer = rig.against_model()
    stag = conn.register(bytearray(4), **ALL).stag
    engine, entered = conn._transport.engine, []

    def enter(call, *arguments):
        entered.append(threading.get_ident())
        return call(*arguments)

    with held_up("place") as copy:
        peer.send(wire.write(stag, 0, b"slow"), wire.send(1, b"next"))
        wait_until(lambda: copy.reached)
        calls = [rig.later(enter, conn.send, b"%d" % n) for n in range(3)]
        calls.append(rig.later(enter, engine.counts, True))
        wait_until(lambda: len(entered) == 4)
        assert not any(call.done() for call in calls)
    assert sorted(peer.next().payload for _ in range(3)) == [b"0", b"1", b"2"]
    assert conn.recv(20).data == b"next"


@instrumented
@blocking
def test_input_is_not_forgotten_while_a_caller_has_the_engine(rig):
    (conn, peer), yields = rig.against_model(), Plan("sched_yield")
    with held_up("recv") as read:
        reading = rig.later(conn._transport.engine.progress, True)
        wait_until(lambda: read.reached)
        peer.send(wire.read_request(1, 1, 0, 0))
        wait_until(lambda: yields.reached)  # the progress thread has found the lock taken
    reading.result()
    assert peer.next().opcode == wire.READ_RESPONSE


@instrumented
@blocking
@pytest.mark.parametrize(
    ("completions", "sizes", "meanwhile", "waits"),
    [
        (3, [1], None, True),
        (3, [1, 1, 1], None, False),
        (3, [20_000], None, False),
        (20, [1] * 17, None, False),
        (3, [1], "hand_back", False),
        (3, [1], "recv", False),
    ],
)
def test_a_small_read_may_wait_for_others_but_goes_with_no_further_call(
    rig, completions, sizes, meanwhile, waits
):
    (conn, peer), (other, its_peer) = rig.against_model(), rig.against_model()
    remote, engine = iwarp.RemoteBuffer(1, 0, 1 << 20), conn._transport.engine
    with held_up("place") as copy:  # so that the progress thread cannot end the caller's lease
        its_peer.send(wire.write(other.register(bytearray(1), **ALL).stag, 0, b"x"))
        wait_until(lambda: copy.reached)
        conn.cq.poll()
        for _ in range(completions):
            conn.post_write(b"", remote)
        if meanwhile == "hand_back":
            engine.hand_back()
        elif meanwhile == "recv":
            sleeps = Plan("poll")
            rig.later(conn.recv)
            wait_until(lambda: sleeps.reached)
        with conn.batch() as batch:
            for size in sizes:
                batch.post_read(remote[:size], bytearray(size))
        assert (conn.counters.messages_sent["read_request"] == 0) == waits
    assert peer.next().opcode == wire.READ_REQUEST


@instrumented
@blocking
def test_a_connection_that_ends_leaves_the_others_leases_alone(rig):
    (slow, its_peer), *pairs = (rig.against_model() for _ in range(4))
    with held_up("place") as copy:  # so that the progress thread cannot end the leases
        its_peer.send(wire.write(slow.register(bytearray(1), **ALL).stag, 0, b"x"))
        wait_until(lambda: copy.reached)
        for conn, _ in pairs:
            conn.cq.poll()
        pairs.pop(1)[0].disconnect(abrupt=True)
    assert all(is_served(*pair) for pair in pairs)


@blocking
def test_a_connection_that_ends_leaves_the_others_reports_alone(rig):
    pairs, busy, resume = (
        [rig.against_model() for _ in range(4)],
        threading.Event(),
        threading.Event(),
    )
    service().call_soon(lambda: busy.set() or resume.wait(20))
    busy.wait(20)
    try:
        for conn, peer in pairs:
            peer.send(wire.send(9))
            wait_until(lambda conn=conn: conn._transport.engine.halted)
            assert conn.counters.fpdus_sent == 0
        for conn, _ in pairs[3], pairs[1]:
            conn.disconnect(abrupt=True)
    finally:
        resume.set()
    assert [peer.next().code for _, peer in (pairs[0], pairs[2])] == [(1, 2, 3)] * 2
