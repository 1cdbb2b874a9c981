"""What has ended says so, and leaves nothing behind."""

import asyncio
import contextlib
import gc
import socket
import threading
import time
import weakref

import pytest

import iwarp
import iwarp.aio
from iwarp._endpoint.queues.cq import RecvStall, channel_of
from iwarp._endpoint.transport import linger
from tests import wire
from tests.endpoint.fronts import plain
from tests.peer import wait_until

REMOTE = iwarp.RemoteBuffer(7, 0, 8)


def is_final(error):
    return isinstance(error, ConnectionError) and not isinstance(error, TimeoutError)


def raised_by(call):
    with pytest.raises(iwarp.Error) as caught:
        call()
    return caught.value


def without_its_rtr(rig):
    listener = rig.listen()
    rig.scripted_client(listener, wire.request(data=wire.block(rtr=["write"])))
    conn = rig.keep(listener.next_request(20).accept(handshake_timeout=0.05))
    with pytest.raises(iwarp.Timeout, match="no RTR"):
        conn.recv(20)
    return conn


def with_half_a_send(rig):
    conn, _ = rig.against_model()
    with pytest.raises(iwarp.Timeout, match="half sent"):
        conn.send(bytes(128 << 20), timeout=0.1)
    return conn


@pytest.mark.parametrize("killed", [without_its_rtr, with_half_a_send])
def test_only_the_first_call_on_a_dead_connection_times_out(rig, killed):
    conn = killed(rig)
    conn.post_send(b"late")
    errors = [conn.cq.wait(20).error]
    errors += map(
        raised_by,
        [
            lambda: conn.recv(20),
            lambda: conn.recv_into(bytearray(8), 20),
            lambda: conn.send(b"late"),
            lambda: conn.read(REMOTE),
            lambda: conn.cq.wait(20),
            lambda: conn.cq.wait_many(20),
        ],
    )
    assert [error for error in errors if not is_final(error)] == []
    assert all(str(conn.error) in str(error) for error in errors)
    assert isinstance(conn.error, iwarp.Timeout)


def test_a_listener_whose_one_client_said_nothing_times_out_once(rig):
    with socket.create_server(("127.0.0.1", 0)) as server:
        rig.keep(socket.create_connection(server.getsockname()))
        listener = rig.listen(sock=server.accept()[0], timeout=0.05)
    first, second = (raised_by(lambda: listener.next_request(20)) for _ in range(2))
    assert (isinstance(first, iwarp.Timeout), is_final(second)) == (True, True)


@pytest.mark.parametrize("receives", [{"receives": "posted"}, {"recv_size": 8}], ids=str)
def test_connections_that_could_not_be_handed_out_leave_a_shared_queue(rig, receives):
    cq = rig.keep(rig.api.CompletionQueue())
    options = {"cq": plain(cq), **receives}
    listener = rig.listen(timeout=0.2, **options)
    peer = rig.scripted_client(listener)
    request = listener.next_request(20)
    peer.startup()  # the rejection
    with pytest.raises(iwarp.Timeout, match="no answer"):
        request.accept()
    with pytest.raises(ValueError, match="port"):
        rig.api.connect("127.0.0.1", 0, **options)
    listener = rig.listen()
    rejecting = rig.later(lambda: listener.next_request(20).reject())
    with pytest.raises(iwarp.Rejected):
        rig.api.connect(*listener.address, **options)
    rejecting.result()
    assert (channel_of(plain(cq)).attached, cq.poll()) == ({}, [])


def test_a_dropped_connection_serves_its_peer_until_that_closes(rig):
    client, memory = rig.keep(rig.api.Connection()), bytearray(b"open")
    listener = rig.listen()
    client.connect(*listener.address, wait=False)
    server = listener.next_request(20).accept()
    remote, dropped = server.register(memory, remote_read=True).remote, weakref.ref(plain(server))
    server.send(b"ready")
    client.recv(20)
    del server
    gc.collect()
    assert client.read(remote) == b"open"
    client.close()

    def is_let_go():
        gc.collect()  # with no GIL, what another thread made is freed one collection later
        with contextlib.suppress(BufferError):
            memory.clear()
        return not (dropped() or memory)

    wait_until(is_let_go)


def test_ends_that_both_send_too_much_first_lose_nothing(rig, monkeypatch):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 0.3)
    count, size = 64, 1 << 20

    def talk(conn):
        received, timeouts, sent = [], 0, 0
        while sent < count:
            try:
                conn.send(bytes([sent]) * size)
                sent += 1
            except iwarp.Timeout:
                timeouts += 1
                received += (conn.recv(20).data for _ in range(min(8, count - len(received))))
        received += (conn.recv(20).data for _ in range(count - len(received)))
        assert received == [bytes([n]) * size for n in range(count)]
        return timeouts

    assert sum(each.result() for each in [rig.later(talk, end) for end in rig.pair()])


@pytest.mark.parametrize("second", [None, 0.05])
def test_a_second_close_leaves_the_first_its_time(rig, monkeypatch, second):
    monkeypatch.setattr(linger, "_DATA_TIMEOUT", 0.05)
    conn, peer = rig.against_model()
    conn.post_send(bytes(32 << 20))
    first = rig.later(conn.close, 60)
    wait_until(lambda: conn.closed)
    rig.later(conn.close, second)
    time.sleep(0.4)  # in which a shortened close would give up
    assert sum(len(each.payload) for each in peer.until_end()) == 32 << 20
    peer.close()
    first.result()


def test_a_relative_recording_stays_where_it_was_begun(rig, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    (other / "t.pcap").write_bytes(b"somebody else's")
    monkeypatch.chdir(tmp_path)
    listener, early = rig.listen(pcap="t.pcap"), rig.keep(rig.api.Connection(pcap="t.pcap"))
    monkeypatch.chdir(other)
    accepted = rig.later(lambda: listener.next_request(20).accept())
    early.connect(*listener.address, timeout=20).send(b"recorded")
    assert rig.keep(accepted.result()).recv(20).data == b"recorded"
    assert (other / "t.pcap").read_bytes() == b"somebody else's"
    assert b"recorded" in (tmp_path / "t.pcap").read_bytes()


def test_a_server_whose_one_client_said_nothing_raises_nowhere(monkeypatch, caplog):
    def silent(server):
        client = stack.enter_context(socket.create_connection(server.getsockname()))
        return client, {"sock": server.accept()[0], "timeout": 0.05}

    async def under_asyncio(client, options):
        async with iwarp.aio.serve(asyncio.sleep, **options):
            assert await asyncio.to_thread(client.recv, 1) == b""
            await asyncio.sleep(0)

    monkeypatch.setattr(threading, "excepthook", (uncaught := []).append)
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        client, options = silent(server)
        with iwarp.serve(list, **options):
            assert client.recv(1) == b""
        asyncio.run(under_asyncio(*silent(server)))
    gc.collect()  # which is when asyncio logs a task's exception
    assert (uncaught, [each for each in caplog.records if each.name == "asyncio"]) == ([], [])
