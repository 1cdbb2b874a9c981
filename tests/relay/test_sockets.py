"""`Relay` on loopback, between scripted peers and between real endpoints."""

import os
import random
import socket
import threading
import time
import tracemalloc

import pytest

import iwarp
from iwarp.capture import Connection, Finding, dissect
from iwarp.testing import Peer, Relay, Segment
from iwarp.testing._relay import relay as relay_module
from tests import wire
from tests.peer import PATIENCE, wait_until


def send(peer, *payloads):
    peer.send(*(Segment("send", payload) for payload in payloads))


def flood(peer):
    """Sends until TCP takes no more, and returns how many FPDUs went whole."""
    peer.timeout, fpdu = 0.5, peer.frame(Segment("write", bytes(60_000), stag=1))
    for count in range(5000):
        try:
            peer.send_raw(fpdu)
        except iwarp.Timeout:
            return count
    pytest.fail("the relay took 300 MB that nobody read")


def reactions(relay):
    return relay.wait_for("end")["reactions"]


@pytest.fixture
def endpoints(stack, background):
    def connect(*faults, options=None, **relaying):
        options = options or {}
        listener = stack.enter_context(iwarp.listen(**options))
        relay = stack.enter_context(Relay(*listener.address, faults=faults, **relaying))
        accepting = background(lambda: listener.next_request(PATIENCE).accept())
        client = stack.enter_context(iwarp.connect(*relay.address, **options))
        return relay, client, stack.enter_context(accepting.result())

    return connect


@pytest.mark.parametrize(
    "faults", [[], ["cut:chance=0.3,fpdu=all,seconds=0", "delay:seconds=0.01"]]
)
@pytest.mark.parametrize(
    "options", [{}, {"revision": 1, "crc": False}, {"markers": True, "mulpdu": 1500}], ids=str
)
def test_endpoints_move_data_through_it(endpoints, options, faults):
    relay, client, server = endpoints(*faults, options=options)
    data, memory = random.Random(1).randbytes(3_000_001), bytearray(3_000_001)
    remote = server.register(memory, remote_read=True, remote_write=True).remote
    client.write(data, remote)
    assert client.read(remote) == data == memory
    client.close()
    assert reactions(relay) == {"initiator": "close", "responder": "close"}


def test_a_bad_crc_is_reported_with_the_reaction_and_recorded(endpoints, tmp_path):
    relay, client, server = endpoints("bad-crc:op=write,nth=3", pcap=tmp_path / "a.pcap")
    remote = server.register(memory := bytearray(3), remote_write=True).remote
    with pytest.raises(iwarp.Terminated, match="CRC error"):
        for at in range(3):
            client.write(b"x", remote[at : at + 1])
        client.recv(PATIENCE)
    assert memory == b"xx\0"
    reaction = relay.wait_for("reaction", side="responder", reaction="terminate")
    assert [reaction[key] for key in ("layer", "etype", "code")] == [2, 0, 2]
    assert reaction["fault"] == "bad-crc:op=write,nth=3"
    relay.wait_for("end")
    records = list(dissect(tmp_path / "a.pcap"))
    legs = {each.id: each.responder for each in records if isinstance(each, Connection)}
    spoilt = [e.connection for e in records if isinstance(e, Finding) and e.rule == "bad-crc"]
    assert (len(legs), [legs[id] for id in spoilt]) == (2, [f"127.0.0.1:{server.address[1]}"])


def test_a_refusal_of_revision_2_makes_an_initiator_fall_back(endpoints):
    relay, client, server = endpoints(revision=1)
    assert (client.negotiated.fell_back, server.negotiated.revision) == (True, 1)
    assert relay.wait_for("connection")["id"] == 2


def test_an_initiator_that_is_left_no_rtr_refuses_the_reply():
    with iwarp.serve(list) as server, Relay(*server.address, rtr="none") as relay:
        with pytest.raises(iwarp.Terminated, match="2/0/7"):
            iwarp.connect(*relay.address)
        assert relay.wait_for("reaction", side="initiator")["code"] == 7


