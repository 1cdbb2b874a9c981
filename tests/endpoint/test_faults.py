"""A peer, which is a model, closes, resets or falls silent after each octet of its stream."""

import contextlib
import os
import signal
import socket
import sys

import pytest

import iwarp
import iwarp._sockets as sockets
from iwarp._endpoint.transport import linger
from tests import wire
from tests.endpoint.rig import Rig
from tests.endpoint.test_processes import posix_only, python
from tests.peer import wait_until

REQUEST = wire.request(data=wire.block(rtr="write") + b"mine")
REPLY = wire.reply(data=wire.block(rtr="write") + b"mine")
RTR = wire.fpdu(wire.write(1, 0))

each_fault = pytest.mark.parametrize("fault", ["close", "reset", "silence"])


def cut_off(peer, fault):
    if fault == "close":
        peer.sock.shutdown(socket.SHUT_WR)
    elif fault == "reset":
        peer.reset()


def each_cut(api, length):
    for cut in range(length):
        with contextlib.ExitStack() as stack:
            yield Rig(api, stack), cut


def connected(rig):
    listener = rig.scripted_listener()
    ours = socket.create_connection(listener.address)
    return ours, listener.accept()


def check_set_up_error(error, fault):
    expected = (iwarp.Unreachable, iwarp.Timeout) if fault == "silence" else [iwarp.ConnectionLost]
    assert all(isinstance(error, kind) for kind in expected), repr(error)


@each_fault
def test_in_the_request(api, fault):
    for rig, cut in each_cut(api, len(REQUEST)):
        ours, peer = connected(rig)
        peer.raw(REQUEST[:cut])
        listener = rig.listen(sock=ours, timeout=0.01 if fault == "silence" else None)
        cut_off(peer, fault)
        with pytest.raises(iwarp.Error) as caught:
            listener.next_request(20)
        check_set_up_error(caught.value, fault)
        assert ours.fileno() == -1


@each_fault
def test_in_the_reply(api, fault):
    for rig, cut in each_cut(api, len(REPLY)):
        ours, peer = connected(rig)
        peer.raw(REPLY[:cut])
        conn = api.connect(sock=ours, wait=False, timeout=0.01 if fault == "silence" else None)
        cut_off(peer, fault)
        with pytest.raises(iwarp.Error) as caught:
            rig.keep(conn).recv(20)
        check_set_up_error(caught.value, fault)
        assert ours.fileno() == -1


@each_fault
def test_in_the_rtr(api, fault):
    for rig, cut in each_cut(api, len(RTR)):
        listener = rig.listen()
        peer = rig.scripted_client(listener, REQUEST)
        conn = listener.next_request(20).accept(timeout=0.01 if fault == "silence" else None)
        peer.startup()
        peer.raw(RTR[:cut])
        cut_off(peer, fault)
        with pytest.raises(iwarp.Error) as caught:
            rig.keep(conn).recv(20)
        if (fault, cut) == ("close", 0):
            assert isinstance(caught.value, iwarp.Closed)
        else:
            check_set_up_error(caught.value, fault)


def open_as(role, rig):
    if role == "responder":
        return rig.against_model()
    ours, peer = connected(rig)
    peer.raw(wire.reply() + RTR)
    conn = rig.keep(rig.api.connect(sock=ours, rtr=None))
    peer.startup()
    return conn, peer


def exchange(stag, read, identifier):
    """The peer's messages, each as its ULPDUs."""
    sink, offset = read[:2]
    return {
        "small": [wire.send(1, b"small")],
        "write": [wire.write(stag, 0, b"wri", last=False), wire.write(stag, 3, b"te")],
        "large": [wire.send(2, b"lar", last=False), wire.send(2, b"ge", mo=3)],
        "read": [
            wire.tagged(wire.READ_RESPONSE, sink, offset, b"re", last=False),
            wire.tagged(wire.READ_RESPONSE, sink, offset + 2, b"ad"),
        ],
        "asks": [wire.read_request(1, stag, 0, 5)],
        "adds": [wire.atomic_request(2, 0, stag, 8, 1)],
        "atomic": [wire.untagged(wire.ATOMIC_RESPONSE, 3, 1, identifier + (7).to_bytes(8))],
    }


