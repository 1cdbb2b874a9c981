"""Posted work, and the queues that it goes through."""

import selectors
import sys

import pytest

import iwarp
from iwarp import Op, Status
from tests import wire
from tests.endpoint.fronts import plain
from tests.peer import wait_until

POSTED = {"receives": "posted"}
OPEN = {"remote_read": True, "remote_write": True, "remote_atomic": True}
REMOTE = iwarp.RemoteBuffer(9, 0, 4)


def take(cq, count):
    completions = [cq.wait(20) for _ in range(count)]
    assert cq.poll() == []
    return completions


def code(error):
    return error.layer, error.etype, error.code


@pytest.mark.rfc(5040, "5.5")
def test_each_verb_completes_in_order_with_its_id(rig):
    client, server = rig.pair(POSTED)
    memory, halves, inbox = bytearray(16), [bytearray(2), bytearray(3)], bytearray(9)
    remote = server.register(memory, **OPEN, offset=2**40).remote
    server.post_recv(inbox, id="r")
    server.post_recv([], id="i")
    client.post_write([b"ab", b"", b"cde"], remote, id=1)
    client.post_read(remote[:5], halves, id=2)
    client.post_fetch_add(remote[8:], 5, id=3)
    client.post_cmp_swap(remote[8:], 5, 7, id=4)
    client.post_send(b"hello", id=5, solicited=True)
    client.post_immediate(b"12345678", id=6)
    assert [(c.id, c.op, c.length, c.original, c.status) for c in take(client.cq, 6)] == [
        (1, Op.WRITE, 5, None, Status.DONE),
        (2, Op.READ, 5, None, Status.DONE),
        (3, Op.FETCH_ADD, 8, 0, Status.DONE),
        (4, Op.CMP_SWAP, 8, 5, Status.DONE),
        (5, Op.SEND, 5, None, Status.DONE),
        (6, Op.IMMEDIATE, 8, None, Status.DONE),
    ]
    assert take(server.cq, 2) == [
        iwarp.Completion("r", Op.RECV, server, 5, solicited=True),
        iwarp.Completion("i", Op.RECV, server, 0, immediate=b"12345678"),
    ]
    assert (halves, inbox[:5]) == ([b"ab", b"cde"], b"hello")
    assert int.from_bytes(memory[8:], sys.byteorder) == 7


def test_receives_and_regions_can_come_before_the_handshake(api, rig):
    listener = rig.listen(private_data=b"from the listener", ird=3)
    client, server = (rig.keep(api.Connection(**POSTED)) for _ in range(2))
    inboxes = bytearray(2), bytearray(2)
    for conn, inbox in zip((client, server), inboxes, strict=True):
        conn.post_recv(inbox)
    with pytest.raises(ValueError, match="not established"):
        client.post_send(b"")
    with pytest.raises(TypeError, match="'receives' is fixed"):
        client.connect(*listener.address, receives="auto")
    region = client.register(b"shown", remote_read=True)

    def answer():
        request = listener.next_request(20)
        server.accept(request).post_send(b"<-", signalled=False)
        return server.read(iwarp.RemoteBuffer.unpack(request.private_data))

    answered = rig.later(answer)
    client.connect(*listener.address, private_data=region.remote.pack()).send(b"->")
    assert [take(conn.cq, 1)[0].length for conn in (client, server)] == [2, 2]
    assert (inboxes, answered.result()) == ((b"<-", b"->"), b"shown")
    assert (client.negotiated.private_data, client.negotiated.ord) == (b"from the listener", 3)


def test_posted_receives_survive_a_fallback(api, rig):
    listener, client = rig.listen(revision=1), rig.keep(api.Connection(**POSTED))
    client.post_recv(bytearray(4), id="kept")
    rig.later(lambda: rig.keep(listener.next_request(20).accept()).send(b"data"))
    assert client.connect(*listener.address).cq.wait(20) == iwarp.Completion(
        "kept", Op.RECV, client, 4
    )