def test_endpoints_agree_what_the_relay_leaves_them(endpoints):
    _, client, server = endpoints(rtr="send", ird=2, ord=3)
    assert (client.negotiated.rtr, client.negotiated.ord, server.negotiated.ord) == ("send", 3, 2)
    client.send(b"hello")
    assert server.recv(PATIENCE).data == b"hello"


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("reset:", iwarp.ConnectionLost, "reset$"),
        ("reset:at=5,", iwarp.ConnectionLost, "reset after 5 octets"),
        ("close:", iwarp.Closed, "closed$"),
        ("close:at=-1,", iwarp.ConnectionLost, "closed after 27 octets"),
    ],
)
def test_both_legs_end_in_place_of_the_second_send(start, join, fault, error, words):
    initiator, responder = join(start(f"{fault}op=send,nth=2"))
    send(initiator, b"one", b"two", b"three")
    assert responder.recv().payload == b"one"
    with pytest.raises(error, match=words):
        responder.recv()
    with pytest.raises(iwarp.Closed if "close" in fault else iwarp.ConnectionLost):
        initiator.recv()


@pytest.mark.parametrize("to", ["receiver", "sender", "both"])
def test_a_terminate_takes_the_fpdus_place(start, join, to):
    initiator, responder = join(start(f"terminate:code=1/2/0x05,to={to}"), markers=True)
    send(initiator, b"one", b"two")
    for name, peer in (("sender", initiator), ("receiver", responder)):
        if to in (name, "both"):
            assert peer.recv().code == (1, 2, 5)
        with pytest.raises(iwarp.Closed):
            peer.recv()


def test_a_side_that_never_closes_after_a_fault_is_given_up(start, join):
    initiator, _ = join(relay := start("close", timeout=0.2))
    send(initiator, b"one")
    assert reactions(relay) == {"initiator": None, "responder": None}


@pytest.mark.parametrize("action", ["delay", "stall", "cut"])
def test_a_pause_keeps_the_order_and_comes_before_a_fin(start, join, action):
    initiator, responder = join(start(f"{action}:nth=2,seconds=0.3"))
    began = time.monotonic()
    send(initiator, b"one", b"two", b"three")
    initiator.close()
    assert [responder.recv().payload for _ in range(2)] == [b"one", b"two"]
    assert time.monotonic() - began >= 0.3
    assert responder.recv().payload == b"three"
    with pytest.raises(iwarp.Closed):
        responder.recv()


@pytest.mark.parametrize("who_gives_up", ["sender", "receiver"])
def test_a_stall_stops_one_direction_until_a_side_gives_up(start, join, who_gives_up):
    initiator, responder = join(relay := start("stall:sender=initiator,at=3"))
    flood(initiator)
    with pytest.raises(iwarp.Timeout, match="only 3 octets"):
        responder.recv(0.1)
    send(responder, b"back")
    assert initiator.recv().payload == b"back"
    if who_gives_up == "sender":
        initiator.reset()
        with pytest.raises(iwarp.ConnectionLost, match="reset"):
            responder.recv()
    else:
        responder.close()
        with pytest.raises(iwarp.Closed):
            initiator.recv(PATIENCE)
        initiator.close()
    assert reactions(relay)["initiator"] == ("reset" if who_gives_up == "sender" else "close")


both_ways = pytest.mark.parametrize("way", [1, -1], ids=["initiator", "responder"])


@both_ways
def test_a_half_close_passes_and_leaves_the_other_direction_open(start, join, way):
    first, second = join(relay := start())[::way]
    first.send_raw(b"\0\x20half")
    first.sock.shutdown(socket.SHUT_WR)
    with pytest.raises(iwarp.ConnectionLost, match="closed after 6 octets"):
        second.recv()
    send(second, b"still")
    assert first.recv().payload == b"still"
    second.close()
    with pytest.raises(iwarp.Closed):
        first.recv()
    assert set(reactions(relay).values()) == {"close"}


@both_ways
def test_a_reset_passes_behind_what_came_before_it(start, join, way):
    first, second = join(start())[::way]
    first.send(Segment.terminate(1, 1, 0))
    first.reset()
    assert second.recv().code == (1, 1, 0)
    with pytest.raises(iwarp.ConnectionLost, match="reset"):
        second.recv()


@both_ways
def test_a_reset_passes_after_a_half_close(start, join, way):
    first, second = join(relay := start())[::way]
    first.sock.shutdown(socket.SHUT_WR)
    with pytest.raises(iwarp.Closed):
        second.recv()
    first.reset()
    relay.wait_for("end")
    with pytest.raises(iwarp.ConnectionLost):
        send(second, b"to nobody")


def test_a_reset_passes_to_a_side_that_reads_nothing(start, join):
    initiator, _ = join(relay := start())
    flood(initiator)
    initiator.reset()
    assert reactions(relay) == {"initiator": "reset", "responder": None}