def whole_within(messages, cut):
    """The messages that end by `cut`, how many FPDUs do, and whether it is between messages."""
    names, fpdus, end, between = [], 0, 0, not cut
    for name, ulpdus in messages.items():
        for ulpdu in ulpdus:
            end += len(wire.fpdu(ulpdu))
            fpdus += end <= cut
        names += [name] * (end <= cut)
        between |= end == cut
    return names, fpdus, between


LENGTH = sum(len(wire.stream(each)) for each in exchange(0, (0, 0), bytes(4)).values())


@each_fault
@pytest.mark.parametrize("role", ["initiator", "responder"])
def test_in_a_mixed_exchange(api, role, fault):
    for rig, cut in each_cut(api, LENGTH + 1):
        (conn, peer), memory, sink = open_as(role, rig), bytearray(16), bytearray(4)
        region = conn.register(memory, remote_read=True, remote_write=True, remote_atomic=True)
        conn.post_read(iwarp.RemoteBuffer(1, 0, 4), sink, id="read")
        conn.post_fetch_add(iwarp.RemoteBuffer(1, 0, 8), 1, id="atomic")
        messages = exchange(region.stag, peer.next().read, peer.next().payload[4:8])
        whole, fpdus, between = whole_within(messages, cut)

        end = conn.counters.bytes_received + cut
        peer.raw(b"".join(map(wire.stream, messages.values()))[:cut])
        if fault != "close":  # a reset may overtake what is unread, and silence has no moment
            wait_until(lambda conn=conn, end=end: conn.counters.bytes_received == end)
        cut_off(peer, fault)

        orderly = iwarp.Closed if between else iwarp.ConnectionLost
        expected = {"close": orderly, "reset": iwarp.ConnectionLost, "silence": iwarp.Timeout}[
            fault
        ]
        received, patience = [], 0 if fault == "silence" else 20
        with pytest.raises(expected):
            while True:
                received.append(conn.recv(patience).data.decode())
        assert received == [name for name in whole if name in ("small", "large")], cut
        assert memory[:5].rstrip(b"\0") == [b"", b"", b"wri", b"write"][min(fpdus, 3)], cut
        assert int.from_bytes(memory[8:], sys.byteorder) == ("adds" in whole), cut

        if fault == "silence":
            conn.disconnect(abrupt=True)
        for name in ("read", "atomic"):
            completion = conn.cq.wait(20)
            assert (completion.id, completion.error is None) == (name, name in whole), cut
        assert ("read" in whole) == (sink == b"read")


SENDER = """
import itertools, sys, iwarp
conn = iwarp.connect("127.0.0.1", int(sys.argv[1]))
for n in itertools.count():
    conn.send(bytes([n % 251]) * int(sys.argv[2]))
"""


@posix_only
@pytest.mark.parametrize("size", [100, 30_000_000])
def test_a_peer_that_is_killed(rig, size):
    listener = rig.listen()
    with python(SENDER, listener.address[1], size) as child:
        conn = rig.keep(listener.next_request(20).accept())
        assert conn.recv(20).data == bytes(size)
        child.kill()
    with pytest.raises((iwarp.ConnectionLost, iwarp.Closed)):
        for n in range(1, sys.maxsize):
            assert conn.recv(20).data == bytes([n % 251]) * size


FORKER = """
import asyncio, os, sys, warnings, iwarp, iwarp.aio
from tests.soak.traffic import done
warnings.simplefilter("ignore", DeprecationWarning)

async def main(api):
    listener = await done(api.listen())
    print(listener.address[1], flush=True)
    one, other = [await done((await done(listener.next_request())).accept()) for _ in range(2)]
    if os.fork() == 0:
        for inherited in (listener, other):
            await done(inherited.close())
        print("closed quietly", flush=True)
        sys.stdin.read()
        os._exit(0)
    await done(one.recv())
    one.disconnect(abrupt=True)
    await done(other.recv())

asyncio.run(main({"Blocking": iwarp, "Asyncio": iwarp.aio}[sys.argv[1]]))
"""


