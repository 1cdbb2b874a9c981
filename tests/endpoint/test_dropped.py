"""Listeners and connections that the application lets go of without closing them."""

import gc
import socket
import warnings
import weakref

import pytest

import iwarp
from iwarp._endpoint import queue_pair
from iwarp._endpoint.transport import linger
from tests import wire
from tests.endpoint.delivering import (
    HUGE,
    MESSAGES,
    Program,
    linux_only,
    narrow_model,
    narrow_port,
    whole,
)
from tests.endpoint.fronts import plain
from tests.peer import wait_until


class Memory(bytearray):
    """It can be weakly referred to."""


@pytest.fixture(autouse=True)
def warned(monkeypatch):
    """`pytest.warns` would keep the objects alive, and need not see other threads."""
    texts = []

    def warn(text, category, **where):
        assert category is ResourceWarning
        texts.append(text)

    monkeypatch.setattr(warnings, "warn", warn)
    monkeypatch.setattr(queue_pair, "_RECHECKS", (0.005, 0.02))
    return texts


def collected(reference):
    return wait_until(lambda: (reference() and gc.collect(), reference() is None)[1])


class Held:
    """The only reference to a connection, whose peer is a model."""

    def __init__(self, rig, **options):
        with rig.api.listen(sock=narrow_port()) as listener:
            self.peer = narrow_model(rig, listener.address)
            self.conn = listener.next_request(20).accept(**options)
        self.peer.startup()
        self.peer.send(wire.write(1, 0))
        wait_until(lambda: self.conn.counters.fpdus_received)
        self._sock = plain(self.conn)._transport.sock

    def drop(self):
        reference, self.conn = weakref.ref(plain(self.conn)), None
        collected(reference)

    def is_served(self):
        assert self.peer.during(0.05) == []  # in which it has been looked at again
        self.peer.send(wire.read_request(1, 0, 0, 0))
        return self.peer.next().opcode == wire.READ_RESPONSE

    def is_closed(self):
        return self._sock.fileno() < 0


def test_a_dropped_listener_rejects_its_clients_and_frees_its_port(api, rig, warned):
    listener = api.listen()
    address, peer = listener.address, rig.scripted_client(listener)
    wait_until(lambda: plain(listener)._requests._untaken)  # noqa: F821
    reference = weakref.ref(plain(listener))
    del listener
    collected(reference)
    assert peer.startup()[16] & wire.R
    socket.create_server(address).close()
    assert warned == [f"unclosed <Listener on 127.0.0.1:{address[1]}>"]


def test_a_request_and_its_connection_outlive_a_dropped_listener(api, rig, warned):
    listener = api.listen()
    connecting = rig.later(iwarp.connect, *listener.address)
    request = listener.next_request(20)
    del listener
    wait_until(lambda: warned)
    rig.keep(request.accept()).send(b"hello")
    assert rig.keep(connecting.result()).recv(20).data == b"hello"


def test_a_listener_with_a_handler_goes_on(api, rig, warned):
    listener = api.listen(on_event=lambda event: event.request.reject(b"here"))
    address, requests = listener.address, plain(listener)._requests
    reference = weakref.ref(plain(listener))
    del listener
    collected(reference)
    with pytest.raises(iwarp.Rejected) as caught:
        iwarp.connect(*address)
    assert (caught.value.private_data, warned) == (b"here", [])
    requests._loop.call_soon(requests._close_in_background)
    wait_until(lambda: requests.closed)


@pytest.mark.parametrize("how", ["closed", "ended", "never connected"])
def test_what_needs_no_close_gets_no_warning(api, rig, warned, how):
    held = Held(rig)
    held.peer.close()
    wait_until(lambda: held.conn.error)
    if how != "ended":
        held.conn.close()
    if how == "never connected":
        held.conn = api.Connection()
    held.drop()
    assert (warned, wait_until(held.is_closed)) == ([], True)


@linux_only
@pytest.mark.parametrize("had", ["nothing", "unread Sends", "a region", "its own queue"])
def test_a_dropped_connection_delivers_and_closes_in_order(rig, warned, had):
    held = Held(rig, max_unread=1)
    if had == "unread Sends":
        held.peer.send(wire.send(1))
        wait_until(lambda: held.conn.counters.messages_received["send"])
    elif had == "a region":
        held.conn.register(b"x", remote_read=True).close()
    elif had == "its own queue":
        held.conn.cq.poll()
    for message in MESSAGES:
        held.conn.send(message)
    port = held.conn.peer[1]
    held.drop()
    held.peer.send(wire.send(1 + (had == "unread Sends")))
    segments = held.peer.until_end()
    assert (whole(segments), segments[-1].opcode) == (MESSAGES, wire.SEND)
    held.peer.close()
    wait_until(held.is_closed)
    [text] = warned
    assert text.startswith(f"unclosed <Connection to 127.0.0.1:{port}")


def test_a_dropped_connection_does_not_wait_for_ever_for_its_peers_close(rig, monkeypatch):
    monkeypatch.setattr(linger, "_FIN_TIMEOUT", 0.01)
    held = Held(rig)
    held.drop()
    assert (held.peer.until_end(), wait_until(held.is_closed)) == ([], True)


def test_a_connection_dropped_during_set_up_closes(api, rig, warned):
    listener = rig.scripted_listener()
    conn, peer = api.connect(*listener.address, wait=False), listener.accept()
    peer.startup()
    del conn
    assert (peer.until_end(), len(warned)) == ([], 1)


