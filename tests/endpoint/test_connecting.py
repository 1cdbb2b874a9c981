"""The initiator's set-up, mostly against a scripted responder."""

import http.server
import logging
import socket
import threading

import pytest

import iwarp
from tests import wire
from tests.peer import wait_until
from tests.wire import C, R, S, block


@pytest.fixture
def model(rig):
    return rig.scripted_listener()


@pytest.fixture
def dial(api, rig, model):
    """Starts to connect to the scripted responder, and gives its end once it has the Request."""

    def start(**options):
        connecting = rig.later(lambda: rig.keep(api.connect(*model.address, **options)))
        peer = model.accept()
        peer.request = peer.startup()
        return connecting, peer

    return start


@pytest.fixture
def unused_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@pytest.fixture
def names(monkeypatch):
    """A stand-in for the name server, so that no look-up leaves this machine."""
    table, real = {}, socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        if flags & socket.AI_NUMERICHOST or host not in table:
            return real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)
        return [info for each in table[host]() for info in getaddrinfo(each, port, type=type)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return table


@pytest.mark.rfc(6581, "10")
@pytest.mark.parametrize("hang_up", ["reset", "close"])
def test_fallback_happens_once(dial, model, caplog, hang_up):
    caplog.set_level(logging.INFO, "iwarp")
    connecting, first = dial(private_data=b"mine")
    getattr(first, hang_up)()
    second = model.accept()
    assert (first.request[17], second.startup()) == (2, wire.request(C, 1, b"mine"))
    second.raw(wire.reply(C, 1, b"theirs"))
    conn = connecting.result()
    agreed = conn.negotiated
    assert (agreed.revision, agreed.fell_back, agreed.private_data) == (1, True, b"theirs")
    assert "trying again with MPA revision 1" in caplog.text
    second.reset()
    with pytest.raises(iwarp.ConnectionLost):
        conn.recv(20)
    assert not model.has_client(0.1)


def test_a_revision_1_reply_is_taken_as_it_is(dial, model, caplog):
    connecting, peer = dial()
    peer.raw(wire.reply(C, 1, b"\x80\x10\x40\x10data") + wire.fpdu(wire.send(1, b"at once")))
    conn = connecting.result()
    agreed = conn.negotiated
    assert (agreed.revision, agreed.fell_back, agreed.rtr) == (1, True, None)
    assert (agreed.private_data, conn.recv(20).data) == (b"\x80\x10\x40\x10data", b"at once")
    assert "fell back to MPA revision 1" in caplog.text
    assert not model.has_client(0.05)


def cut_short(peer):
    peer.raw(wire.reply()[:19])
    peer.close()


@pytest.mark.parametrize(
    ("options", "answer", "error", "words"),
    [
        ({}, lambda peer: peer.raw(wire.reply(C | R | S)), iwarp.Rejected, "rejected"),
        ({"timeout": 0.2}, lambda peer: None, TimeoutError, "MPA handshake timed out"),
        ({}, cut_short, iwarp.ConnectionLost, "middle of its MPA Reply"),
        ({"revision": 2}, lambda peer: peer.reset(), iwarp.ConnectionLost, "only revision 1"),
        ({"revision": 1}, lambda peer: peer.reset(), iwarp.ConnectionLost, "reset"),
        ({"private_data": bytes(252)}, lambda peer: peer.reset(), iwarp.ConnectionLost, "252.*251"),
    ],
    ids=["rejection", "timeout", "part of a reply", "revision 2", "revision 1", "private data"],
)
def test_no_retry(dial, model, options, answer, error, words):
    connecting, peer = dial(**options)
    answer(peer)
    with pytest.raises(error, match=words):
        connecting.result()
    assert not model.has_client(0.1)


def test_251_octets_of_private_data_still_fall_back(dial, model):
    connecting, peer = dial(private_data=bytes(251))
    peer.reset()
    model.accept().reset()
    with pytest.raises(iwarp.ConnectionLost, match="revision 2 and then to revision 1"):
        connecting.result()
    assert not model.has_client(0.1)


def test_no_retry_on_the_callers_own_socket(api, model):
    sock = socket.create_connection(model.address)
    model.accept().close()
    with pytest.raises(iwarp.ConnectionLost, match="without an MPA Reply"):
        api.connect(sock=sock)
    assert not model.has_client(0.1)


def test_a_fallback_that_is_refused_tells_both_parts(dial, model):
    connecting, peer = dial()
    model.sock.close()
    peer.close()
    with pytest.raises(iwarp.Unreachable, match=r"hung up on MPA revision 2.*refused"):
        connecting.result()


@pytest.mark.rfc(5044, "7.1.2")
def test_a_handshake_that_times_out_closes_its_socket(dial):
    connecting, peer = dial(handshake_timeout=0.2)
    error = connecting.exception()
    assert isinstance(error, iwarp.Unreachable)
    assert isinstance(error, iwarp.Timeout)
    assert (error.stage, peer.until_end()) == ("handshake", [])


@pytest.mark.rfc(6581, "9.1", "9.2")
@pytest.mark.parametrize(
    ("reply", "code"), [(block(16, 17, "read"), (2, 0, 6)), (block(rtr="send"), (2, 0, 7))]
)
def test_a_reply_that_cannot_be_met_gets_its_terminate(dial, reply, code):
    connecting, peer = dial(rtr="write,read")
    peer.raw(wire.reply(data=reply))
    assert [segment.code for segment in peer.until_end()] == [code]
    error = connecting.exception()
    assert (error.layer, error.etype, error.code, error.sender) == (*code, "local")


def test_the_peers_2_0_5_is_reported(dial):
    connecting, peer = dial()
    peer.raw(wire.reply(data=block(rtr="write")) + wire.fpdu(wire.terminate("20050000")))
    with pytest.raises(iwarp.Terminated, match=r"during set-up \(2/0/5\)"):
        connecting.result().recv(20)


def test_wake_ups_and_the_closing_read_reach_the_wire(dial, rig):
    connecting, peer = dial()
    peer.raw(wire.reply(data=block(rtr="write")))
    conn = connecting.result()
    assert [peer.next(wake_ups=True).is_wake_up for _ in range(4)] == [True] * 4
    conn.send(b"once")
    closing = rig.later(conn.close)
    assert peer.next().payload == b"once"
    read = peer.next()
    assert peer.during(0.1) == []  # and no FIN
    peer.send(read.response())
    assert peer.until_end() == []
    peer.close()
    closing.result()


def test_an_http_server_at_the_address(api):
    class Quiet(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(iwarp.ProtocolError, match="speaks HTTP"):
            api.connect(*server.server_address, private_data=b"\r\n")


def test_a_silent_peer_may_be_one_that_waits_for_a_line(dial):
    with pytest.raises(iwarp.Timeout, match="HTTP"):
        dial(timeout=0.05)[0].result()


def test_a_refused_port(api, unused_port):
    with pytest.raises(
        iwarp.Unreachable, match=f"127.0.0.1:{unused_port} failed: .*refused"
    ) as caught:
        api.connect("127.0.0.1", unused_port)
    assert caught.value.stage == "connect"
    assert not isinstance(caught.value, TimeoutError)


def test_a_tcp_connect_that_times_out(api, monkeypatch):
    monkeypatch.setenv("IWARP_CONNECT_TIMEOUT", " 0.1 ")
    monkeypatch.setenv("IWARP_CONNECT_RETRIES", "1")
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
        pytest.raises(iwarp.Timeout) as caught,
    ):
        api.connect(*full.getsockname())
    assert caught.value.stage == "connect"
    assert "in 2 tries: timed out after 0.1 s" in str(caught.value)


def test_a_connect_is_retried_until_the_peer_listens(api, rig):
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        conn = rig.keep(api.connect(*sock.getsockname(), connect_retries=200, wait=False))
        with pytest.raises(iwarp.Timeout):
            conn.recv(0.15)
        sock.listen()
        rig.keep(rig.listen(sock=sock.dup()).next_request(20).accept()).send(b"up")
    assert conn.recv(20).data == b"up"


def test_every_address_of_a_name_is_tried_from_the_source(api, rig, names):
    names["peer.test"] = lambda: ["::1", "127.0.0.3", "127.0.0.1"]
    listener = rig.listen()
    accepted = rig.later(lambda: listener.next_request(20).accept())
    conn = rig.keep(api.connect("peer.test", listener.address[1], source="127.0.0.2"))
    assert (conn.peer, rig.keep(accepted.result()).peer[0]) == (listener.address, "127.0.0.2")


def test_each_addresss_failure_is_named(api, names, unused_port):
    names["peer.test"] = lambda: ["127.0.0.1", "::1"]
    with pytest.raises(iwarp.Unreachable, match=r"refused at 127.0.0.1; .*family at ::1"):
        api.connect("peer.test", unused_port, source="127.0.0.1")


def test_a_name_that_does_not_resolve(api, names):
    tries = []

    def fail():
        tries.append(1)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    names["nobody.test"] = fail
    with pytest.raises(iwarp.Unreachable, match=r"'nobody\.test' in 3 tries: name or") as caught:
        api.connect("nobody.test", 1, resolve_retries=2)
    assert (caught.value.stage, len(tries)) == ("resolve", 3)


def test_a_name_server_that_hangs(api, names, monkeypatch):
    monkeypatch.setenv("IWARP_RESOLVE_TIMEOUT", "60")  # an argument goes first
    released, answered = threading.Event(), []
    names["slow.test"] = lambda: answered.append(released.wait()) or ["127.0.0.1"]
    with pytest.raises(iwarp.Timeout, match=r"resolve.*0\.1 s") as caught:
        api.connect("slow.test", 1, timeout=0.1)
    released.set()
    wait_until(lambda: answered)
    assert caught.value.stage == "resolve"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("TIMEOUT", "soon"), ("HANDSHAKE_TIMEOUT", "-1"), ("RESOLVE_RETRIES", "1.5")],
)
def test_a_bad_environment_variable_is_named(api, monkeypatch, variable, value):
    monkeypatch.setenv(f"IWARP_{variable}", value)
    with pytest.raises(ValueError, match=f"IWARP_{variable} must"):
        api.Connection()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"private_data": bytes(509)}, ValueError, "509 octets.*at most 508"),
        ({"private_data": bytes(513), "revision": 1}, ValueError, "at most 512"),
        ({"mulpdu": 127}, ValueError, "mulpdu"),
        ({"receives": "some"}, ValueError, "receives"),
        ({"source": "localhost"}, ValueError, "IP address"),
        ({"marker": True}, TypeError, "'marker' is not an option"),
        ({"pd": 1}, TypeError, "ProtectionDomain"),
        ({"on_event": 1}, TypeError, "callable"),
        ({"sock": 3}, TypeError, "not both"),
    ],
)
def test_wrong_options_open_no_connection(api, model, options, error, words):
    with pytest.raises(error, match=words):
        api.connect(*model.address, **options)
    assert not model.has_client(0.01)


@pytest.mark.parametrize(
    ("address", "error"),
    [
        (("127.0.0.1",), TypeError),
        (("127.0.0.1", "80"), TypeError),
        ((b"127.0.0.1", 1), TypeError),
        (("127.0.0.1", 0), ValueError),
        (("127.0.0.1", 65536), ValueError),
        (("a..b", 1), ValueError),
    ],
)
def test_wrong_addresses(api, address, error):
    with pytest.raises(error):
        api.connect(*address)