@posix_only
def test_a_forked_child_hides_neither_its_parents_reset_nor_its_death(api):
    reading, writing = os.pipe()  # the forked child lives until this is closed
    with open(reading) as input, python(FORKER, type(api).__name__, stdin=input) as parent:
        with open(writing, "w"), contextlib.ExitStack() as stack:
            stack.callback(parent.kill)
            address = "127.0.0.1", int(parent.stdout.readline())
            one, other = [iwarp.connect(*address, rtr="write") for _ in range(2)]
            assert parent.stdout.readline() == "closed quietly\n"
            other.flush(20)
            other.flush(20)  # a wake-up Write may follow the first, and unread would draw a reset
            one.send(b"reset me")
            with pytest.raises(iwarp.ConnectionLost):
                one.recv(20)
            parent.kill()
            parent.wait()
            with pytest.raises(iwarp.Closed):
                other.recv(20)
            with pytest.raises(iwarp.Unreachable, match="refused"):
                iwarp.connect(*address)
        assert parent.stdout.read() == ""


LEAVER = """
import asyncio, signal, sys, threading, iwarp, iwarp.aio
from tests.soak.traffic import done
signal.signal(signal.SIGINT, signal.default_int_handler)

async def main(api, port, how):
    global listener, conns
    listener = await done(api.listen(on_event=lambda event: None))
    conns = [await done(api.connect("127.0.0.1", port, on_event=id)) for _ in range(3)]
    await done(conns[0].send(b"last words"))
    await done(conns[2].flush())  # until its responder has answered, the exit would close it
    conns[1].post_send(bytes(200 << 20))
    if api is iwarp:
        threading.Thread(target=conns[2].recv, daemon=True).start()
    await done(conns[0].flush())
    print("ready", flush=True)
    if how == "Ctrl-C":
        await done(conns[0].recv())

steps = main({"Blocking": iwarp, "Asyncio": iwarp.aio}[sys.argv[1]], int(sys.argv[2]), sys.argv[3])
try:
    list(steps.__await__()) if sys.argv[1] == "Blocking" else asyncio.run(steps)
except KeyboardInterrupt:
    pass
"""


@posix_only
@pytest.mark.parametrize("how", ["return", "Ctrl-C"])
def test_an_exit_with_open_and_busy_connections(api, rig, how):
    listener = rig.listen(max_message=1 << 30)
    with python(LEAVER, type(api).__name__, listener.address[1], how) as child:
        conns = [rig.keep(listener.next_request(20).accept()) for _ in range(3)]
        assert child.stdout.readline() == "ready\n"
        if how == "Ctrl-C":
            child.send_signal(signal.SIGINT)
        assert (child.stdout.read(), child.wait(20)) == ("", 0)
    assert conns[0].recv(20).data == b"last words"
    for conn in conns:
        with pytest.raises((iwarp.Closed, iwarp.ConnectionLost)):
            while True:
                assert len(conn.recv(20).data) == 200 << 20


def test_a_terminated_peer_cannot_stay_by_sending_and_never_reading(rig, monkeypatch):
    monkeypatch.setattr(linger, "_DATA_TIMEOUT", 0.2)
    conn, peer = rig.against_model()
    conn._transport.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    conn.post_send(bytes(64 << 20))  # so the Terminate is stuck behind part of a record
    peer.send(wire.send(99))
    with pytest.raises(ConnectionError):
        wait_until(lambda: peer.raw(b"more"))


def tcp_options(sock):
    names = "TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT"
    found = [sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, name)) for name in names]
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), *found


@pytest.mark.skipif(not sockets.LINUX, reason="reads Linux's options")
@pytest.mark.parametrize(("given", "seconds"), [(2, 2), (2.5, 3), (60, 60), (32767, 32767)])
def test_keepalive_ends_its_probes_on_time(rig, given, seconds):
    for conn in rig.connect_to(rig.listen(keepalive=given), keepalive=given):
        on, idle, interval, probes, milliseconds = tcp_options(conn._transport.sock)
        assert (on, idle + interval * probes, milliseconds) == (1, seconds, seconds * 1000)


def test_keepalive_does_without_the_options_that_a_system_lacks(rig, monkeypatch):
    for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT"):
        monkeypatch.delattr(socket, name, raising=False)
    ends = rig.pair(keepalive=5)
    on = [end._transport.sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for end in ends]
    assert list(map(bool, on)) == [True, False]


@pytest.mark.parametrize("given", [True, 0, 1.9, 32768, float("nan"), "60"])
def test_a_keepalive_that_tcp_cannot_keep(api, given):
    with pytest.raises((TypeError, ValueError), match="keepalive must be"):
        api.Connection(keepalive=given)
