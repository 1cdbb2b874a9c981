"""Who serves the socket, and what becomes of its descriptor and of a caller's memory."""

import ctypes
import logging
import os
import select
import signal
import socket
import struct
import sys
import threading
import time

import pytest

import iwarp
from iwarp._blocking import wait
from iwarp._blocking.waker import Waker
from iwarp._endpoint.transport import transport
from tests import wire
from tests.endpoint.fronts import plain
from tests.engine.failing import leave
from tests.peer import Peer, wait_until
from tests.safety.test_threads import KINDS

fcntl = pytest.importorskip("fcntl")

blocking = pytest.mark.parametrize("api", ["blocking"], indirect=True)
REMOTE = iwarp.RemoteBuffer(7, 0, 8)
ALL = {"remote_read": True, "remote_write": True}


def answered_while_we_hold_the_gil(peer, octets, patience):
    libc, before = ctypes.PyDLL(None), sys.getswitchinterval()  # its calls keep the GIL
    watched = ctypes.create_string_buffer(struct.pack("ihh", peer.sock.fileno(), select.POLLIN, 0))
    sys.setswitchinterval(1000)
    try:
        assert libc.write(peer.sock.fileno(), octets, len(octets)) == len(octets)
        return libc.poll(watched, 1, patience * 1000) == 1
    finally:
        sys.setswitchinterval(before)


@blocking
@pytest.mark.parametrize("caller", ["none", "has just waited", "is waiting", "is polling"])
def test_a_peer_is_served_without_the_gil(c_engine, rig, caller):
    conn, peer = rig.against_model()
    stag = conn.register(bytearray(8), remote_atomic=True, **ALL).stag
    if caller == "has just waited":
        with pytest.raises(iwarp.Timeout):
            conn.recv(0.001)
    elif caller == "is waiting":
        rig.later(conn.recv, 20)
        wait_until(lambda: conn._poller._leader)
    elif caller == "is polling":
        conn.cq.poll()
    traffic = wire.send(1), wire.write(stag, 0, b"no locks"), wire.read_request(1, stag, 0, 8)
    assert answered_while_we_hold_the_gil(peer, wire.stream(traffic), 20)
    assert peer.next().payload == b"no locks"
    assert answered_while_we_hold_the_gil(
        peer, wire.fpdu(wire.atomic_request(2, 0, stag, 0, 1)), 20
    )
    assert peer.next().payload[4:] == int.from_bytes(b"no locks", sys.byteorder).to_bytes(8)


@blocking
def test_python_alone_needs_the_gil(rig, monkeypatch):
    """So the test above can fail."""
    monkeypatch.setattr(transport, "USES_C", False)
    _, peer = rig.against_model()
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        pytest.skip("there is no GIL")
    assert not answered_while_we_hold_the_gil(peer, wire.fpdu(wire.read_request(1, 1, 0, 0)), 1)


@blocking
def test_a_caller_that_only_sends_does_not_starve_the_peers_reads(in_c, rig):
    client, server = rig.pair()
    sink = server.register(bytearray(1 << 20), **ALL).remote
    source, done = client.register(bytearray(b"answered"), **ALL).remote, threading.Event()

    def write():
        while not done.is_set():
            client.write(bytes(5000), sink)

    writing = rig.later(write)
    try:
        assert [server.read(source, timeout=20) for _ in range(50)] == [b"answered"] * 50
    finally:
        done.set()
    writing.result()


def test_the_log_names_the_engine(in_c, rig, caplog):
    caplog.set_level(logging.DEBUG, "iwarp")
    rig.against_model()
    assert f"its engine is {'Native' if in_c else 'Python'}Engine" in caplog.text


def test_a_recording_misses_nothing(rig, tmp_path):
    client, server = rig.pair(pcap=tmp_path / "it.pcap")
    remote = server.register(bytearray(b"recorded"), **ALL).remote
    for _ in range(20):
        assert client.read(remote) == b"recorded"
    client.close()
    assert (tmp_path / "it.pcap").read_bytes().count(b"recorded") == 20


