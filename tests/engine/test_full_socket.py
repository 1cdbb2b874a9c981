"""Work that is under way on a full socket, and how it is packed into records."""

import contextlib
import random
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iwarp
import iwarp._sockets
from iwarp import rdmap
from iwarp._endpoint.transport import transport
from tests import wire
from tests.endpoint import fronts
from tests.endpoint.rig import Rig
from tests.mpa.test_framer import trailers

SIZES = 0, 1, 100, 9001, 70_000, 700_003
DATA = random.Random(1).randbytes(2 * SIZES[-1])


class OnlyOnce:
    """It is true only the first time that it is asked."""

    def __init__(self):
        self._answers = iter([True])

    def __bool__(self):
        return next(self._answers, False)


def talk(conn, source, sink, plan):
    """Sends, Writes and Reads, posted and called, all of which overlap."""
    buffers = {}
    for id, (op, start, size, fence) in enumerate(plan):
        data, how = DATA[start : start + size], {"id": id, "fence": fence}
        if op == "post_read":
            conn.post_read(
                source[start : start + size], buffers.setdefault(id, bytearray(size)), **how
            )
        elif op == "read":
            assert conn.read(source[start : start + size], timeout=60) == data
        elif op == "post_write":
            conn.post_write(data, sink[start:], **how)
        elif op == "write":
            conn.write(data, sink[start:], timeout=60)
        elif op == "post_send":
            conn.post_send(data, **how)
        else:
            conn.send(data, timeout=60)
    for id, (op, start, size, _) in enumerate(plan):
        if op.startswith("post_"):
            done = conn.cq.wait(60)
            assert (done.id, done.op, done.length, done.error) == (id, op[5:], size, None)
            assert op != "post_read" or buffers[id] == DATA[start : start + size]
    conn.flush(60)