@pytest.mark.rfc(5040, "5.3")
def test_a_send_that_finds_no_receive(rig):
    client, server = rig.pair(POSTED)
    server.post_recv(bytearray(8))
    client.send(b"one")
    client.send(b"two")
    assert take(server.cq, 1)[0].length == 3
    for end in (server, client):
        assert code(wait_until(lambda end=end: end.error)) == (1, 2, 2)
        assert "no receive was posted" in str(end.error)


@pytest.mark.rfc(5040, "5.3")
def test_a_send_too_long_for_its_receive(rig):
    client, server = rig.pair(POSTED)
    server.post_recv([bytearray(2), bytearray(1)])
    client.send(b"four")
    assert code(take(server.cq, 1)[0].error) == (1, 2, 5)


def test_a_connection_with_no_receive_queue(rig):
    client, server = rig.pair({"receives": "none", "rtr": "send"})
    assert client.read(server.register(b"data", remote_read=True).remote) == b"data"
    for call in (server.recv, lambda: server.post_recv(bytearray(1))):
        with pytest.raises(ValueError, match="needs a connection with receives="):
            call()
    client.send(b"")
    assert code(wait_until(lambda: client.error)) == (1, 2, 2)


@pytest.mark.rfc(5041, "6.2.2")
def test_a_reset_flushes_everything_once(rig):
    conn, peer = rig.against_model(**POSTED, ord=2)
    for n in range(5):
        conn.post_recv(bytearray(8), id=f"recv {n}")
    for n in range(3):
        conn.post_read(REMOTE, bytearray(4), id=f"read {n}", signalled=n != 1)
    peer.send(wire.send(1, b"part", last=False))
    peer.reset()
    wait_until(lambda: conn.error)
    conn.post_send(b"late", id="send 0")
    flushed = take(conn.cq, 9)
    assert {(c.status, type(c.error)) for c in flushed} == {(Status.FLUSHED, iwarp.ConnectionLost)}
    assert [c.id for c in flushed if c.op is Op.RECV] == [f"recv {n}" for n in range(5)]
    assert [(c.op, c.id) for c in flushed if c.op is not Op.RECV] == [
        *((Op.READ, f"read {n}") for n in range(3)),
        (Op.SEND, "send 0"),
    ]


def test_a_close_finishes_sends_and_flushes_receives(rig):
    client, server = rig.pair(**POSTED)
    client.post_recv(bytearray(1), id="unused")
    client.post_send(bytes(12 << 20), id="large")
    client.close()
    client.post_recv(bytearray(1), id="late")
    assert [(c.id, c.status) for c in take(client.cq, 3)] == [
        ("large", Status.DONE),
        ("unused", Status.FLUSHED),
        ("late", Status.FLUSHED),
    ]
    assert len(server.recv(20).data) == 12 << 20


def test_a_connect_that_fails_flushes_its_receives(api, rig):
    listener, client = rig.listen(), api.Connection(**POSTED)
    client.post_recv(bytearray(1))
    rig.later(lambda: listener.next_request(20).reject())
    with pytest.raises(iwarp.Rejected):
        client.connect(*listener.address)
    assert isinstance(take(client.cq, 1)[0].error, iwarp.Rejected)


def test_a_posted_buffer_is_held_until_its_completion(rig):
    conn, peer = rig.against_model(**POSTED)
    sink, inbox = bytearray(4), bytearray(4)
    conn.post_read(REMOTE, sink)
    conn.post_recv(inbox)
    for buffer in (sink, inbox):
        with pytest.raises(BufferError):
            buffer.clear()
    peer.send(peer.next().response(b"data"), wire.send(1, b"x"))
    take(conn.cq, 2)
    sink.clear()
    inbox.clear()


@pytest.mark.rfc(7306, "6.4")
def test_write_then_immediate_data(rig):
    client, server = rig.pair(POSTED)
    memory, data = bytearray(2 << 20), b"x" * (2 << 20)
    for n in range(2):
        server.post_recv(bytearray(8), id=n)
    with client.batch() as batch:
        batch.post_write(data, server.register(memory, **OPEN).remote)
        batch.post_immediate(b"finished", solicited=True)
    [completion] = take(server.cq, 1)
    assert (completion.id, completion.immediate, completion.solicited) == (0, b"finished", True)
    assert memory == data