def test_a_socket_that_its_giver_closes_keeps_its_descriptor(in_c, rig):
    listener = rig.scripted_listener()
    with socket.create_connection(listener.address) as sock:
        conn, peer = rig.keep(rig.api.connect(sock=sock, wait=False, rtr=None)), listener.accept()
        peer.startup()
        peer.raw(wire.reply() + wire.fpdu(wire.send(1)))
        conn.recv(20)
        fd = sock.fileno()
    with socket.socket() as other:
        assert other.fileno() != fd
        conn.send(b"ours")
    assert peer.next().payload == b"ours"
    conn.disconnect(abrupt=True)
    assert sock.fileno() == -1


@blocking
@pytest.mark.parametrize("pause", [0, 0.001, 0.02])
def test_a_descriptor_that_is_closed_under_a_waiter_and_reused_is_not_read(in_c, rig, pause):
    for _ in range(15):
        conn, peer = rig.against_model()
        fd, waiting = conn._transport.sock.fileno(), rig.later(conn.recv)
        reader, writer = map(rig.keep, socket.socketpair())
        writer.sendall(theirs := wire.fpdu(wire.send(1, b"not yours")))
        time.sleep(pause)
        conn.disconnect(abrupt=True)
        with socket.socket(fileno=fcntl.fcntl(reader, fcntl.F_DUPFD, fd)) as reused:
            with pytest.raises(iwarp.Closed):
                waiting.result()
            assert reused.recv(100, socket.MSG_DONTWAIT) == theirs
        peer.close()


