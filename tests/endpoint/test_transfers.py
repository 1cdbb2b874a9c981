"""Send, Write and Read between two of our own ends, on real sockets."""

import array
import mmap
import random
import socket

import numpy as np
import pytest

import iwarp
from tests import wire
from tests.peer import wait_until

DATA = random.Random(5040).randbytes(3 << 20)
OPEN = {"remote_read": True, "remote_write": True}


def test_a_whole_exchange(api, rig):
    def serve():
        with listener.next_request().accept(private_data=b"hi") as conn:
            table = conn.register(bytearray(1 << 20), **OPEN)
            conn.send(table.remote.pack())
            return [message.data for message in conn]

    with api.listen() as listener:
        served = rig.later(serve)
        with api.connect(*listener.address, ird=8, ord=8) as conn:
            table = iwarp.RemoteBuffer.unpack(conn.recv().data)
            conn.write(b"hello", table[64:69])
            assert conn.read(table[64:69]) == b"hello"
            conn.send(b"done")
        assert served.result() == [b"done"]
    assert (conn.negotiated.private_data, conn.negotiated.ord) == (b"hi", 8)


@pytest.mark.parametrize(
    "options",
    [{}, {"crc": False}, {"markers": True}, {"mulpdu": 1442}, {"mulpdu": 1001}, {"revision": 1}],
    ids=str,
)
def test_messages_of_many_sizes(rig, options):
    client, server = rig.pair(options, **options)
    memory = bytearray(len(DATA))
    remote = server.register(memory, **OPEN).remote
    for size in (0, 1, 1443, 65535, 300_001, len(DATA)):
        data = DATA[-size:] if size else b""
        client.write(data, remote)
        client.send(data)
        assert server.recv(20).data == data
        assert memory[:size] == data  # a later Send arrives after the Write
        assert client.read(remote[:size]) == data


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_ipv6(rig):
    client, server = rig.connect_to(rig.listen("::1"))
    client.send(DATA)
    assert (server.recv(20).data, server.peer, client.peer[0]) == (DATA, client.address, "::1")


@pytest.mark.parametrize("kind", ["listening", "connected", "socketpair"])
def test_the_callers_own_sockets(api, rig, kind):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        ours, theirs = socket.socketpair() if kind == "socketpair" else (None, listening)
        ours = ours or socket.create_connection(listening.getsockname())
        if kind == "connected":
            theirs, _ = listening.accept()
            ours.sendall(b"go")  # iWARP may begin after other talk (RFC 5044 section 7.1.3)
            assert theirs.recv(2) == b"go"
        with api.listen(sock=theirs) as listener:
            accepted = rig.later(lambda: listener.next_request(20).accept())
            client, server = rig.keep(api.connect(sock=ours)), rig.keep(accepted.result())
            if kind != "listening":
                assert list(listener) == []
    client.send(DATA)
    assert server.recv(20).data == DATA
    client.close()
    assert ours.fileno() == -1


def test_any_contiguous_buffer(rig):
    client, server = rig.pair()
    target, matrix = np.zeros((4, 8), np.float32), np.arange(32, dtype=np.float32).reshape(4, 8)
    remote = server.register(target, **OPEN).remote
    client.write(matrix, remote)
    client.flush()
    assert (target == matrix).all()
    with mmap.mmap(-1, 128) as mapped:
        assert client.read(remote, into=mapped) == 128
        for buffer in (
            mapped,
            array.array("f", range(32)),
            memoryview(matrix),
            [matrix[:1], matrix[1:]],
        ):
            client.send(buffer)
            assert server.recv(20).data == matrix.tobytes()


def test_short_transfers_fill_a_prefix(rig):
    client, server = rig.pair()
    remote, into = server.register(bytearray(b"........"), **OPEN).remote, bytearray(b"??????")
    client.write(b"abc", remote[2:])
    assert (client.read(remote[1:6], into=into), into) == (5, b".abc.?")
    client.send(b"xy")
    assert (server.recv_into(into, 20), into) == (2, b"xybc.?")


