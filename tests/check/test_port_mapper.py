"""The checker and its scripted peer find a mapped listener. The mapper is a model."""

import os
import socket
import sys
import threading
from contextlib import ExitStack, closing

import pytest

import iwarp._mapper_format as mapper_format
import iwarp._mapper_query as mapper_query
from iwarp import Unreachable
from iwarp.check._survey import Settings, SurveyedTarget
from iwarp.check._verdicts import Gone
from iwarp.testing import Peer
from tests.check.stack import Model
from tests.cli.commands import listening
from tests.endpoint.test_port_mapper import HOST, MAPPER_PORT
from tests.mapper import ACCEPT, ACKNOWLEDGE, REQUEST, Mapper, answer, message
from tests.peer import PeerListener


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def mapper(stack, monkeypatch):
    monkeypatch.setattr(mapper_format, "PORT", MAPPER_PORT)
    monkeypatch.setattr(mapper_query, "PATIENCE", 20)
    return stack.enter_context(closing(Mapper(HOST, MAPPER_PORT)))


def model(stack):
    stack.callback((started := Model()).stop)
    return started


def refusing(stack):
    (sock := stack.enter_context(socket.socket())).bind((HOST, 0))
    return sock.getsockname()


def greeting(stack):
    other = stack.enter_context(closing(PeerListener()))
    threading.Thread(target=lambda: other.accept().raw(b"SSH-2.0-OpenSSH\r\n")).start()
    return other.address


@pytest.mark.parametrize("service", [refusing, greeting])
def test_one_query_serves_a_whole_run(stack, mapper, service):
    named = service(stack)
    mapper.ports[named[1]] = model(stack).address[1]
    target = SurveyedTarget(named, Settings(timeout=20))
    target.survey()
    target.confirm_alive()
    assert (target.speaks_rping, target.name) == (True, f"{HOST}:{named[1]}")
    assert mapper.kinds() == [REQUEST, ACKNOWLEDGE]


def test_a_teams_cases_alone_never_reach_another_service(stack, mapper):
    other = stack.enter_context(closing(PeerListener()))
    mapper.ports[other.address[1]] = model(stack).address[1]
    SurveyedTarget(other.address, Settings(timeout=20)).confirm_alive()
    assert not other.has_client(within=0.001)


def test_a_responder_that_answers_costs_no_query(stack, mapper):
    SurveyedTarget(model(stack).address, Settings(timeout=20)).survey()
    assert mapper.kinds() == []


def test_an_option_turns_the_query_off(stack, mapper):
    with pytest.raises(Gone, match="connection refused"):
        SurveyedTarget(refusing(stack), Settings(timeout=20, port_mapper=False)).survey()
    with pytest.raises(Unreachable, match="connection refused"):
        Peer.connect(*refusing(stack), port_mapper=False)
    assert mapper.kinds() == []


def test_a_scripted_peer_asks_when_it_is_refused(stack, mapper):
    named, real = refusing(stack), model(stack).address
    mapper.ports[named[1]] = real[1]
    with Peer.connect(*named) as peer:
        assert peer.sock.getpeername() == real


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_the_command_answers_when_it_listens():
    host = "127.39.{}.{}".format(*(os.getpid() % 65000 + 1).to_bytes(2))  # this process's own
    with (
        listening("check", "--listen", f"{host}:0", "--port-mapper", status=130) as command,
        socket.socket(type=socket.SOCK_DGRAM) as sock,
    ):
        sock.settimeout(20)
        request = message(REQUEST, (host, int(command.where.split(":")[1])))
        sock.sendto(request, (host, 3935))
        assert sock.recv(4096) == answer(request, ACCEPT)
