"""The relay asks the responder's host, which is a model here, and can answer for itself."""

import socket
from contextlib import closing

import pytest

import iwarp
import iwarp._mapper_format as mapper_format
import iwarp._mapper_query as mapper_query
from iwarp.testing import Relay
from iwarp.testing._relay import legs
from tests.endpoint.test_port_mapper import HOST, MAPPER_PORT
from tests.mapper import ACCEPT, ACKNOWLEDGE, REQUEST, Mapper, answer, message
from tests.peer import PeerListener, wait_until
from tests.relay.test_frames_and_payloads import echo


@pytest.fixture
def mapper(stack, monkeypatch):
    monkeypatch.setattr(mapper_format, "PORT", MAPPER_PORT)
    monkeypatch.setattr(mapper_query, "PATIENCE", 20)
    monkeypatch.setattr(legs, "SILENCE", 20)
    return stack.enter_context(closing(Mapper(HOST, MAPPER_PORT)))


def ask_through(relay):
    with iwarp.connect(*relay.address, port_mapper=False, timeout=20) as conn:
        conn.send(b"found")
        return conn.negotiated.revision, conn.recv(20).data


@pytest.mark.parametrize("service", ["refuses", "greets", "closes", "resets", "waits"])
def test_the_initiator_never_meets_what_has_the_named_port(
    stack, mapper, background, monkeypatch, service
):
    other = stack.enter_context(closing(PeerListener()))
    server = stack.enter_context(iwarp.serve(echo))
    named = other.address
    if service == "refuses":  # it stays bound, or the relay or another test could get its port
        (refusing := stack.enter_context(socket.socket())).bind((HOST, 0))
        named = refusing.getsockname()
    elif service == "waits":
        monkeypatch.setattr(legs, "SILENCE", 0.01)
    mapper.ports[named[1]] = server.address[1]
    asking = background(ask_through, stack.enter_context(Relay(*named)))
    if service == "greets":
        other.accept().raw(b"SSH-2.0-OpenSSH\r\n")
    elif service in ("closes", "resets"):
        (peer := other.accept()).startup()
        peer.close() if service == "closes" else peer.reset()
    assert asking.result() == (2, b"found")
    assert mapper.kinds() == [REQUEST, ACKNOWLEDGE]


@pytest.mark.parametrize("late", ["reply", "greeting"])
def test_what_comes_late_does_not_wait_for_a_silent_mapper(
    stack, mapper, background, monkeypatch, late
):
    monkeypatch.setattr(legs, "SILENCE", 0.01)
    monkeypatch.setattr(mapper_query, "PATIENCE", 1e4)
    mapper.script = lambda request: mapper.look_up(request) if mapper.received[1:] else []
    other = stack.enter_context(closing(PeerListener()))
    listener = stack.enter_context(iwarp.listen(timeout=None))
    mapper.ports[other.address[1]] = listener.address[1]
    named = listener if late == "reply" else other
    asking = background(ask_through, stack.enter_context(Relay(*named.address, timeout=1e4)))
    wait_until(lambda: mapper.received)
    if late == "greeting":
        other.accept().raw(b"SSH-2.0-OpenSSH\r\n")
    with listener.next_request(20).accept() as conn:
        echo(conn)
    assert asking.result() == (2, b"found")


def test_a_responder_that_answers_costs_no_query(stack, mapper):
    server = stack.enter_context(iwarp.serve(echo))
    assert ask_through(stack.enter_context(Relay(*server.address))) == (2, b"found")
    assert mapper.kinds() == []


def test_an_option_turns_the_query_off(stack, mapper):
    (refusing := stack.enter_context(socket.socket())).bind((HOST, 0))
    relay = stack.enter_context(Relay(*refusing.getsockname(), port_mapper=False))
    with socket.create_connection(relay.address):
        assert "connection refused" in relay.wait_for("error")["text"]
    assert mapper.kinds() == []


def test_it_answers_for_its_own_port(mapper, start):
    mapper.close()
    request = message(REQUEST, (relay := start(port_mapper=True)).address)
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(20)
        sock.connect((HOST, MAPPER_PORT))
        sock.send(request)
        assert sock.recv(4096) == answer(request, ACCEPT)
        relay.close()
        sock.send(request)
        with pytest.raises(ConnectionRefusedError):
            sock.recv(4096)