def test_a_buffer_is_the_callers_again_when_the_call_returns(rig):
    client, server = rig.pair()
    remote = server.register(bytearray(len(DATA)), **OPEN).remote
    for call in (client.send, lambda b: client.write(b, remote), lambda b: client.read(remote, b)):
        buffer = bytearray(DATA)
        call(buffer)
        buffer.clear()
    buffer = bytearray(len(DATA))
    server.recv_into(buffer, 20)
    assert buffer == DATA
    buffer.clear()


def test_mistakes_leave_the_connection_usable(rig):
    client, server = rig.pair()
    remote = server.register(bytearray(8), **OPEN).remote
    for error, call in [
        (TypeError, lambda: client.send("text")),
        (TypeError, lambda: client.send(np.array([None]))),
        (TypeError, lambda: client.send(b"", invalidate="1")),
        (TypeError, lambda: client.send(b"", timeout="soon")),
        (TypeError, lambda: client.write(b"", (1, 0, 8))),
        (TypeError, lambda: client.read(remote, into=bytes(8))),
        (TypeError, lambda: client.recv_into(bytes(8))),
        (ValueError, lambda: client.send(b"", timeout=-1)),
        (ValueError, lambda: client.recv(float("nan"))),
        (ValueError, lambda: client.close(-1)),
        (ValueError, lambda: client.send(np.zeros((2, 2)).T)),
        (ValueError, lambda: client.write(bytes(9), remote)),
        (ValueError, lambda: client.read(remote, into=bytearray(7))),
        (ValueError, lambda: client.read(iwarp.RemoteBuffer(1, 0, 2**32))),
        (ValueError, lambda: client.send([DATA] * 1400)),
        (ValueError, lambda: client.send_immediate(b"short")),
        (ValueError, lambda: client.fetch_add(iwarp.RemoteBuffer(1, 4, 8), 1)),
        (ValueError, lambda: client.fetch_add(remote[:7], 1)),
        (ValueError, lambda: client.cmp_swap(remote, 2**64, 1)),
        (ValueError, lambda: client.post_recv(bytearray(8))),
        (ValueError, lambda: client.connect(*client.peer)),
    ]:
        with pytest.raises(error):
            call()
    client.send(b"fine")
    assert server.recv(20) == iwarp.Message(b"fine")


def test_a_message_too_large_for_recv_into_is_kept(rig):
    client, server = rig.pair()
    waiting = rig.later(server.recv_into, bytearray(1 << 20), 20)
    client.send(DATA)
    with pytest.raises(ValueError, match=f"{len(DATA)} octets.*still there"):
        waiting.result()
    assert server.recv(0).data == DATA


def test_solicited_invalidated_and_immediate(rig):
    client, server = rig.pair()
    region = server.register(bytearray(8), remote_write=True)
    client.send(b"a", solicited=True, invalidate=region.remote)
    client.send_immediate(b"12345678")
    assert server.recv(20) == iwarp.Message(b"a", solicited=True, invalidated=region.stag)
    assert not region.valid
    with pytest.raises(ValueError, match="Immediate Data"):
        server.recv_into(bytearray(8), 20)
    assert server.recv(0) == iwarp.Message(b"", immediate=b"12345678")


def test_one_sided_service_resumes_after_a_call(rig):
    client, server = rig.pair()
    memory = bytearray(4)
    remote = server.register(memory, **OPEN).remote
    for turn in range(3):
        with pytest.raises(TimeoutError):
            server.recv(0.01)  # the caller has driven its socket, and now makes no call at all
        client.write(bytes([turn]) * 4, remote)
        assert client.read(remote, timeout=20) == memory == bytes([turn]) * 4


def test_both_ends_write_256_mib_at_once(rig):
    ends, data = rig.pair(), np.arange(32 << 20, dtype=np.uint64)
    memories = [np.zeros_like(data) for _ in ends]
    remotes = [
        end.register(m, remote_write=True).remote for end, m in zip(ends, memories, strict=True)
    ]

    def write(end, remote):
        end.write(data, remote)
        end.flush()

    for writing in [rig.later(write, ends[n], remotes[1 - n]) for n in (0, 1)]:
        writing.result()
    assert all(np.array_equal(memory, data) for memory in memories)