@pytest.mark.rfc(5040, "5.3")
def test_a_gathered_send_with_invalidate_then_a_write(rig):
    client, server = rig.pair(POSTED)
    region, inbox = server.register(bytearray(8), **OPEN), bytearray(10)
    server.post_recv(inbox)
    client.post_send([b"a", b"bc", b"def", b"ghij"], invalidate=region.remote)
    [completion] = take(server.cq, 1)
    assert (completion.invalidated, completion.length, inbox) == (region.stag, 10, b"abcdefghij")
    client.post_write(b"x", region.remote)
    assert code(wait_until(lambda: client.error)) == (1, 1, 0)


def test_unsignalled_work_is_silent_and_frees_its_places(api, rig):
    cq = rig.keep(api.CompletionQueue(depth=4))
    client, server = rig.pair(cq=cq, send_depth=4)
    remote = server.register(bytearray(1), **OPEN).remote
    for turn in range(10):
        for n in range(4):
            client.post_write(b"x", remote, id=(turn, n), signalled=n == 3)
        assert take(cq, 1)[0].id == (turn, 3)


def test_a_fence(rig):
    conn, peer = rig.against_model()
    conn.post_read(REMOTE, bytearray(4))
    conn.post_send(b"fenced", fence=True)
    [request] = [peer.next(), *peer.during(0.1)]
    peer.send(request.response(b"data"))
    assert peer.next().payload == b"fenced"


@pytest.mark.rfc(5042, "6.4.3.2")
def test_full_queues_refuse_at_the_call(api, rig):
    cq = rig.keep(api.CompletionQueue(depth=5))
    conn, peer = rig.against_model(**POSTED, cq=cq, send_depth=2, recv_depth=2)
    for n in range(2):
        conn.post_read(REMOTE, bytearray(4), id=n)
        conn.post_recv(bytearray(4), id=n)
    with pytest.raises(iwarp.QueueFull, match=r"send queue.*2 deep"):
        conn.post_send(b"")
    with pytest.raises(iwarp.QueueFull, match=r"receive queue.*2 deep"):
        conn.post_recv(bytearray(4))
    peer.send(wire.send(1), wire.send(2))
    wait_until(lambda: conn.counters.messages_received["send"] == 2)
    conn.post_recv(bytearray(4))
    with pytest.raises(iwarp.QueueFull, match=r"completion queue.*5 deep"):
        conn.post_recv(bytearray(4))
    assert [completion.id for completion in cq.poll(1)] == [0]
    conn.post_recv(bytearray(4))
    assert conn.error is None


def test_a_batch_is_all_or_nothing(api, rig):
    cq = rig.keep(api.CompletionQueue(depth=4))
    conn, peer = rig.against_model(**POSTED, cq=cq)

    def post(sends, receives, last=b""):
        with conn.batch() as batch:
            for _ in range(receives):
                batch.post_recv(bytearray(1))
            for n in range(sends):
                batch.post_send(bytes([n]), id=n)
            batch.post_send(last, id="last")
        return batch

    with pytest.raises(iwarp.QueueFull):
        post(2, 2)
    with pytest.raises(TypeError):
        post(1, 1, "text")
    with pytest.raises(ValueError, match="inside its `with`"):
        post(2, 1).post_send(b"")
    assert [completion.id for completion in take(cq, 3)] == [0, 1, "last"]
    assert [peer.next().msn for _ in range(3)] == [1, 2, 3]


