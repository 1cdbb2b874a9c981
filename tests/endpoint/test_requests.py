"""What programs that trade requests and responses need: rings, `wait_for` and `deregister`."""

import numpy
import pytest

import iwarp
from tests import wire
from tests.endpoint.fronts import plain
from tests.peer import wait_until

REMOTE = iwarp.RemoteBuffer(7, 0, 8)


def received(conn):
    return conn.counters.messages_received["send"]


# Rings of receives


def test_a_ring_is_ready_for_sends_that_come_with_the_request(rig):
    listener = rig.listen(recv_size=8, recv_depth=2)
    early = wire.request() + wire.stream([wire.send(1, b"first"), wire.send(2)])
    rig.scripted_client(listener, early)
    conn = rig.keep(listener.next_request(20).accept())
    first, second = conn.cq.wait(20), conn.cq.wait(20)
    assert (first.op, first.data, first.length, first.id) == ("recv", b"first", 5, None)
    assert (second.data, second.length) == (b"", 0)


def test_a_ring_fills_again_as_its_completions_are_taken(rig):
    cq = rig.keep(rig.api.CompletionQueue(depth=1))
    conn, peer = rig.against_model(recv_size=8, recv_depth=2, cq=cq)
    for msn in range(1, 40, 2):
        peer.send(wire.send(msn, b"ab", last=False), wire.send(msn, b"%d" % msn, mo=2))
        peer.send(wire.untagged(wire.IMMEDIATE, 0, msn + 1, b"8 octets"))
        assert [cq.wait(20).data, cq.wait(20).immediate] == [b"ab%d" % msn, b"8 octets"]
    conn.post_send(b"the ring has reserved no place")
    assert cq.wait(20).data is None
    peer.send(*(wire.send(msn) for msn in (41, 42, 43)))
    assert peer.until_end()[-1].code == (1, 2, 2)
    ends = [(each.data, each.error) for each in (cq.wait(20) for _ in range(3))]
    assert ends == [(b"", None), (b"", None), (None, conn.error)]


def test_a_send_beyond_a_rings_size_ends_the_connection(rig):
    conn, peer = rig.against_model(recv_size=8)
    peer.send(wire.send(1, bytes(9)))
    with pytest.raises(iwarp.Terminated, match="longer than the 8 octets"):
        conn.cq.wait(20)


def test_a_shared_ring_keeps_the_receive_of_a_connection_that_dies(rig):
    cq = rig.keep(rig.api.CompletionQueue())
    srq = rig.api.wrap(iwarp.SharedReceiveQueue(plain(cq), depth=1, size=8))
    (dying, its_peer), (conn, peer) = (rig.against_model(srq=srq) for _ in range(2))
    its_peer.send(wire.send(1, b"half", last=False))
    its_peer.close()
    wait_until(lambda: dying.error)
    stag = conn.register(bytearray(1), remote_write=True).stag
    peer.send(wire.send(1, b"whole", wire.SEND_SE_INV, stag=stag))
    done = cq.wait(20)
    assert (done.connection, done.data) == (plain(conn), b"whole")
    assert (done.solicited, done.invalidated) == (True, stag)
    srq.close()
    assert cq.poll() == []


@pytest.mark.parametrize("option", ["cq", "recv_cq"])
def test_a_ring_tells_a_queue_of_the_programs_that_its_connection_has_ended(rig, option):
    cq = rig.keep(rig.api.CompletionQueue(depth=1))
    conn, peer = rig.against_model(recv_size=8, **{option: cq})
    peer.send(wire.send(1, b"last"))
    peer.close()
    last, end = cq.wait(20), cq.wait(20)
    assert (last.data, end.op, end.data, end.connection) == (b"last", "recv", None, plain(conn))
    assert isinstance(end.error, ConnectionError)
    conn.close()
    assert cq.poll() == []
    other, _ = rig.against_model(cq=cq)  # the queue still has its one place, and no more
    other.post_send(b"")
    with pytest.raises(iwarp.QueueFull):
        other.post_send(b"")


def test_mistakes_with_a_ring(rig):
    conn, _ = rig.against_model(recv_size=8)
    with pytest.raises(ValueError, match="posts its own"):
        conn.post_recv(bytearray(8))
    with pytest.raises(ValueError, match="own posted receives"):
        rig.api.Connection(recv_size=8, receives="auto")
    with pytest.raises(ValueError, match="recv_size must be from 0"):
        rig.api.Connection(recv_size=-1)
    with pytest.raises(TypeError, match="size must be an integer"):
        iwarp.SharedReceiveQueue(plain(conn.cq), size="8")


# Waiting for one request


def test_wait_for_takes_its_own_completion_and_leaves_the_rest_in_order(rig):
    conn, peer = rig.against_model(recv_size=8)
    peer.send(wire.send(1, b"ring"))
    wait_until(lambda: received(conn))
    conn.post_send(b"", id=("a", 1))
    conn.post_read(REMOTE, sink := bytearray(8), id="read")
    conn.post_send(b"", id="last")
    with pytest.raises(iwarp.Timeout, match="no completion with the id 'read' came"):
        conn.cq.wait_for("read", 0.01)
    peer.send([peer.next() for _ in range(2)][1].response(b"answered"))
    assert (conn.cq.wait_for("read", 20).length, sink) == (8, b"answered")
    assert conn.cq.wait_for(("a", 1), 20).op == "send"
    assert {each.id: each.data for each in conn.cq.poll()} == {None: b"ring", "last": None}


