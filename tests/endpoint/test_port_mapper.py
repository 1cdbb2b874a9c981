"""Asking a host's port mapper, and being one. The peers are models; tests/interop has iwpmd."""

import errno
import os
import random
import shutil
import socket
import subprocess

import pytest

import iwarp
import iwarp._mapper_format as mapper_format
import iwarp._mapper_query as mapper_query
from iwarp._endpoint.cm import handshake
from tests.endpoint import fronts
from tests.mapper import ACCEPT, ACKNOWLEDGE, OWN_HOST, REJECT, REQUEST, Mapper, answer, message
from tests.peer import wait_until

HOST = "127.0.0.1"
MAPPER_PORT = 10000 + os.getpid() % 20000  # this process's own, below those that the kernel chooses


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No test's result is to depend on how soon a model answers."""
    monkeypatch.setattr(mapper_query, "PATIENCE", 20)
    monkeypatch.setattr(handshake, "SILENCE", 20)


@pytest.fixture
def mapper(rig, monkeypatch):
    mapper = rig.keep(Mapper(HOST, MAPPER_PORT))
    monkeypatch.setattr(mapper_format, "PORT", mapper.port)
    return mapper


def refusing(rig, host=HOST):
    """A port that is nobody else's, and on which nothing listens."""
    sock = rig.keep(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    sock.bind((host, 0))
    return sock.getsockname()[1]


def hidden(rig, mapper, named, host=HOST, **options):
    """A listener that the mapper gives for the port `named`, and the connection that it accepts."""
    listener = rig.listen(host, **options)
    mapper.ports[named] = listener.address[1]
    return listener, rig.later(lambda: rig.keep(listener.next_request(20).accept()))


# Asking


@pytest.mark.parametrize("host", [HOST, "::1"])
@pytest.mark.parametrize("wait", [True, False])
def test_a_refused_connection_goes_to_the_port_that_the_mapper_gives(
    api, rig, monkeypatch, host, wait
):
    mapper, named = rig.keep(Mapper(host, MAPPER_PORT)), refusing(rig, host)
    monkeypatch.setattr(mapper_format, "PORT", mapper.port)
    listener, accepted = hidden(rig, mapper, named, host)
    conn = rig.keep(api.connect(host, named, wait=wait))
    accepted.result().send(b"found")
    assert conn.recv(20).data == b"found"
    assert conn.peer == listener.address
    mapper.close()
    request, acknowledgement = mapper.received
    assert request == message(REQUEST, (host, named), conn.address, request[8:16])
    assert acknowledgement == answer(request, ACKNOWLEDGE, listener.address[1])


@pytest.mark.parametrize("service", ["greets", "closes", "resets", "waits"])
def test_so_does_one_that_another_service_answers(api, rig, mapper, monkeypatch, service):
    other = rig.scripted_listener()
    listener, accepted = hidden(rig, mapper, other.address[1])
    if service == "waits":
        monkeypatch.setattr(handshake, "SILENCE", 0.01)
    connecting = rig.later(api.connect, *other.address, timeout=20)
    for _ in range(2 if service in ("closes", "resets") else 1):  # once for each revision
        peer = other.accept()
        if service == "greets":
            peer.raw(b"SSH-2.0-OpenSSH\r\n")
        elif service != "waits":
            peer.startup()
            peer.close() if service == "closes" else peer.reset()
    conn = rig.keep(connecting.result())
    assert (conn.negotiated.revision, conn.negotiated.fell_back) == (2, False)
    assert (conn.peer, accepted.result().peer) == (listener.address, conn.address)


def test_a_mapped_listener_may_have_only_revision_1(api, rig, mapper):
    hidden(rig, mapper, named := refusing(rig), revision=1)
    assert rig.keep(api.connect(HOST, named)).negotiated.fell_back
    assert mapper.kinds() == [REQUEST, ACKNOWLEDGE]


def test_the_source_is_kept(api, rig, mapper):
    _, accepted = hidden(rig, mapper, named := refusing(rig))
    conn = rig.keep(api.connect(HOST, named, source="127.0.0.9"))
    assert accepted.result().peer[0] == "127.0.0.9"
    request = mapper.received[0]
    assert request == message(REQUEST, (HOST, named), conn.address, request[8:16])


def test_a_connection_that_works_asks_nothing(rig, mapper):
    rig.pair()
    assert mapper.kinds() == []


def test_a_rejection_asks_nothing(api, rig, mapper):
    listener = rig.listen(on_event=lambda event: event.request.reject())
    with pytest.raises(iwarp.Rejected):
        api.connect(*listener.address)
    assert mapper.kinds() == []


def test_an_option_turns_the_query_off(api, rig, mapper):
    with pytest.raises(iwarp.Unreachable, match="connection refused"):
        api.connect(HOST, refusing(rig), port_mapper=False)
    assert mapper.kinds() == []


def test_a_slow_responder_is_still_waited_for(api, rig, mapper, monkeypatch):
    monkeypatch.setattr(handshake, "SILENCE", 0.01)
    listener = rig.listen()
    accepted = []

    def accept_now(request):
        accepted.append(rig.keep(listener.next_request(20).accept()))
        return [answer(request, ACCEPT)]

    mapper.script = accept_now
    conn = rig.keep(api.connect(*listener.address))
    mapper.close()
    assert [each.peer for each in accepted] == [conn.address]


@pytest.fixture
def endless_query(mapper, monkeypatch):
    """The mapper says nothing, and a test that sat the query out would be timed out."""
    monkeypatch.setattr(handshake, "SILENCE", 0.01)
    monkeypatch.setattr(mapper_query, "PATIENCE", 1e4)
    mapper.script = lambda request: []


@pytest.mark.parametrize("wait", [True, False])
def test_a_late_reply_does_not_wait_for_a_silent_mapper(api, rig, mapper, endless_query, wait):
    listener = rig.listen(timeout=None)
    connecting = rig.later(api.connect, *listener.address, timeout=None, wait=wait)
    wait_until(lambda: mapper.received)
    rig.keep(listener.next_request(20).accept()).send(b"late")
    assert rig.keep(connecting.result()).recv(20).data == b"late"


def test_a_silent_mapper_does_not_lengthen_the_handshake_timeout(api, rig, endless_query):
    other = rig.scripted_listener()
    with pytest.raises(iwarp.SetupTimeout, match="no Reply came"):
        api.connect(*other.address, timeout=None, handshake_timeout=0.1)


@pytest.mark.parametrize("says", ["reject", "the same port", "nothing"])
def test_the_first_error_stands_if_the_mapper_knows_no_better(api, rig, mapper, monkeypatch, says):
    """A mapper that answers is asked at each try, since the listener may be starting."""
    named = refusing(rig)
    if says == "the same port":
        mapper.ports[named] = named
    elif says == "nothing":
        mapper.script = lambda request: []
        monkeypatch.setattr(mapper_query, "PATIENCE", 0.02)
    with pytest.raises(iwarp.Unreachable, match=r"in 3 tries: connection refused$"):
        api.connect(HOST, named, connect_retries=2)
    assert mapper.kinds().count(REQUEST) == (2 if says == "nothing" else 3)


def test_a_lost_request_is_made_again(api, rig, mapper, monkeypatch):
    make_request = mapper_query.Query._request

    def then_be_patient(query):
        mapper_query.PATIENCE = 20  # the first try has its deadline already
        return make_request(query)

    monkeypatch.setattr(mapper_query, "PATIENCE", 0.02)
    monkeypatch.setattr(mapper_query.Query, "_request", then_be_patient)
    listener, _ = hidden(rig, mapper, named := refusing(rig))
    mapper.script = lambda request: mapper.look_up(request) if mapper.received[1:] else []
    assert rig.keep(api.connect(HOST, named)).peer == listener.address
    first, second = (request[8:16] for request in mapper.received[:2])
    assert first != second  # or iwpmd would take it for one that it has answered


def test_a_mapped_port_that_refuses_is_named(api, rig, mapper):
    named, real = refusing(rig), refusing(rig)
    mapper.ports = {named: real, real: named}
    with pytest.raises(iwarp.Unreachable, match=f"gave port {real} for {HOST}:{named}.*refused"):
        api.connect(HOST, named)
    assert mapper.kinds() == [REQUEST, ACKNOWLEDGE]


def test_a_mapped_port_that_refuses_is_asked_for_again_at_the_next_try(api, rig, mapper):
    listener, _ = hidden(rig, mapper, named := refusing(rig))
    ports = iter([refusing(rig), listener.address[1]])
    mapper.script = lambda request: [answer(request, ACCEPT, next(ports))]
    assert rig.keep(api.connect(HOST, named, connect_retries=1)).peer == listener.address


def test_a_mapped_port_is_not_mapped_again(api, rig, mapper):
    named, other = refusing(rig), rig.scripted_listener()
    mapper.ports = {named: other.address[1], other.address[1]: named}
    connecting = rig.later(api.connect, HOST, named)
    other.accept().raw(b"SSH-2.0-OpenSSH\r\n")
    with pytest.raises(iwarp.ProtocolError, match="OpenSSH"):
        connecting.result()
    assert mapper.kinds() == [REQUEST, ACKNOWLEDGE]


def test_a_mapper_cannot_send_us_to_another_host(api, rig, mapper):
    other = rig.scripted_listener()
    elsewhere = rig.keep(Mapper("127.0.0.2", mapper.port))
    elsewhere.script = lambda request: [answer(request, ACCEPT, other.address[1], HOST)]
    with pytest.raises(iwarp.Unreachable, match=f"at {HOST}:{other.address[1]}, which is another"):
        api.connect("127.0.0.2", refusing(rig, "127.0.0.2"))
    assert not other.has_client(within=0.001)


def test_a_host_with_several_addresses_may_answer_from_another(api, rig, mapper):
    """A daemon on every address answers from the one that its route to us prefers."""
    asked = rig.keep(socket.socket(type=socket.SOCK_DGRAM))
    asked.bind(("127.0.0.2", mapper.port))
    asked.settimeout(20)
    listener, _ = hidden(rig, mapper, named := refusing(rig, "127.0.0.2"), "127.0.0.2")
    connecting = rig.later(api.connect, "127.0.0.2", named)
    request, source = asked.recvfrom(4096)
    mapper.sock.sendto(*mapper.look_up(request), source)
    assert rig.keep(connecting.result()).peer == listener.address


@pytest.mark.parametrize("host", [HOST, "::1", f"::ffff:{HOST}"])
@pytest.mark.parametrize("is_linux", [True, False])
def test_a_host_with_no_mapper_is_not_waited_for(
    api, rig, mapper, endless_query, monkeypatch, host, is_linux
):
    mapper.close()
    monkeypatch.setattr(iwarp._sockets, "LINUX", is_linux)
    with pytest.raises(iwarp.Unreachable, match="connection refused"):
        api.connect(host, refusing(rig, host), timeout=None)


def test_bad_answers_are_ignored(api, rig, mapper):
    listener, _ = hidden(rig, mapper, named := refusing(rig))

    def noisily(request):
        wrong = answer(request, ACCEPT, refusing(rig))
        return [
            b"",
            wrong[:47],
            wrong + bytes(1),
            wrong + bytes(2000),
            wrong[:8] + b"another!" + wrong[16:],
            bytes([wrong[0] | 0x40]) + wrong[1:],
            bytes([wrong[0] & 0xF0 | 5]) + wrong[1:],
            answer(request, ACCEPT, 0),
            answer(request, ACKNOWLEDGE, 1),
            request,
            *mapper.look_up(request),
        ]

    mapper.script = noisily
    assert rig.keep(api.connect(HOST, named)).peer == listener.address


def test_a_close_during_the_query_leaves_no_socket(api, rig, mapper):
    named, asked = refusing(rig), rig.keep(socket.socket(type=socket.SOCK_DGRAM))
    mapper.close()
    asked.bind((HOST, mapper.port))
    asked.settimeout(20)
    conn = api.connect(HOST, named, wait=False, source=OWN_HOST)
    request, source = asked.recvfrom(4096)
    conn.close()
    ports = {socket.SOCK_DGRAM: source[1], socket.SOCK_STREAM: int.from_bytes(request[6:8])}
    for kind, port in ports.items():
        with socket.socket(type=kind) as again:
            again.bind((OWN_HOST, port))
    assert isinstance(conn.error, iwarp.Closed)


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_a_recording_has_the_exchange(api, rig, mapper, tmp_path):
    hidden(rig, mapper, named := refusing(rig))
    api.connect(HOST, named, pcap=tmp_path / "run.pcap").close()
    mapper.close()
    fields = "-Y udp -o udp.check_checksum:TRUE -T fields -e udp.checksum.status -e udp.payload"
    shown = subprocess.check_output(["tshark", "-r", tmp_path / "run.pcap", *fields.split()])
    request, acknowledgement = mapper.received
    sent = [request, *mapper.look_up(request), acknowledgement]
    assert shown.decode().splitlines() == [f"1\t{data.hex()}" for data in sent]


def test_connect_does_not_take_a_peer_name_for_a_connection(api, rig, monkeypatch):
    """On Windows, `getpeername` succeeds while a connect is pending."""
    named = refusing(rig)
    monkeypatch.setattr(socket.socket, "getpeername", lambda sock: (HOST, named))
    with pytest.raises(iwarp.Unreachable, match="connection refused"):
        api.connect(HOST, named, port_mapper=False)


# Answering


@pytest.fixture
def ask(rig, mapper):
    """Leaves the mapper's port free, and gives a way to send a request to it."""
    mapper.close()

    def ask(accepting, *noise, to=None):
        to = to or accepting[0]
        family = socket.AF_INET6 if ":" in to else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.settimeout(20)
            sock.connect((to, mapper.port))
            for data in (*noise, request := message(REQUEST, accepting)):
                sock.send(data)
            kinds = {answer(request, kind): kind for kind in (ACCEPT, REJECT)}
            return kinds[sock.recv(4096)]

    return ask


@pytest.mark.parametrize("host", [HOST, "::1"])
def test_only_our_own_listeners_are_accepted(rig, ask, host):
    ours, other = rig.listen(host, port_mapper=True), rig.listen(host)
    assert ask(ours.address) == ask(ours.address) == ACCEPT
    assert ask(other.address) == REJECT
    assert ask(("192.0.2.7", ours.address[1]), to=host) == REJECT


def test_listeners_share_the_port_and_the_last_frees_it(rig, ask):
    listeners = [rig.listen(port_mapper=True) for _ in range(3)]
    first = listeners[0].address
    assert {ask(each.address) for each in listeners * 5} == {ACCEPT}
    listeners[0].close()
    assert {(ask(first), ask(listeners[1].address)) for _ in range(5)} == {(REJECT, ACCEPT)}
    for each in listeners:
        each.close()
    with pytest.raises(ConnectionRefusedError):
        ask(first)


@pytest.mark.parametrize(("host", "ipv6"), [("0.0.0.0", REJECT), ("::", ACCEPT)])
def test_a_listener_on_every_address(rig, ask, host, ipv6):
    port = rig.listen(host, port_mapper=True).address[1]
    assert (ask((HOST, port)), ask(("::1", port), to=HOST)) == (ACCEPT, ipv6)


def test_nothing_is_answered_by_default(rig, ask):
    with pytest.raises(ConnectionRefusedError):
        ask(rig.listen().address)


def test_a_server_answers_too(api, rig, ask):
    async def awaiting(conn):
        pass

    handler = awaiting if isinstance(api, fronts.Asyncio) else print
    assert ask(rig.keep(api.serve(handler, port_mapper=True)).address) == ACCEPT


def test_bad_requests_get_no_answer(rig, ask):
    address, draw = rig.listen(port_mapper=True).address, random.Random(1)
    good = message(REQUEST, address, handle=b"another!")
    noise = [good[:size] for size in (0, 1, 47, 49, 63)] + [good + bytes(1), good * 100]
    noise += [bytes([first]) + good[1:] for first in (0x00, 0x05, 0x44, 0x14, 0x24, 0x34)]
    noise += [b"\xff" + draw.randbytes(63) for _ in range(20)]
    assert ask(address, *noise) == ACCEPT


def test_a_port_that_another_mapper_has(rig, mapper):
    holder = rig.keep(socket.socket())  # keeps the port from other tests, but not from a listener
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    port = holder.getsockname()[1]
    with pytest.raises(iwarp.ListenError, match="as the port mapper: address already") as caught:
        rig.listen(HOST, port, port_mapper=True)
    assert caught.value.errno == errno.EADDRINUSE
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, port))


def test_a_connected_socket_has_no_port_to_map(rig):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ValueError, match="needs a listening TCP socket"):
        rig.listen(sock=ours, port_mapper=True)
