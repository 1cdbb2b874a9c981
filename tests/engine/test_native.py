"""The C engine's own calls: what they refuse, and that they let go of what they are given."""

import gc
import socket
import sys
import tracemalloc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest

from iwarp import Completion, rdmap
from iwarp._endpoint.queues.rq import posted_receive
from iwarp.accel._backend import native
from tests import wire
from tests.fuzz.engines import ALL, REMOTE, Play, opening
from tests.peer import wait_until

pytestmark = pytest.mark.usefixtures("c_engine")
REFUSALS = TypeError, ValueError, BufferError, AttributeError, OverflowError


def terms(**changes):
    cq = native.Completions(9, Completion)
    numbers = "ord", "ird", "inbound_limit", "domain", "stream", "send_depth", "max_message"
    return {
        **dict.fromkeys([*numbers, "max_unread", "overhead", "free_octets"], 9),
        **dict.fromkeys(["crc", "markers_in", "markers_out", "busy_poll", "paced"], 0),
        **{"fd": -1, "emss": 1460, "mulpdu": 128, "send_cq": cq, "recv_cq": cq},
        **{"receives": None, "budget": None, **changes},
    }


def changed(work, **fields):
    vars(work).update(fields)
    return work


def lacking(work, name):
    fields = {each: getattr(work, each) for each in dir(work) if each != name and each[0] != "_"}
    return type("Lacking", (), fields)()


def unsound_requests(buffer):
    def send(**fields):
        return changed(rdmap.Send(buffer), **fields)

    yield None
    yield from (send(opcode=opcode) for opcode in (wire.READ_RESPONSE, wire.TERMINATE, 11, -1))
    yield from (send(length=length) for length in (3, 5, 1 << 32, "4"))
    yield from (send(buffers=each) for each in (buffer, None, [memoryview(buffer), buffer]))
    yield send(buffers=memoryview(buffer)[::2])
    yield from (lacking(send(), name) for name in ("fence", "buffers"))
    yield changed(rdmap.Read(REMOTE[:4]), buffers=b"read")
    yield changed(rdmap.Read(REMOTE[:5]), buffers=memoryview(buffer))
    yield lacking(rdmap.FetchAdd(REMOTE, 1), "request")
    for operands in None, SimpleNamespace(pack=bytes):
        yield changed(rdmap.FetchAdd(REMOTE, 1), request=operands)


def assert_refused(call, *arguments, **keywords):
    with pytest.raises(REFUSALS):
        call(*arguments, **keywords)


def test_unsound_work_is_refused_and_nothing_is_kept():
    buffer, context = bytearray(4), object()
    references = sys.getrefcount(context)
    with Play(opening("posted"), in_c=True) as play:
        engine, receives = play.engine, play.transport.resources.receives

        def sound():
            return changed(rdmap.Send(buffer), context=context)

        for request in unsound_requests(buffer):
            assert_refused(engine.perform, request, 0)
        for request in unsound_requests(buffer):
            assert_refused(engine.post, [sound(), request])
        assert_refused(engine.post, [lacking(sound(), "context")])
        for request in None, changed(posted_receive(buffer, context), buffers=b"read-only"):
            assert_refused(engine.post, [sound()], [posted_receive(buffer, context), request])
            assert_refused(receives.post, [posted_receive(buffer, context), request])
        assert (engine.posted, receives.count, play.transport.resources.send_cq.reserved) == (
            0,
            0,
            0,
        )
    del request
    gc.collect()
    assert (play.sent, sys.getrefcount(context)) == ([], references)
    buffer.clear()


def test_unsound_arguments_are_refused():
    engine, cq = native.Engine(**terms()), native.Completions(1, Completion)
    for call in (
        *(native.Engine, native.Completions, native.Receives, native.Budget, native.register),
        *(native.compare_swap, native.Budget(1).charge),
        *(engine.start, engine.perform, engine.post, engine.take, engine.poll, engine.wait),
        *(engine.fail, engine.widen, engine.allow, engine.limit_first_flight, engine.stop),
        *(cq.take, cq.push, cq.insert, cq.reserve, cq.unreserve),
    ):
        assert_refused(call)
    for call in (
        *(native.deregister, native.is_valid, engine.post, engine.post_empty),
        *(engine.await_initiator, cq.signal, cq.push, partial(engine.take, [], 0)),
    ):
        assert_refused(call, object())
    for change in {"receives": 1}, {"budget": 1}, {"mulpdu": 127}:
        assert_refused(native.Engine, **terms(**change))
    for ring in int, partial(int, "x"), partial(rdmap.Receive, limit=-1):
        assert_refused(native.Receives, cq, 1, ring)
    assert_refused(engine.post_empty, wire.TERMINATE)
    assert_refused(native.Engine, **terms(send_cq=1))
    assert_refused(engine.wait, object(), 0)
    assert_refused(engine.stop, None, bytes(53))
    assert_refused(engine.post, [], [])  # it has no receive queue
    assert_refused(cq.push, SimpleNamespace(id=1))
    assert_refused(cq.insert, object(), True)
    assert_refused(native.compare_swap, bytearray(7), 0, 0, 0)
    assert (cq.count, cq.reserved, engine.refusal()) == (0, 0, None)


