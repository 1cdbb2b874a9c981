"""`max_buffered`: what a listener's connections may hold between them."""

import gc
import time
import warnings

import pytest

import iwarp
from iwarp._endpoint.cm import budget
from iwarp._endpoint.queues.cq import RecvStall
from tests import wire
from tests.endpoint.fronts import plain
from tests.peer import wait_until

LIMIT, PART = 1 << 20, 50_000
ONE_READ = 1 << 20  # by which a connection may overshoot, before it sees that the budget is spent


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(budget, "_INTERVAL", 0.002)
    monkeypatch.setattr(budget, "_SEARCH_INTERVAL", 0.01)


class Port:
    """A listener with a small budget."""

    def __init__(self, rig, **options):
        self._rig, self.listener = rig, rig.listen(max_buffered=LIMIT, **options)
        self._budget = plain(self.listener)._requests._shared.budget.budget

    @property
    def held(self):
        return LIMIT - self._budget.left

    def charge(self, octets):
        self._budget.charge(octets)

    def settled(self):
        """What is held, once that has stopped changing."""
        while True:
            before = self.held
            time.sleep(0.03)
            if self.held == before:
                return before

    def model(self, **options):
        peer = self._rig.scripted_client(self.listener)
        conn = self._rig.keep(self.listener.next_request(20).accept(**options))
        peer.startup()
        return conn, peer

    def client(self, **options):
        return self._rig.connect_to(self.listener, options)

    def stopped(self, parts):
        """A connection whose peer has stopped inside a Send, all of which has been read."""
        (conn, peer), before = self.model(), self.held
        peer.raw(unfinished(parts))
        wait_until(lambda: self.held == before + parts * PART)
        return conn, peer

    def spend(self):
        """With whole Sends that nobody reads."""
        conn, peer = self.model()
        self._rig.later(peer.send, *(wire.send(msn, bytes(PART)) for msn in range(1, 50)))
        wait_until(lambda: self.held >= LIMIT)
        return conn


def unfinished(parts, first=0):
    offsets = range(first * PART, (first + parts) * PART, PART)
    return wire.stream(wire.send(1, bytes(PART), mo=offset, last=False) for offset in offsets)


def take(conn):
    return conn.recv(20).data if plain(conn)._qp.rq is None else conn.cq.wait(20).data


RING = {"recv_size": 8 << 20}
either_queue = pytest.mark.parametrize("options", [{}, RING], ids=["recv", "ring"])


# Memory stays bounded


@either_queue
@pytest.mark.parametrize("arrival", ["together", "in turn"])
def test_peers_that_stop_inside_a_send_hold_the_budget_and_one_message(rig, arrival, options):
    port, data = Port(rig, **options), unfinished(60)
    for _ in range(8):
        conn, peer = port.model()
        rig.later(take, conn)
        rig.later(peer.raw, data)
        if arrival == "in turn":
            port.settled()
    wait_until(lambda: port.held >= LIMIT)
    assert port.settled() <= LIMIT + 60 * PART + 2 * ONE_READ


def test_small_sends_that_are_never_read_are_bounded(rig):
    port, data = Port(rig), wire.stream(wire.send(msn, bytes(4000)) for msn in range(1, 500))
    for _ in range(8):
        rig.later(port.model()[1].raw, data)
    wait_until(lambda: port.held >= LIMIT)
    assert port.settled() <= LIMIT + 2 * ONE_READ


def test_large_sends_that_are_never_read_are_bounded_and_not_lost(rig):
    size = 2 << 20
    port = Port(rig, max_message=size)
    pairs = [port.client() for _ in range(8)]
    for number, (client, _) in enumerate(pairs):
        client.post_send(bytes([number]) * size)
    wait_until(lambda: port.held >= LIMIT)
    assert port.settled() <= LIMIT + 2 * size + ONE_READ
    for number, (_, server) in reversed(list(enumerate(pairs))):
        assert server.recv(20).data == bytes([number]) * size
    assert port.held == 0


