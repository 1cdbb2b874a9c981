"""A buffer that another thread resizes, closes or deregisters while a transfer is using it."""

import contextlib
import mmap
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp
from iwarp import accel, rdmap
from iwarp.ddp._stags import STAGS
from iwarp.ddp._tagged import modify
from tests import wire
from tests.peer import wait_until
from tests.rdmap import harness

# Enough for the C to release the GIL as it copies.
SIZE = 4000 if accel.BACKEND == "python" else 256 * 1024
ROOM = SIZE // 8
PAYLOAD = (bytes(range(251)) * (SIZE // 251 + 1))[:SIZE]
FAR = iwarp.RemoteBuffer(7, 0, SIZE)
ALL = {"remote_read": True, "remote_write": True, "remote_atomic": True}
# A new buffer, and what frees its memory. After either, to touch that memory is a fault.
KINDS = {
    "bytearray": (bytearray, bytearray.clear),
    "mmap": (lambda size: mmap.mmap(-1, size), mmap.mmap.close),
}
kinds = pytest.mark.parametrize(("make", "free"), KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_segments(build, payload):
    starts = range(0, len(payload), ROOM)
    return [build(at, payload[at : at + ROOM], at == starts[-1]) for at in starts]


def writer(stag):
    ulpdus = in_segments(lambda at, data, last: wire.write(stag, at, data, last=last), PAYLOAD)
    stream = wire.stream(ulpdus)
    return lambda msn: stream


def reader(stag):
    return lambda msn: wire.fpdu(wire.read_request(msn, stag, 0, SIZE))


def adder(stag):
    return lambda msn: wire.fpdu(wire.atomic_request(msn, 0, stag, 0, 1))


def serve(machine, peer, started):
    """Returns all that the peer was sent, once it has been refused."""
    output = []
    try:
        for msn in range(1, 100_000):
            machine.raw(peer(msn))
            output += machine.records()
            started.set()
            if machine.conn.error:
                return b"".join(output)
    finally:
        started.set()
    raise AssertionError("the peer was never refused")


@kinds
@pytest.mark.parametrize("peer", [writer, reader, adder])
@pytest.mark.parametrize("closing", ["region", "parent", "domain", "invalidate"])
def test_memory_is_the_applications_once_deregistration_returns(make, free, peer, closing):
    with ThreadPoolExecutor(1) as pool:
        for _ in range(4):
            buffer, machine, started = make(SIZE), harness.established(), threading.Event()
            whole = machine.conn.register(buffer, **ALL)
            region = whole.window(0, SIZE, **ALL) if closing == "parent" else whole
            served = pool.submit(serve, machine, peer(region.stag), started)
            started.wait()
            with pytest.raises(BufferError):
                free(buffer)
            {"domain": machine.conn.pd.close, "invalidate": whole.invalidate}.get(
                closing, whole.close
            )()
            buffer[-8:], buffer[:8] = b"a secret", b"a secret"
            kept = bytes(buffer)
            free(buffer)  # it raises if a copy is still under way
            output = served.result()
            assert b"a secret" not in output
            assert b"a secret"[::-1] not in output
            assert kept[:8] == kept[-8:] == b"a secret"
            assert machine.conn.error.code == 0  # invalid STag


@pytest.mark.parametrize("peer", [writer, reader, adder])
def test_a_region_that_goes_between_its_check_and_its_use(peer, monkeypatch):
    """The race above, at its narrowest, made to happen."""
    buffer, machine = bytearray(SIZE), harness.established()
    region, buffers = machine.conn.register(buffer, **ALL), type(machine.conn._buffers)

    def check_then_lose(*arguments, check=buffers.check):
        grant = check(*arguments)
        region.close()
        return grant

    monkeypatch.setattr(buffers, "check", check_then_lose)
    machine.raw(peer(region.stag)(1))
    assert [each.opcode for each in machine.segments()] == [wire.TERMINATE]
    assert buffer == bytes(SIZE)
    buffer.clear()


@contextlib.contextmanager
def freeing(free, buffer):
    """Another thread tries to free the buffer, until it can. It must have by the end."""
    refused, given_up = threading.Event(), threading.Event()

    def keep_trying():
        while not given_up.wait(0.0002):
            try:
                free(buffer)
            except BufferError:
                refused.set()
            else:
                return

    with ThreadPoolExecutor(1) as pool:
        freed = pool.submit(keep_trying)
        try:
            wait_until(lambda: refused.is_set() or freed.done())
            assert refused.is_set(), "the buffer was freed while it was in use"
            yield
            freed.result(20)
        finally:
            given_up.set()


@kinds
@pytest.mark.parametrize("kind", [rdmap.Send, lambda data: rdmap.Write([data], FAR)])
def test_a_source_is_pinned_until_it_is_framed(make, free, kind):
    machine, buffer = harness.established(), make(SIZE)
    buffer[:] = PAYLOAD
    work = machine.post(kind(buffer))
    with freeing(free, buffer):
        assert b"".join(each.payload for each in machine.segments()) == PAYLOAD
    assert work.done


@kinds
@pytest.mark.parametrize("ending", ["whole", "lost"])
@pytest.mark.parametrize("reads", [False, True], ids=["receive", "read"])
def test_a_sink_is_pinned_until_its_work_is_done(make, free, reads, ending):
    buffer, receives = make(SIZE + 1), harness.Posted()
    machine = harness.established(receives=receives)
    if reads:
        work = machine.post(rdmap.Read(FAR, into=buffer))
        stag = machine.segments()[0].read[0]
        ulpdus = in_segments(
            lambda at, data, last: wire.tagged(2, stag, at, data, last=last), PAYLOAD
        )
    else:
        receives.append(work := rdmap.Receive(into=buffer))
        ulpdus = in_segments(lambda at, data, last: wire.send(1, data, mo=at, last=last), PAYLOAD)
    with freeing(free, buffer):
        machine.feed(*ulpdus[:-1])
        assert buffer[: SIZE - ROOM] == PAYLOAD[:-ROOM]
        machine.feed(ulpdus[-1]) if ending == "whole" else machine.conn.receive_eof(reset=True)
    assert (work.done, work.error is None) == (True, ending == "whole")


def test_releasing_the_callers_own_view_unpins_nothing():
    machine, buffer = harness.established(), bytearray(4)
    with memoryview(buffer) as view:
        region = machine.conn.register(view, remote_write=True)
    with pytest.raises(BufferError):
        buffer.clear()
    machine.feed(wire.write(region.stag, 0, b"safe"))
    assert buffer == b"safe"


@kinds
def test_a_buffer_lent_to_recv_into_is_pinned_until_the_call_ends(rig, make, free):
    conn, peer = rig.against_model()
    buffer = make(SIZE)
    received = rig.later(conn.recv_into, buffer, 20)
    ulpdus = in_segments(lambda at, data, last: wire.send(1, data, mo=at, last=last), PAYLOAD)
    peer.send(*ulpdus[:-1])
    wait_until(lambda: buffer[:ROOM] == PAYLOAD[:ROOM])
    with freeing(free, buffer):
        peer.send(ulpdus[-1])
        assert received.result() == SIZE


def test_a_source_that_changes_as_it_is_read_still_has_sound_crcs():
    machine, buffer, done = harness.established(), bytearray(SIZE), threading.Event()
    region = machine.conn.register(buffer, remote_read=True)

    def scribble():
        while not done.is_set():
            buffer[:] = PAYLOAD
            buffer[:] = bytes(SIZE)

    with ThreadPoolExecutor(1) as pool:
        scribbled = pool.submit(scribble)
        try:
            for msn in range(1, 20):
                machine.raw(reader(region.stag)(msn))
                assert sum(len(each.payload) for each in machine.segments()) == SIZE
        finally:
            done.set()
        scribbled.result()


def test_deregistration_waits_for_an_atomic_that_is_under_way():
    buffer = bytearray(8)
    region = iwarp.ProtectionDomain().register(buffer, remote_atomic=True)
    closer = threading.Thread(target=region.close)

    def operation(original):
        closer.start()
        closer.join(0.05)
        assert closer.is_alive()
        return 2**64 - 1

    modify(region._entry, 0, operation)
    closer.join()
    assert (buffer, region.valid) == (b"\xff" * 8, False)


def in_a_process(script):
    """These would hang, were they to fail."""
    prelude = "import os, signal, threading, iwarp\nsignal.alarm(20)\nbuffer = bytearray(8)\n"
    prelude += "region = iwarp.ProtectionDomain().register(buffer, remote_write=True)\n"
    done = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_signal_handler_may_deregister_the_region_that_it_interrupts_a_copy_to():
    script = """
signal.signal(signal.SIGINT, lambda *_: region.close())
with region._entry.lock:
    signal.raise_signal(signal.SIGINT)
print(region.valid)
"""
    assert in_a_process(script) == "False\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_may_deregister_a_region_that_its_parent_was_copying_to():
    script = """
copier = threading.Thread(target=region._entry.lock.acquire)
copier.start()
copier.join()
if not os.fork():
    signal.alarm(10)
    region.close()
    os._exit(region.valid)
print(os.wait()[1])
"""
    assert in_a_process(script) == "0\n"


def test_an_stag_that_is_being_retired_is_not_taken_for_another_domains(monkeypatch):
    machine = harness.established()
    region = machine.conn.register(bytearray(8), remote_write=True)

    def write_then_retire(stag, retire=STAGS.retire):
        machine.feed(wire.write(stag, 0, b"late"))
        retire(stag)

    monkeypatch.setattr(STAGS, "retire", write_then_retire)
    region.close()
    assert machine.terminate().code == (1, 1, 0)