def test_what_is_dropped_lets_go_of_its_buffers():
    """An engine that nobody stopped has work at every stage, and a caller's loan."""
    buffer, (ours, theirs) = bytearray(1 << 20), socket.socketpair()
    region = native.register(9, 0, 7, 1, 1, 1, 0, buffer)
    kind = type("Engine", (native.Engine,), {"on_news": int})
    with ours, theirs:
        engine = kind(**terms(fd=ours.fileno(), max_unread=9999))
        engine.start(b"", b"", False, False)
        engine.perform(rdmap.Read(REMOTE[:4], into=buffer), 0)
        engine.post([rdmap.Read(REMOTE[:4], into=buffer), rdmap.Send(buffer), rdmap.Send(buffer)])
        engine.take([], 0, memoryview(buffer))
        traffic = wire.send(1), wire.send(2, last=False), wire.read_request(1, 7, 0, 1)
        theirs.sendall(wire.stream([*traffic, wire.write(7, 0, b"x", last=False)], crc=False))
        engine.progress(True)
        assert (engine.posted, engine.unread, engine.writing, engine.halted) == (3, 1, True, False)
    del engine
    gc.collect()
    with pytest.raises(BufferError):
        buffer.clear()
    del region
    buffer.clear()


class Refusing:
    """A request that cannot be given one of its fields until it is `ready`."""

    ready = True

    def __setattr__(self, name, value):
        if name == vars(self).get("refused") and not self.ready:
            raise MemoryError
        super().__setattr__(name, value)


def refusing(kind, name, *arguments, **keywords):
    work = type(kind.__name__, (Refusing, kind), {})(*arguments, **keywords)
    return changed(work, refused=name, ready=False)


@pytest.mark.parametrize("name", ["data", "original", "done"])
def test_a_result_that_cannot_be_stored_is_kept_for_the_next_time(name):
    with Play(opening(), in_c=True) as play:
        if name == "original":
            work = refusing(rdmap.FetchAdd, name, REMOTE, 1)
            answer = wire.untagged(wire.ATOMIC_RESPONSE, 3, 1, (1).to_bytes(4) + (999).to_bytes(8))
        else:
            work = refusing(rdmap.Read, name, REMOTE[:4])
            answer = wire.tagged(wire.READ_RESPONSE, work.sink_stag, 0, b"kept")
        play.engine.perform(work, 0)
        with pytest.raises(MemoryError):
            play.say(answer)
        assert not work.done
        work.ready = True
        play.settle()
        assert (work.done, work.error) == (True, None)
        assert work.original == 999 if name == "original" else work.data == b"kept"


def test_a_request_that_cannot_change_hands_stays_where_it_was():
    receives = native.Receives(native.Completions(1, Completion), 1, None)
    receive = refusing(rdmap.Receive, "buffers", into=bytearray(4))
    for call, result in (partial(receives.post, [receive]), None), (receives.take, receive):
        receive.ready = False
        with pytest.raises(MemoryError):
            call()
        receive.ready = True
        assert call() is result


def test_news_that_a_caller_fails_to_pass_on_is_kept():
    with Play(opening(), in_c=True) as play:
        engine = play.engine
        attend, engine.on_news = engine.on_news, partial(int, "it fails")
        play.peer.sendall(wire.fpdu(wire.send(9), crc=False))
        with pytest.raises(ValueError, match="it fails"):
            engine.poll(play.transport.resources.send_cq, 0)
        engine.on_news = attend
        engine.poll(play.transport.resources.send_cq, 0)
        assert play.conn.error.code == 3  # invalid MSN