def listen_to(conn, plan, rng):
    buffer = bytearray(SIZES[-1])
    for op, start, size, _ in plan:
        if op.endswith("send"):
            data = (
                conn.recv(60).data if rng.random() < 0.5 else buffer[: conn.recv_into(buffer, 60)]
            )
            assert data == DATA[start : start + size]


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
@pytest.mark.parametrize(
    ("seed", "clients"), [*((n, "c") for n in range(8)), *((n, "python") for n in (0, 2, 5, 7))]
)
def test_two_ends_that_do_everything_at_once(c_engine, rig, monkeypatch, seed, clients):
    rng, ops = random.Random(seed), ["read", "write", "send"]
    options = {"markers": seed % 4 == 3, "ord": 1 + seed % 4, "mulpdu": [None, 1442][seed // 4]}
    options["crc"] = seed != 2
    with iwarp.listen() as listener:
        client = rig.later(iwarp.connect, *listener.address, **options)
        request = listener.next_request(20)
        with monkeypatch.context() as patch:
            if clients == "python":  # the server, which chooses first, has the C engine
                patch.setattr(transport, "USES_C", OnlyOnce())
            conns = rig.keep(request.accept(**options)), rig.keep(client.result())
    assert len({type(conn._transport.engine) for conn in conns}) == len({"c", clients})
    jobs, sinks = [], []
    for ours, theirs in (conns, conns[::-1]):
        ours._transport.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 40_000)
        plan = [
            (
                rng.choice(["", "post_", "post_"]) + rng.choice(ops),
                rng.randrange(SIZES[-1]),
                rng.choice(SIZES),
                rng.random() < 0.1,
            )
            for _ in range(60)
        ]
        expected, sink = bytearray(len(DATA)), bytearray(len(DATA))
        for _, start, size, _ in (step for step in plan if step[0].endswith("write")):
            expected[start : start + size] = DATA[start : start + size]
        sinks.append((sink, expected))
        readable = theirs.register(DATA, remote_read=True).remote
        writable = theirs.register(sink, remote_write=True).remote
        jobs.append(rig.later(talk, ours, readable, writable, plan))
        jobs.append(rig.later(listen_to, theirs, plan, random.Random(seed)))
    for job in jobs:
        job.result()
    assert all(sink == expected for sink, expected in sinks)
    one, other = (conn.counters for conn in conns)
    assert (one.fpdus_sent, one.bytes_sent) == (other.fpdus_received, other.bytes_received)
    assert one.messages_sent == other.messages_received


@pytest.mark.parametrize("begun", [False, True])
def test_a_region_that_goes_while_its_response_waits_gets_the_usual_terminate(in_c, rig, begun):
    conn, peer = rig.against_model()
    first, second = (conn.register(bytes(32 << 20), remote_read=True) for _ in range(2))
    peer.send(
        *(
            wire.read_request(1 + n, each.stag, 0, 32 << 20)
            for n, each in enumerate([first, second])
        )
    )
    peer.sock.recv(1, socket.MSG_PEEK)
    (gone := first if begun else second).close()
    conn.register(b"\xee" * (32 << 20), remote_read=True, stag=gone.stag)
    octets = bytearray()
    while more := peer.sock.recv(1 << 20):
        octets += more
    assert b"\xee" * 16 not in octets, "the Read went on in another region with its STag"
    terminate = wire.segments(octets[-76:])[0]
    assert terminate.code == (0, 1, 0)
    assert terminate.payload[6:24] == wire.read_request(2 - begun, 0, 0, 0)[:18]
    left = int.from_bytes(terminate.payload[36:40])
    assert terminate.payload[40:44] == gone.stag.to_bytes(4)
    assert (0 < left < 32 << 20) if begun else left == 32 << 20


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
@pytest.mark.parametrize("pieces", [1, 3])
def test_a_call_that_is_given_up_half_sent_goes_on_from_a_copy(in_c, rig, pieces):
    (conn, peer), size = rig.against_model(), 700_003
    conn._transport.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    buffers = [bytearray(DATA[n : n + size]) for n in range(pieces)]
    expected, engine = b"".join(buffers), conn._transport.engine
    works = rdmap.Send(buffers), rdmap.Send(b"never begun")
    for work in works:
        engine.perform(work, 0)
    assert [engine.is_half_sent(work) for work in works] == [True, False]
    for work in works:
        conn._calls.abandon(work)
    for buffer in buffers:
        buffer[:] = b"the caller's again"
    conn.post_send(b"next")
    received = [peer.next()]
    while received[-1].msn == 1:
        received.append(peer.next())
    assert b"".join(each.payload for each in received) == expected + b"next"


def records_of(post, emss, **options):
    """What each system call sent, which a socket of this type shows."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        theirs.settimeout(20)
        patch.setattr(iwarp._sockets, "checked_target", lambda host, port, sock, **_: sock)
        patch.setattr(iwarp._sockets, "emss", lambda sock: emss)
        theirs.send(wire.reply(data=wire.block(ird=200)) + wire.fpdu(wire.write(1, 0)))
        stack.enter_context(theirs)
        rig = Rig(fronts.Blocking(), stack)
        conn = rig.keep(iwarp.connect(sock=ours, rtr=None, ord=200, **options))
        assert theirs.recv(100).startswith(wire.REQUEST_KEY)
        with conn.batch() as batch:
            post(batch)
            batch.post_write(b"last", iwarp.RemoteBuffer(9, 9, 9))
        records = [theirs.recv(1 << 20)]
        while records[-1][-8:-4] != b"last":
            records.append(theirs.recv(1 << 20))
        return records


@pytest.mark.usefixtures("c_engine")
@given(
    st.lists(st.integers(0, 60) | st.integers(0, 9000) | st.integers(200_000, 400_000), max_size=6),
    st.sampled_from([88, 536, 1398, 1448, 1461, 8949, 32768, 64776, 65464, 65483]),
    st.none() | st.integers(128, 1500) | st.integers(128, 64768),
)
@settings(max_examples=60)
def test_tcp_cannot_cut_a_trailer(sizes, emss, mulpdu):
    """The tolerance `whole-trailer`, as tests/mpa holds the Python framer to it."""
    payloads = []
    for record in records_of(
        lambda to: [to.post_send(DATA[:n]) for n in sizes], emss, mulpdu=mulpdu
    ):
        ends = list(trailers(record))
        if len(ends) > 1 and 16384 > emss < len(record):
            assert emss % 4 == 0
            assert all(end - start == 4 for start, end in ends)
        elif len(ends) > 1 and emss < len(record):
            inside = {at for start, end in ends for at in range(start + 1, end)}
            for mss in range(emss - 40, 65496):
                assert inside.isdisjoint(range(mss, len(record), mss))
        payloads += [segment.payload for segment in wire.segments(record)]
    assert b"".join(payloads) == b"".join(DATA[:n] for n in sizes) + b"last"


def test_a_request_is_never_cut(in_c):
    """The tolerance `uncut-request`"""
    remote = iwarp.RemoteBuffer(1, 0, 1)
    records = records_of(lambda to: [to.post_read(remote, bytearray(1)) for _ in range(100)], 1448)
    assert [len(record) // 52 for record in records] == [27, 27, 27, 19]


def test_full_fpdus_go_in_large_records(c_engine):
    records = records_of(lambda to: to.post_send(bytes(300_001)), 1448)
    assert [len(list(trailers(record))) for record in records] == [183, 27, 2]