def test_a_connection_that_the_listener_did_not_accept_is_not_charged(rig):
    port = Port(rig)
    client, server = port.client()
    server.send(bytes(2 * LIMIT))
    wait_until(lambda: client.counters.messages_received["send"])
    assert port.held == 0


# Healthy clients


@either_queue
def test_clients_that_are_larger_together_than_the_budget_all_get_through(rig, options):
    port, sizes = Port(rig, **options), [LIMIT * 3 // 2, 10, LIMIT // 2]
    pairs = [port.client() for _ in range(10)]
    taking = [rig.later(lambda conn=conn: [len(take(conn)) for _ in sizes]) for _, conn in pairs]
    for size in sizes:
        for client, _ in pairs:
            client.post_send(bytes(size))
    assert [each.result() for each in taking] == [sizes] * 10
    assert port.held == 0


def test_a_server_that_takes_its_clients_in_turn_is_not_deadlocked(rig):
    port = Port(rig)
    pairs = [port.client() for _ in range(4)]
    for client, _ in pairs:
        for _ in range(2):
            client.post_send(bytes(LIMIT))
    assert [len(server.recv(20).data) for _, server in pairs * 2] == [LIMIT] * 8


def test_a_client_that_we_have_kept_waiting_has_not_stopped(rig, monkeypatch):
    monkeypatch.setattr(budget, "STOPPED", 0.2)
    port = Port(rig)
    port.spend()
    port.charge(4 * PART)  # so that no overdraft is given unasked
    conn, peer = port.model(max_message=4 * PART)
    rig.later(peer.raw, unfinished(3) + wire.fpdu(wire.send(1, mo=3 * PART)))
    wait_until(lambda: plain(conn)._transport.engine.starved)
    time.sleep(0.3)
    assert len(conn.recv(20).data) == 3 * PART


def test_a_slow_client_is_not_ended(rig, monkeypatch):
    monkeypatch.setattr(budget, "STOPPED", 0.5)
    port = Port(rig)
    port.spend()
    conn, peer = port.model()
    taking, data = rig.later(conn.recv, 20), unfinished(2)
    peer.raw(data[:-70])
    for octet in data[-70:]:
        time.sleep(0.01)
        peer.raw(bytes([octet]))
    peer.send(wire.send(1, mo=2 * PART))
    assert len(taking.result().data) == 2 * PART


def test_small_messages_and_one_sided_traffic_pass_a_spent_budget(rig):
    port = Port(rig)
    port.spend()
    client, server = port.client()
    rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
    remote = server.register(bytearray(LIMIT), **rights).remote
    for number in range(5):
        client.write(data := bytes([number]) * LIMIT, remote, timeout=20)
        assert client.read(remote, timeout=20) == data
        assert client.fetch_add(remote, 0, timeout=20) == int.from_bytes(data[:8])
        client.send(b"question")
        assert server.recv(20).data == b"question"
    assert port.held >= LIMIT


def test_a_server_can_read_for_one_small_request_while_the_next_is_unread(rig, monkeypatch):
    monkeypatch.setattr(RecvStall, "TIMEOUT", 1)
    port = Port(rig)
    port.spend()
    client, server = port.client()
    remote = client.register(b"data", remote_read=True).remote
    for _ in range(3):
        client.send(remote.pack())
    for _ in range(3):
        assert server.read(iwarp.RemoteBuffer.unpack(server.recv(20).data)) == b"data"


# Peers that have stopped


def test_a_stopped_peer_is_left_alone_while_there_is_room(rig, monkeypatch):
    monkeypatch.setattr(budget, "STOPPED", 0.01)
    port = Port(rig)
    conn, peer = port.stopped(10)
    client, server = port.client()
    client.send(bytes(5 * PART))
    server.recv(20)
    assert peer.during(0.1) == []
    peer.send(wire.send(1, mo=10 * PART))
    assert len(conn.recv(20).data) == 10 * PART


def test_stopped_peers_are_ended_largest_first_and_only_as_needed(rig, monkeypatch):
    monkeypatch.setattr(budget, "STOPPED", 0.2)
    port = Port(rig)
    (small, _), (large, peer), (idle, _) = port.stopped(2), port.stopped(16), port.model()
    client, server = port.client()
    for _ in range(20):  # which nobody reads yet, so that no overdraft can help
        client.send(bytes(PART // 2))
    assert peer.until_end()[-1].opcode == wire.TERMINATE
    with pytest.raises(iwarp.ConnectionLost, match=r"sent nothing.*max_buffered"):
        large.recv(20)
    wait_until(lambda: server.counters.messages_received["send"] == 20)
    assert (small.error, idle.error, server.error) == (None, None, None)


@either_queue
def test_a_healthy_client_gets_past_peers_that_stop_with_the_overdraft(rig, monkeypatch, options):
    monkeypatch.setattr(budget, "STOPPED", 0.2)
    port = Port(rig, **options)
    for _ in range(3):
        conn, peer = port.model()
        rig.later(take, conn)
        rig.later(peer.raw, unfinished(30))
    wait_until(lambda: port.held >= LIMIT)
    client, server = port.client()
    client.post_send(bytes(2 * LIMIT))
    assert len(take(server)) == 2 * LIMIT


def test_a_peer_that_trickles_cannot_keep_the_overdraft_for_ever(rig, monkeypatch):
    monkeypatch.setattr(budget, "STOPPED", 600)
    monkeypatch.setattr(budget, "LONGEST_OVERDRAFT", 0.3)
    port = Port(rig)
    conn, peer = port.model()
    peer.raw(unfinished(45))
    wait_until(lambda: port.held == 45 * PART)
    client, server = port.client()
    client.post_send(bytes(LIMIT // 2))
    assert len(server.recv(20).data) == LIMIT // 2
    assert "kept others waiting" in str(conn.error)


# Giving it back

ENDINGS = {
    "close": lambda conn, peer: (conn.disconnect(), peer.close()),
    "close, and a silent peer": lambda conn, peer: conn.close(0),
    "abrupt": lambda conn, peer: conn.disconnect(abrupt=True),
    "fin": lambda conn, peer: peer.close(),
    "reset": lambda conn, peer: peer.reset(),
    "terminate": lambda conn, peer: peer.send(wire.terminate("00000000")),
    "violation": lambda conn, peer: peer.send(wire.write(0xBAD, 0, b"x")),
}


@either_queue
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_unfinished_send_is_given_back_at_every_ending(rig, ending, options):
    port = Port(rig, **options)
    conn, peer = port.stopped(3)
    ENDINGS[ending](conn, peer)
    wait_until(lambda: port.held == 0)


@pytest.mark.parametrize("ending", [None, "abrupt", "fin", "reset", "violation"])
@pytest.mark.parametrize("then", ["recv", "recv_into", "close", "drop"])
def test_an_unread_send_is_given_back_however_it_goes(rig, monkeypatch, ending, then):
    monkeypatch.setattr(warnings, "warn", lambda *args, **kwargs: None)
    port = Port(rig)
    peer = rig.scripted_client(port.listener)
    conn = port.listener.next_request(20).accept()
    peer.startup()
    peer.send(wire.send(1, bytes(PART)))
    wait_until(lambda: port.held > PART)
    if ending:
        ENDINGS[ending](conn, peer)
        wait_until(lambda: conn.error)
    if then == "drop":
        conn = None
        gc.collect()
    elif then == "close":
        rig.keep(conn).close(0)
    else:
        getattr(rig.keep(conn), then)(*[bytearray(PART)] * (then == "recv_into"))
    wait_until(lambda: port.held == 0)


@pytest.mark.parametrize(("limit", "kind"), [(0, ValueError), (None, TypeError)])
def test_what_is_no_budget(api, limit, kind):
    with pytest.raises(kind, match="max_buffered"):
        api.listen(max_buffered=limit)