def test_posted_work_is_finished_first(rig, warned):
    held = Held(rig)
    held.conn.post_send(bytes(HUGE))
    held.conn.post_read(iwarp.RemoteBuffer(7, 0, 4), into := bytearray(4))
    held.drop()
    while (segment := held.peer.next()).opcode != wire.READ_REQUEST:
        pass
    assert held.is_served()
    held.peer.send(segment.response(b"data"))
    assert (held.peer.until_end(), into, warned) == ([], b"data", [])


def test_a_posted_receive_is_filled_first(rig, warned):
    held = Held(rig, receives="posted")
    held.conn.post_recv(into := bytearray(4))
    held.drop()
    assert held.is_served()
    held.peer.send(wire.send(1, b"data"))
    assert (held.peer.until_end(), into, warned) == ([], b"data", [])


@pytest.mark.parametrize("by", ["on_event", "cq", "srq"])
def test_a_handler_or_a_shared_queue_keeps_a_connection_until_it_ends(api, rig, warned, by):
    cq = rig.keep(api.CompletionQueue())
    options = {"on_event": lambda event: None, "cq": cq, "srq": api.SharedReceiveQueue(cq, size=8)}
    held = Held(rig, **{by: options[by]})
    reference, held.conn = weakref.ref(plain(held.conn)), None
    gc.collect()
    assert (held.is_served(), reference() is not None) == (True, True)
    held.peer.close()
    wait_until(held.is_closed)
    cq.poll()
    collected(reference)
    assert warned == []


REGIONS = {
    "its own": lambda conn, memory: conn.register(memory, remote_read=True),
    "its domain's": lambda conn, memory: conn.pd.register(memory, remote_read=True),
}


@pytest.mark.parametrize("whose", REGIONS)
@pytest.mark.parametrize("end", ["close", "reset"])
def test_one_kept_for_a_region_goes_with_its_peer_despite_unread_sends(rig, warned, whose, end):
    held, memory = Held(rig, max_unread=1), Memory(b"open")
    stag, reference = REGIONS[whose](held.conn, memory).stag, weakref.ref(memory)
    held.peer.send(wire.send(1))
    wait_until(lambda: held.conn.counters.messages_received["send"])
    del memory
    held.drop()
    held.peer.send(wire.send(2), wire.send(3), wire.read_request(1, stag, 0, 4))
    assert held.peer.next().payload == b"open"
    held.peer.send(wire.send(4))
    getattr(held.peer, end)()
    wait_until(held.is_closed)
    collected(reference)
    assert warned == []


@pytest.mark.parametrize("how", ["closed", "invalidated by the peer", "shared, and closed"])
def test_one_kept_for_a_region_goes_with_the_region(rig, how):
    pd = iwarp.ProtectionDomain()
    held = Held(rig, pd=pd)
    region = (pd if "shared" in how else held.conn).register(b"open", remote_read=True)
    held.drop()
    assert held.is_served()
    if "closed" in how:
        region.close()
    else:
        held.peer.send(wire.send(1, opcode=wire.SEND_INV, stag=region.stag))
    assert held.peer.until_end() == []


@pytest.mark.parametrize("end", ["close", "abrupt", "fin", "reset", "violation", "half sent"])
def test_a_shared_domain_lets_go_of_a_connections_regions_at_its_end(rig, end):
    pd, memory = iwarp.ProtectionDomain(), bytearray(8)
    held, shared = Held(rig, pd=pd), pd.register(b"shared", remote_read=True)
    conn, peer = rig.keep(held.conn), held.peer
    region = conn.register(memory, remote_read=True, stag=5)
    windows = [conn.window(shared, 0, 1), region.window(0, 1)]
    if end == "close":
        conn.close(0)
    elif end == "abrupt":
        conn.disconnect(abrupt=True)
    elif end == "violation":
        peer.send(wire.write(0xBAD, 0, b"x"))
    elif end == "half sent":
        with pytest.raises(iwarp.Timeout):
            conn.send(bytes(HUGE), timeout=0.02)
    else:
        getattr(peer, "close" if end == "fin" else end)()
    wait_until(lambda: not any(each.valid for each in [region, *windows]))
    pd.register(b"", stag=5)
    memory.clear()
    assert shared.valid


LOOPS = """
import asyncio, gc, os, sys, time, warnings, iwarp, iwarp.aio
warnings.simplefilter("always")
def count():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))
async def main():
    listener = await iwarp.aio.listen()
    client = await iwarp.aio.connect(*listener.address, wait=False)
    server = await (await listener.next_request()).accept()
    await server.send(b"x")
    await client.recv()
    await client.send(b"y")
    return listener, client, server
async def drop():
    await main()
before = count()
asyncio.run({}())
print(count() - before)
"""


@linux_only
@pytest.mark.parametrize("main", ["main", "drop"], ids=["after the loop", "in the loop"])
def test_no_descriptor_is_left_once_an_event_loop_has_closed(main):
    status, output, errors = Program(LOOPS.format(main)).result()
    lines = [line for line in errors.splitlines() if "tracemalloc" not in line and line[0] != " "]
    assert (status, output) == (0, "0\n"), errors
    assert all("unclosed <Connection" in each or "unclosed <Listener" in each for each in lines), (
        errors
    )
    assert any("ResourceWarning: unclosed <Listener on 127.0.0.1:" in each for each in lines)