@pytest.mark.parametrize(
    "make", [bytearray, lambda size: numpy.zeros(size, "u1"), lambda n: memoryview(bytearray(n))]
)
def test_wait_for_tells_apart_buffers_that_hold_the_same(rig, make):
    (conn, peer), first, second = rig.against_model(), make(8), make(8)
    conn.post_send(b"", id=0)
    conn.post_read(REMOTE, first, id=first)
    conn.post_read(REMOTE, second, id=second)
    _, *requests = (peer.next() for _ in range(3))
    waiting = rig.later(conn.cq.wait_for, second, 20)
    peer.send(*(each.response(bytes(8)) for each in requests))
    assert waiting.result().id is second
    with pytest.raises(iwarp.Timeout) as raised:
        conn.cq.wait_for(make(1 << 20), 0)
    assert len(str(raised.value)) < 100


def test_wait_many_takes_all_that_there_are(rig):
    conn, peer = rig.against_model()
    with pytest.raises(iwarp.Timeout):
        conn.cq.wait_many(0)
    for id in range(3):
        conn.post_send(b"", id=id)
    assert [each.id for each in conn.cq.wait_many(20)] == [0, 1, 2]
    peer.close()
    with pytest.raises(ConnectionError):
        conn.cq.wait_many(20)


def test_many_callers_each_wait_for_their_own_read(rig):
    client, server = rig.pair()
    remote = server.register(bytes(range(256)), remote_read=True).remote

    def read(first):
        for at in range(first, 256, 16):
            client.post_read(remote[at : at + 1], sink := bytearray(1), id=at)
            assert (client.cq.wait_for(at, 20).id, sink[0]) == (at, at)

    for reading in [rig.later(read, first) for first in range(16)]:
        reading.result()


def test_wait_for_ends_with_the_connection(rig):
    conn, peer = rig.against_model()
    conn.post_read(REMOTE, bytearray(8), id="read")
    waiting = rig.later(conn.cq.wait_for, "never posted")
    peer.reset()
    assert isinstance(waiting.exception(), iwarp.ConnectionLost)
    assert conn.cq.wait_for("read").status == "flushed"


# Ending a request's registrations


@pytest.mark.parametrize("which", [None, 0, 1, 2], ids=["none", "first", "second", "another"])
def test_deregister_closes_whatever_the_response_invalidated(rig, which):
    (conn, peer), buffers = rig.against_model(), [bytearray(1) for _ in range(3)]
    regions = [conn.register(each, remote_write=True) for each in buffers]
    opcode, stag = (wire.SEND, 0) if which is None else (wire.SEND_INV, regions[which].stag)
    peer.send(wire.send(1, b"", opcode, stag=stag))
    invalidated = conn.recv(20).invalidated
    if which == 2:
        with pytest.raises(iwarp.ProtocolError, match=f"invalidated STag {stag:#010x}, and 0x"):
            conn.deregister(*regions[:2], invalidated=invalidated)
    else:
        conn.deregister(*regions[:2], invalidated=invalidated)
    assert [each.valid for each in regions] == [False, False, which != 2]
    buffers[0].clear(), buffers[1].clear()


def test_deregister_closes_nothing_if_it_is_given_something_else(rig):
    conn, _ = rig.against_model()
    region = conn.register(bytearray(1))
    with pytest.raises(TypeError, match="not RemoteBuffer"):
        conn.deregister(region, region.remote)
    with pytest.raises(TypeError, match="invalidated must be an integer, not RemoteBuffer"):
        conn.deregister(region, invalidated=region.remote)
    assert region.valid


# Depths that follow the peer's


@pytest.mark.parametrize(
    ("asked", "options", "answer", "agreed"),
    [
        ((128, 0), {}, (16, 16), (16, 16)),
        ((128, 0), {"ord": "peer"}, (16, 128), (16, 128)),
        ((128, 64), {"ird": "peer", "ord": "peer"}, (64, 128), (64, 128)),
        ((2, 3), {"ird": "peer", "ord": "peer"}, (3, 2), (3, 2)),
        ((0x3FFF, 0x3FFF), {"ird": "peer", "ord": "peer"}, (0x3FFF, 0x3FFF), (16, 16)),
    ],
)
def test_a_listener_can_take_the_peers_depths(rig, asked, options, answer, agreed):
    listener = rig.listen(**options)
    peer = rig.scripted_client(listener, wire.request(data=wire.block(*asked)))
    conn = rig.keep(listener.next_request(20).accept())
    assert peer.startup() == wire.reply(data=wire.block(*answer))
    assert (conn.negotiated.ird, conn.negotiated.ord) == agreed


def test_only_a_revision_2_request_has_depths_to_take(rig):
    _, server = rig.pair({"ird": "peer", "ord": "peer"}, revision=1)
    assert (server.negotiated.ird, server.negotiated.ord) == (16, 16)
    with pytest.raises(ValueError, match="for a responder"):
        rig.api.connect("127.0.0.1", 1, ord="peer")


def test_wait_many_takes_the_oldest_up_to_its_limit(rig):
    client, _ = rig.pair()
    for id in range(5):
        client.post_send(b"", id=id)
    client.flush()
    with pytest.raises(ValueError, match="limit"):
        client.cq.wait_many(20, limit=0)
    taken = [[each.id for each in client.cq.wait_many(20, limit=3)] for _ in range(2)]
    assert taken == [[0, 1, 2], [3, 4]]