def test_the_garbage_collector_can_stop_at_any_reference():
    engine = native.Engine(**(given := terms()))
    assert engine in gc.get_referrers(given["send_cq"])


@pytest.mark.parametrize("emss", [1, 40, 88, 1 << 17])
def test_any_mss_gives_sound_fpdus(emss):
    kind, (ours, theirs) = type("Engine", (native.Engine,), {"on_news": int}), socket.socketpair()
    with ours, theirs:
        engine = kind(**terms(fd=ours.fileno(), emss=emss, crc=True))
        engine.start(b"", b"", False, False)
        engine.perform(rdmap.Send(data := bytes(range(250)) * 4), 0)
        assert b"".join(each.payload for each in wire.segments(theirs.recv(9999))) == data


def test_a_word_is_swapped_only_if_it_is_as_expected():
    region = native.register(9, 0, 7, 1, 1, 1, 0, memory := bytearray(9))
    assert [native.compare_swap(region, 1, *pair) for pair in [(1, 2), (0, 3)]] == [False, True]
    assert memory == b"\0" + (3).to_bytes(8, sys.byteorder)
    for at in (2, 9):
        assert_refused(native.compare_swap, region, at, 0, 0)
    native.deregister(region)
    with pytest.raises(EOFError):
        native.compare_swap(region, 0, 0, 0)


def test_a_region_is_found_only_in_its_own_domain_and_while_it_is_valid():
    """Domains with neighbouring numbers share buckets."""
    kind, (ours, theirs) = type("Engine", (native.Engine,), {"on_news": int}), socket.socketpair()
    own, foreign = bytearray(2), bytearray(2)
    regions = [native.register(n, 9, 7, 1, 1, 1, 0, each) for n, each in [(9, own), (10, foreign)]]
    traffic = (
        wire.write(7, 0, b"a"),
        wire.send(1, b"", wire.SEND_INV, stag=7),
        wire.write(7, 1, b"b"),
    )
    with ours, theirs:
        engine = kind(**terms(fd=ours.fileno()))
        engine.start(b"", wire.stream(traffic, crc=False), False, False)
    assert (own, foreign, engine.refusal()["check"]) == (b"a\0", b"\0\0", "ACCESS")
    assert list(map(native.is_valid, regions)) == [False, True]


def test_stags_that_share_a_bucket(rig, monkeypatch):
    monkeypatch.setattr("iwarp.ddp._stags._drawn", [7 + (n << 14) for n in range(1, 4)])
    conn, peer = rig.against_model()
    buffers = [bytearray(1) for _ in range(3)]
    first, middle, last = (conn.register(each, remote_write=True) for each in buffers)
    middle.close()
    peer.send(wire.write(first.stag, 0, b"a"), wire.write(last.stag, 0, b"c"))
    wait_until(lambda: buffers == [b"a", b"\0", b"c"])
    peer.send(wire.write(middle.stag, 0, b"b"))
    assert peer.next().code == (1, 1, 0)


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
def test_traffic_leaves_no_objects_behind(rig):
    client, server = rig.pair(server={"receives": "posted"})
    remote, buffer = server.register(bytearray(99), **ALL).remote, bytearray(99)

    def traffic(rounds):
        for _ in range(rounds):
            server.post_recv(buffer)
            client.send(client.read(remote))
            server.cq.wait(20)
            server.post_send(buffer)
            server.cq.wait(20)
            client.recv(20)
            client.register(buffer).close()
            client.fetch_add(remote, 1)

    traffic(50)
    tracemalloc.start()
    try:
        traffic(500)
        gc.collect()
        quarantine = tracemalloc.Filter(False, "*/_stags.py")
        left = tracemalloc.take_snapshot().filter_traces([quarantine]).traces
    finally:
        tracemalloc.stop()
    assert len(left) < 250  # one leak in a round would leave 500


def test_only_its_lender_unpins_a_buffer():
    """If another caller did, the lender could return first, and find its buffer still pinned."""
    engine, first, second = native.Engine(**terms()), bytearray(8), bytearray(8)
    views = [memoryview(first), memoryview(second)]
    for lent in views[:1], views[1:], []:
        engine.take([], 0, *lent)
    engine.end_loan(views.pop())
    second.clear()
    lent = weakref.ref(views.pop())
    with pytest.raises(BufferError):
        first.clear()
    engine.end_loan(lent())
    first.clear()
