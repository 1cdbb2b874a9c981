"""The fast path's own calls: what they refuse, and that they let go of what they are given."""

import gc
import socket
import sys
import tracemalloc

import pytest

from iwarp.accel._backend import native
from iwarp.rdmap._entries import ARRIVING, COLLECTS, WAITING
from tests import wire
from tests.peer import wait_until


def send(buffer, context=None, stage=WAITING):
    return context, 0, wire.SEND, buffer, len(buffer), 0, 0, 0, stage


def test_unsound_arguments_are_refused_and_nothing_is_kept():
    fast, buffer, context = native.FastPath(), bytearray(4), object()
    sound, numbers = send(buffer, context), fast.numbers()
    entries = [None, (), (*sound[:4], 5, *sound[5:]), send(b"read-only", context, ARRIVING)]
    references = sys.getrefcount(context)
    calls = [
        *((fast.extend, [sound, entry]) for entry in entries),
        *((fast.progress, [], 0, [sound, entry], 0, 0) for entry in entries),
        *((fast.lend, 0, None, numbers, b"", b"", [sound, entry]) for entry in entries),
        *((fast.call, entry, 0) for entry in entries),
        (fast.lend, 0, None, numbers[1:], b"", b"", []),
        (fast.extend, 1),
        (fast.take, 0, b"read-only"),
        *((call,) for call in (fast.lend, fast.progress, fast.wait, fast.call, native.register)),
        (native.deregister, None),
        (native.is_valid, None),
    ]
    for call, *arguments in calls:
        with pytest.raises((TypeError, ValueError, BufferError, SystemError)):
            call(*arguments)
    del calls, call, arguments
    assert (len(fast), sys.getrefcount(context)) == (0, references)
    buffer.clear()


def test_work_is_not_taken_unless_the_state_is_lent():
    fast, buffer, returned = native.FastPath(), bytearray(4), []
    assert fast.call(send(buffer), 0) is None
    assert fast.take(0) is None
    fast.reclaim(returned)
    assert returned == []
    buffer.clear()


def test_what_is_dropped_lets_go_of_its_buffers():
    buffer, fast = bytearray(4), native.FastPath()
    region = native.register(1, 0, 7, 3, 0, buffer)
    fast.extend([send(buffer, stage=ARRIVING)] * 2)
    assert fast.popleft()[3] is buffer
    del fast
    with pytest.raises(BufferError):
        buffer.clear()
    del region
    buffer.clear()


def test_stags_that_share_a_bucket(rig, monkeypatch):
    monkeypatch.setattr("iwarp.ddp._stags._drawn", [7 + (n << 14) for n in range(1, 4)])
    conn, peer = rig.against_model()
    buffers = [bytearray(1) for _ in range(3)]
    first, middle, last = (conn.register(each, remote_write=True) for each in buffers)
    middle.close()
    peer.send(wire.write(first.stag, 0, b"a"), wire.write(last.stag, 0, b"c"))
    wait_until(lambda: buffers == [b"a", b"\0", b"c"])
    assert conn._fast.lent
    assert conn._fast.fpdus == 0  # it has never been reclaimed


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
def test_traffic_leaves_no_objects_behind(rig):
    client, server = rig.pair(server={"receives": "posted"})
    remote, buffer = server.register(bytearray(99), remote_read=True).remote, bytearray(99)

    def traffic(rounds):
        for _ in range(rounds):
            server.post_recv(buffer)
            client.send(client.read(remote))
            server.cq.wait(20)
            server.post_send(buffer)
            server.cq.wait(20)
            client.recv(20)
            client.register(buffer).close()
            with client._waitq.lock:
                client._transport.reclaim()
                client._transport.progress()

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


def test_a_lack_of_memory_in_the_hand_back_is_a_memory_error():
    testing, failures = pytest.importorskip("_testcapi"), 0
    for failing in range(12):
        fast, buffer, returned = native.FastPath(), bytearray(300), []
        numbers = (-1).to_bytes(8, sys.byteorder, signed=True) * (len(fast.numbers()) // 8)
        collector = None, COLLECTS, wire.SEND, b"so far", 999, 0, 0, 0, ARRIVING, 6
        with socket.socket() as sock:
            fast.lend(sock.fileno(), None, numbers, b"in", b"out", [send(buffer), collector])
            try:
                testing.set_nomemory(failing, failing + 1)
                try:
                    fast.reclaim(returned)
                finally:
                    testing.remove_mem_hooks()
            except MemoryError:
                failures += 1
                fast.reclaim([])  # under a tracer, the failure can come before the call
            else:
                assert [returned[1][3], *returned[2][1:]] == [b"so far", b"in", b"out"]
        buffer.clear()
    assert 0 < failures < 12


def test_only_its_lender_unpins_a_buffer():
    """If another caller did, the lender could return first, and find its buffer still pinned."""
    fast, first, second = native.FastPath(), memoryview(bytearray(8)), memoryview(bytearray(8))
    assert [fast.take(0, first), fast.take(0, second), fast.take(0)] == [None] * 3
    second.release()
    with pytest.raises(BufferError):
        first.release()
    fast.take(-1, first)
    first.release()