def test_many_threads_share_a_connection(rig):
    client, server = rig.pair(ord=2)
    remote = server.register(bytearray(6 * 70_000), **OPEN).remote

    def work(n):
        mine = remote[n * 70_000 : (n + 1) * 70_000]
        for turn in range(40):
            data = bytes([n, turn]) * (35_000 if turn % 4 == 0 else 9)
            client.write(data, mine)
            assert client.read(mine[: len(data)]) == data
            client.send(data)

    def take(into):
        buffer = bytearray(70_000)
        return [
            bytes(buffer[: server.recv_into(buffer, 20)]) if into else server.recv(20).data
            for _ in range(60)
        ]

    workers = [rig.later(work, n) for n in range(6)]
    taken = [
        data for taker in [rig.later(take, n % 2) for n in range(4)] for data in taker.result()
    ]
    assert [worker.result() for worker in workers] == [None] * 6
    assert sorted(data[:2] for data in taken) == [
        bytes([n, t]) for n in range(6) for t in range(40)
    ]
    assert all(data == data[:2] * (35_000 if data[1] % 4 == 0 else 9) for data in taken)


@pytest.mark.rfc(5044, "5.1")
@pytest.mark.skipif(not hasattr(socket, "TCP_MAXSEG"), reason="the MSS cannot be set")
def test_fpdus_fit_the_sockets_mss(api, rig):
    listener, sock = rig.scripted_listener(), socket.socket()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
    sock.connect(listener.address)
    peer = listener.accept()
    peer.raw(wire.reply())
    mss = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
    rig.keep(api.connect(sock=sock, rtr=None)).send(DATA[:5000])
    peer.startup()
    assert len(peer.next().ulpdu) == mss - 6 - mss % 4


def test_counters(rig):
    client, server = rig.pair(mulpdu=128, rtr="read")
    client.send(bytes(300))
    client.write(b"x", server.register(bytearray(1), **OPEN).remote)
    client.flush()
    sent, received = client.counters, server.counters
    assert (sent.messages_sent["send"], sent.messages_sent["read_request"]) == (1, 2)
    assert sent.fpdus_sent == 2 + 3 + sent.messages_sent["write"]
    assert (sent.messages_sent, sent.bytes_sent) == (
        received.messages_received,
        received.bytes_received,
    )
    assert (sent.messages_received["read_response"], sent.errors) == (2, 0)
    client.write(b"x", iwarp.RemoteBuffer(5, 0, 1))
    wait_until(lambda: client.counters.errors)
    assert (client.counters.messages_received["terminate"], server.counters.errors) == (1, 1)


@pytest.mark.rfc(5044, "4.5", "5.1")
@pytest.mark.skipif(not hasattr(socket, "TCP_MAXSEG"), reason="the MSS cannot be read")
def test_fpdus_follow_an_mss_that_grows(api, rig):
    class WarmingUp(socket.socket):
        mss = 536

        def getsockopt(self, *option):
            is_mss = option == (socket.IPPROTO_TCP, socket.TCP_MAXSEG)
            return self.mss if is_mss else super().getsockopt(*option)

    listener, sock = rig.scripted_listener(), WarmingUp()
    sock.connect(listener.address)
    peer = listener.accept()
    peer.raw(wire.reply() + wire.fpdu(wire.write(1, 0)))
    conn = rig.keep(api.connect(sock=sock, rtr=None))
    sock.mss = 1448
    sending = rig.later(conn.send, DATA[:1_200_000])
    peer.startup()
    segments = [peer.next()]
    while not segments[-1].last:
        segments.append(peer.next())
    sending.result()
    assert (len(segments[0].ulpdu), len(segments[-2].ulpdu)) == (530, 1442)
    assert b"".join(segment.payload for segment in segments) == DATA[:1_200_000]