def test_shared_completion_and_receive_queues(api, rig):
    cq = rig.keep(api.CompletionQueue())
    srq = api.wrap(iwarp.SharedReceiveQueue(plain(cq), depth=4))
    listener, buffers = rig.listen(srq=srq), [bytearray(1) for _ in range(4)]
    for n, buffer in enumerate(buffers):
        srq.post_recv(buffer, id=n)
    with pytest.raises(iwarp.QueueFull):
        srq.post_recv(bytearray(1))
    pairs = [rig.connect_to(listener) for _ in range(3)]
    for n, (client, server) in enumerate(pairs):
        client.send(bytes([n]))
        assert take(cq, 1) == [iwarp.Completion(n, Op.RECV, server, 1)]
        server.close()  # the queue's other receives stay posted
    srq.close()
    [unused] = take(cq, 1)
    assert (unused.id, unused.status, unused.connection) == (3, Status.FLUSHED, None)
    assert buffers[:3] == [b"\0", b"\1", b"\2"]
    with pytest.raises(iwarp.Closed):
        srq.post_recv(bytearray(1))


def test_receives_may_complete_on_a_queue_of_their_own(api, rig):
    receipts = rig.keep(api.CompletionQueue())
    client, server = rig.pair(**POSTED, recv_cq=receipts)
    client.post_recv(bytearray(1), id="in")
    client.post_send(b"", id="out")
    server.send(b"x")
    assert (take(receipts, 1)[0].id, take(client.cq, 1)[0].id) == ("in", "out")


def test_a_queues_descriptor_is_readable_while_it_holds_completions(rig):
    client, server = rig.pair(POSTED)
    with selectors.DefaultSelector() as selector:
        selector.register(server.cq, selectors.EVENT_READ)
        assert not selector.select(0)
        for _ in range(2):
            server.post_recv(bytearray(1))
            client.send(b"x")
        client.flush()
        for _ in range(2):
            assert selector.select(20)
            assert len(server.cq.poll(1)) == 1
        assert not selector.select(0)


def test_waiting_for_a_solicited_completion(rig):
    client, server = rig.pair(POSTED)
    for n in range(2):
        server.post_recv(bytearray(1), id=n)
    client.send(b"")
    client.flush()
    with pytest.raises(iwarp.Timeout, match="solicited"):
        server.cq.wait(0.02, solicited=True)
    client.send(b"", solicited=True)
    assert [server.cq.wait(20, solicited=True).id for _ in range(2)] == [0, 1]


def test_closing_a_queue_wakes_waiters_and_loses_nothing(api, rig):
    cq = api.CompletionQueue()
    client, _ = rig.pair(**POSTED, cq=cq)
    client.post_recv(bytearray(1), id="pending")
    waiting = rig.later(list, cq)
    cq.close()
    assert waiting.result() == []
    with pytest.raises(iwarp.Closed):
        client.post_send(b"")
    client.close()
    assert [completion.id for completion in cq.poll()] == ["pending"]


def test_atomics_by_call(rig):
    client, server = rig.pair()
    memory = bytearray((9).to_bytes(8, sys.byteorder))
    remote = server.register(memory, remote_atomic=True).remote
    assert (client.fetch_add(remote, 5), client.fetch_add(remote, -4)) == (9, 14)
    assert (client.cmp_swap(remote, 9, 1), client.cmp_swap(remote, 10, 0x1FF)) == (10, 10)
    assert client.fetch_add(remote, 1, mask=0x80) == 0x1FF
    assert client.cmp_swap(remote, 0xF00, 0xAB, compare_mask=0x1FF, swap_mask=0xF) == 0x100
    assert int.from_bytes(memory, sys.byteorder) == 0x10B


def test_a_connections_own_queue_ends_with_it(rig):
    client, server = rig.pair(**POSTED)
    client.post_recv(bytearray(1), id="pending")
    taking = rig.later(list, client.cq)
    server.close()
    assert [completion.id for completion in taking.result()] == ["pending"]
    assert list(server.cq) == []


def test_flush_is_fenced(rig):
    conn, peer = rig.against_model()
    conn.post_read(REMOTE, bytearray(4))
    flushing = rig.later(conn.flush)
    [request] = [peer.next(), *peer.during(0.1)]
    peer.send(request.response(b"data"))
    peer.send(peer.next().response())
    flushing.result()