@both_ways
def test_a_slow_side_holds_the_other_back_and_loses_nothing(start, join, way):
    first, second = join(start())[::way]
    tracemalloc.start()
    try:
        count = flood(first)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20 < count * 60_000
    assert [len(second.recv().payload) for _ in range(count)] == [60_000] * count


def test_fpdus_that_come_before_the_reply_are_bounded_too(start, stack):
    initiator = stack.enter_context(Peer.connect(*start().address))
    initiator.send_startup(wire.request())
    assert flood(initiator)


def test_connections_at_once_and_in_turn_leave_nothing_behind(start, join):
    def resources():
        names = [thread.name for thread in threading.enumerate()]
        return len(os.listdir("/dev/fd")), sum("Pool" not in name for name in names)

    relay = start("reset:connection=2")
    before = resources()
    for _ in range(3):
        pairs = [join(relay) for _ in range(10)]
        for number, (initiator, _) in enumerate(pairs):
            send(initiator, bytes([number]))
        for number, (initiator, responder) in reversed(list(enumerate(pairs))):
            with initiator, responder:
                try:
                    assert responder.recv().payload == bytes([number])
                except iwarp.ConnectionLost:
                    assert number == 1
    wait_until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))
    ends = {each["connection"]: each["faults"] for each in relay.events if each["type"] == "end"}
    assert ends == {number: number == 2 for number in range(1, 31)}


def test_a_connection_beyond_the_limit_waits_its_turn(start, join, server, stack, monkeypatch):
    monkeypatch.setattr(relay_module, "MAX_CONNECTIONS", 1)
    pair = join(relay := start())
    stack.enter_context(Peer.connect(*relay.address)).send_startup(wire.request())
    with pytest.raises(iwarp.Timeout):
        Peer.accept(server, timeout=0.2)
    for peer in pair:
        peer.close()
    assert stack.enter_context(Peer.accept(server)).recv_startup().revision == 2


def test_closing_resets_what_is_open_and_frees_the_port(start, join):
    pair = join(relay := start())
    relay.close()
    for peer in pair:
        with pytest.raises(iwarp.ConnectionLost, match="reset"):
            peer.recv()
    socket.create_server(relay.address).close()


def test_a_responder_that_is_not_there():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with Relay(*deaf.getsockname()) as relay:
            with pytest.raises((iwarp.ConnectionLost, iwarp.Unreachable)):
                iwarp.connect(*relay.address)
            assert relay.wait_for("error")["text"].endswith("connection refused")


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        (lambda fpdu: 1 / 0, ZeroDivisionError, "zero"),
        (lambda fpdu: True, TypeError, "a rule must return .* not bool"),
        (lambda fpdu: b"", TypeError, "a rule must return .* not bytes"),
        (lambda fpdu: "dorp", ValueError, "did you mean drop"),
        (lambda fpdu: "delay:nth=2", ValueError, "one of seconds, not 'nth'"),
    ],
)
def test_a_rule_that_raises_resets_its_connection_and_fails_the_close(
    start, join, rule, error, words
):
    relay = start(rule=lambda fpdu: rule(fpdu) if fpdu.segment.payload else None)
    (initiator, responder), others = join(relay), join(relay)
    send(initiator, b"one")
    with pytest.raises(iwarp.ConnectionLost):
        responder.recv()
    send(others[0], b"")
    assert others[1].recv().op == "send"
    with pytest.raises(error, match=words):
        relay.close()


def test_wait_for_runs_out(start):
    with pytest.raises(iwarp.Timeout, match="'type': 'fault'"):
        start().wait_for("fault", timeout=0.01)


def test_mistakes_in_python_are_named(start, server):
    with pytest.raises(ValueError, match=r"type must be one of .*, not 'faults'"):
        start().wait_for("faults")
    with pytest.raises(TypeError, match="a function goes in rule"):
        Relay(*server.getsockname(), faults=lambda fpdu: None)


@pytest.mark.parametrize("caller", ["rule", "on_event"])
def test_its_own_functions_may_close_it(start, join, caller):
    def close(seen):
        if seen.segment.payload if caller == "rule" else seen["type"] == "fault":
            relay.close()

    relay = start("delay:op=send", **{caller: close})
    pair, others = join(relay), join(relay)
    send(pair[0], b"one")
    with pytest.raises(iwarp.ConnectionLost, match="reset"):
        others[0].recv()
    relay.close()
    socket.create_server(relay.address).close()