@blocking
@pytest.mark.parametrize(("make", "free"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("op", ["write", "read"])
def test_memory_is_the_applications_once_a_region_is_closed(in_c, rig, make, free, op):
    size = 1 << 20
    for _ in range(5):
        (client, server), buffer, seen = rig.pair(), make(size), bytearray(size)
        region = server.register(buffer, **ALL)

        def use(client=client, remote=region.remote, seen=seen):
            while True:
                client.write(bytes(size), remote) if op == "write" else client.read(remote, seen)

        using = rig.later(use)
        wait_until(lambda server=server: server.counters.fpdus_received > 8)
        region.close()
        buffer[:] = secret = b"a secret" * (size // 8)
        assert isinstance(using.exception(), iwarp.Terminated | iwarp.ConnectionLost)
        assert server.error.code == 0  # invalid STag
        assert buffer[:] == secret
        assert b"a secret" not in seen
        free(buffer)


def test_a_region_that_the_peer_invalidates_is_dead_before_its_send_is_taken(in_c, rig):
    conn, peer = rig.against_model()
    region = conn.register(buffer := bytearray(4), **ALL)
    peer.send(wire.send(1, b"", wire.SEND_INV, stag=region.stag))
    wait_until(lambda: conn.counters.messages_received["send_inv"])
    with pytest.raises(ValueError, match="invalidated"):
        region.window(0, 4)
    buffer.clear()
    assert conn.recv(20).invalidated == region.stag


@pytest.mark.parametrize("timeout", [0, 0.001, 0.05])
def test_a_read_that_times_out_half_answered_leaves_its_buffer_alone(in_c, rig, timeout):
    (conn, peer), buffer = rig.against_model(), bytearray(8)
    reading = rig.later(conn.read, REMOTE, buffer, timeout=timeout)
    stag = peer.next().read[0]
    peer.send(wire.tagged(wire.READ_RESPONSE, stag, 0, b"half", last=False))
    assert isinstance(reading.exception(), iwarp.Timeout)
    buffer[:] = b"the caller's again"
    peer.send(wire.tagged(wire.READ_RESPONSE, stag, 4, b"more"), wire.send(1, b"alive"))
    assert conn.recv(20).data == b"alive"
    assert buffer == b"the caller's again"


@blocking
@pytest.mark.parametrize("call", ["recv", "recv_into", "read", "cq.wait", "busy recv"])
@pytest.mark.parametrize("target", ["this thread", "another thread"])
def test_ctrl_c_ends_a_wait_that_the_peer_keeps_busy(in_c, rig, call, target):
    conn, peer = rig.against_model(busy_poll=3600 if call == "busy recv" else 0)
    burst, done, begun = wire.fpdu(wire.write(1, 0)) * 100, threading.Event(), False

    def pester():
        wait_until(lambda: begun)
        peer.raw(burst * 50)
        time.sleep(0.02)
        main = threading.main_thread().ident
        signal.pthread_kill(
            main if target == "this thread" else threading.get_ident(), signal.SIGUSR1
        )
        while not done.is_set():
            peer.raw(burst)

    calls = {
        "recv_into": lambda: conn.recv_into(bytearray(1)),
        "read": lambda: conn.read(REMOTE),
        "cq.wait": conn.cq.wait,
    }
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        pestering = rig.later(pester)
        with pytest.raises(KeyboardInterrupt):
            begun = True
            calls.get(call, conn.recv)()
    finally:
        done.set()
        signal.signal(signal.SIGUSR1, previous)
    assert not in_c or (conn.error, pestering.result()) == (None, None)


@blocking
def test_ctrl_c_ends_a_busy_poll_of_a_silent_peer(in_c, rig):
    conn, _ = rig.against_model(busy_poll=3600)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(
                0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]
            ).start()
            conn.recv()
    finally:
        signal.signal(signal.SIGUSR1, previous)


@blocking
def test_a_waiting_recv_wakes_after_another_thread_has_taken_a_send(c_engine, rig, monkeypatch):
    conn, peer = rig.against_model()
    monkeypatch.setattr(wait, "take_waker", Waker)  # so nothing but the news can wake it
    waiting, taken = rig.later(conn.recv), []
    wait_until(lambda: conn._poller._followers)
    with conn._waitq.lock:  # which keeps the service thread from passing the first Send on
        peer.send(wire.send(1))
        wait_until(lambda: conn._transport.engine.take(taken, 0) or taken)
    peer.send(wire.send(2, b"second"))
    assert waiting.result(20).data == b"second"


@blocking
def test_a_shared_queues_waiter_polls_a_busy_connection_and_hands_it_back(in_c, rig):
    cq = rig.keep(iwarp.CompletionQueue())
    (busy, its_peer), (other, other_peer) = (
        rig.against_model(cq=cq, recv_size=1) for _ in range(2)
    )
    for msn in range(1, 9):
        its_peer.send(wire.send(msn))
        assert [each.connection for each in cq.wait_many(20)] == [busy]
    waiting = rig.later(cq.wait)
    wait_until(lambda: busy._poller._leader)
    other_peer.send(wire.send(1))
    assert waiting.result(20).connection is other
    waiting = rig.later(cq.wait)
    wait_until(lambda: cq._channel.waitq.waiters)
    its_peer.send(wire.send(9))
    assert waiting.result(20).connection is busy


@blocking
@pytest.mark.parametrize("into", [[], [bytearray(4)]], ids=["recv", "recv_into"])
def test_ctrl_c_in_a_busy_wait_loses_no_send(c_engine, rig, into):
    """The signal goes to another thread, so the wait learns of it only when it ends."""
    conn, peer = rig.against_model(busy_poll=3600)

    def interrupt_then_send():
        wait_until(lambda: begun)
        for _ in range(5):
            peer.send(wire.write(1, 0))
            time.sleep(0.002)
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        peer.send(wire.send(1, b"kept"))

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        begun = False
        rig.later(interrupt_then_send)
        with pytest.raises(KeyboardInterrupt):
            begun = True
            (conn.recv_into if into else conn.recv)(*into)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (conn.recv(20).data, conn.error) == (b"kept", None)


@blocking
@pytest.mark.parametrize(("busy_poll", "sleeps"), [(0, True), (0.001, True), (60, False)])
def test_busy_polling_lasts_only_as_long_as_was_asked(in_c, rig, busy_poll, sleeps):
    conn, peer = rig.against_model(busy_poll=busy_poll)
    waiter = threading.Thread(target=conn.recv)
    waiter.start()
    clock = time.pthread_getcpuclockid(waiter.ident)

    def is_asleep():
        before = time.clock_gettime(clock)
        time.sleep(0.05)
        return time.clock_gettime(clock) == before

    wait_until(is_asleep if sleeps else lambda: time.clock_gettime(clock) > 0.1)
    peer.send(wire.send(1))
    waiter.join()


@blocking
@pytest.mark.forked_child
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_progress_thread_of_its_own(c_engine, rig):
    conn, peer = rig.against_model()
    conn.register(bytearray(8), **ALL)
    peer.send(wire.send(1, b"the parent's"))
    wait_until(lambda: conn.counters.messages_received["send"])
    if not (child := os.fork()):
        try:
            for call in (lambda: conn.send(b"x"), lambda: conn.recv(1), conn.flush):
                with pytest.raises(iwarp.Error, match="parent process"):
                    call()
            with iwarp.listen() as listener:
                own = Peer.connect(listener.address)
                own.raw(wire.request() + wire.fpdu(wire.write(1, 0)))
                served = listener.next_request(20).accept()
            assert served._transport.engine.served
            own.startup()
            request = wire.fpdu(wire.read_request(1, 1, 0, 0))
            leave(not answered_while_we_hold_the_gil(own, request, 20))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert conn.recv(20).data == b"the parent's"
    conn.send(b"first")
    assert peer.next().ulpdu == wire.send(1, b"first")


def is_receiving(conn):
    with plain(conn)._waitq.lock:
        return plain(conn)._transport.receivers


def test_a_send_arrives_straight_into_the_waiting_callers_buffer(in_c, rig):
    (conn, peer), buffer = rig.against_model(), bytearray(8)
    stag = conn.register(bytearray(8), remote_atomic=True).stag
    receiving = rig.later(conn.recv_into, buffer, 20)
    wait_until(lambda: is_receiving(conn))
    peer.send(wire.atomic_request(1, 0, stag, 0, 1), wire.send(1, b"half", last=False))
    wait_until(lambda: conn.counters.fpdus_received == 3)
    assert buffer.startswith(b"half")
    peer.send(wire.send(1, b"more", mo=4))
    assert (receiving.result(), buffer) == (8, b"halfmore")


def test_a_send_that_is_larger_than_max_unread_reaches_the_callers_buffer(in_c, rig):
    (conn, peer), buffer = rig.against_model(max_unread=4096), bytearray(60_000)
    receiving = rig.later(conn.recv_into, buffer, 20)
    wait_until(lambda: is_receiving(conn))
    peer.send(wire.send(1, b"x" * len(buffer)))
    assert (receiving.result(), buffer) == (len(buffer), b"x" * len(buffer))


@blocking
def test_a_nearly_full_connection_still_serves_its_peer(in_c, rig):
    """The progress thread pauses for a caller to catch up, and goes on if none does."""
    conn, peer = rig.against_model(max_unread=100_000)
    stag = conn.register(b"served", remote_read=True).stag
    peer.send(wire.send(1, b"x" * 100), wire.send(2, bytes(40_000)), wire.send(3, bytes(40_000)))
    wait_until(lambda: conn.counters.messages_received["send"] == 3)
    peer.send(wire.read_request(1, stag, 0, 6), wire.send(4, bytes(15_000)))
    assert peer.next().payload == b"served"
    wait_until(lambda: conn.counters.messages_received["send"] == 4)
    assert [len(conn.recv(20).data) for _ in range(4)] == [100, 40_000, 40_000, 15_000]


def test_only_memory_that_the_peer_can_still_reach_counts_as_open(in_c, rig):
    """A connection that has been dropped is kept for as long as it has any."""
    conn, peer = rig.against_model()
    buffers = plain(conn)._transport.resources.buffers
    stag = conn.register(bytearray(8), **ALL).stag
    assert buffers.any_open
    peer.send(wire.send(1, b"", wire.SEND_INV, stag=stag))
    wait_until(lambda: not buffers.any_open)
    conn.pd.register(bytearray(8), **ALL)
    assert buffers.any_open
