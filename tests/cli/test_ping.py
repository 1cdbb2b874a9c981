import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp as library
from iwarp._cli import arguments
from iwarp._cli.ping import rping
from tests.cli.commands import complaint, iwarp, listening, records
from tests.peer import PeerListener


@pytest.fixture
def later():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def test_the_pattern_is_the_stock_clients():
    assert rping.pattern(0, 24) == b"rdma-ping-0: ABCDEFGHIJ\0"
    assert rping.pattern(57, 18) == b"rdma-ping-57: zAB\0"
    assert rping.pattern(0, 1) == b"\0"


def test_a_listener_serves_many_clients_of_any_size(later):
    sizes = [1, 64, 1443, 65535, 3_000_000]
    with listening("ping", "--listen", "0", "--ird", "4") as server:
        host, port = server.where.split(":")
        assert host == "127.0.0.1"
        with socket.create_connection((host, port)), library.connect(host, int(port)):  # both idle
            pings = [
                later(iwarp, "ping", server.where, "--json", "--count=3", f"--size={n}")
                for n in sizes
            ]
            for size, ping in zip(sizes, pings, strict=True):
                connection, result = records(ping.result().stdout)
                assert (connection["responder"], connection["ord"]) == (server.where, 4)
                assert (result["type"], result["rounds"], result["size"]) == ("result", 3, size)
        served = records("".join(server.stdout.readline() for _ in range(12)))
    results = sorted((each["size"], each["rounds"]) for each in served if each["type"] == "result")
    assert results == [(0, 0), *((size, 3) for size in sizes)]


def test_a_fallback_is_told():
    with listening("ping", "--listen", "127.0.0.1:0", "--revision", "1", "--markers") as server:
        first, *rounds, last = iwarp("ping", server.where).stdout.splitlines()
    assert "MPA revision 1 (fell back from 2), CRC on, markers out, no RTR" in first
    assert (len(rounds), last[:30]) == (5, "5 rounds of 64 octets verified")


@pytest.mark.parametrize(
    ("message", "words"),
    [(b"hello", "no rping"), (struct.pack(">QII", 0, 1, 2**32 - 1), "too large")],
)
def test_a_listener_outlives_a_wrong_client(message, words):
    with listening("ping", "--listen", "0") as server:
        with library.connect("127.0.0.1", int(server.where.split(":")[1])) as conn:
            conn.send(message)
            assert words in server.stderr.readline()
        assert iwarp("ping", server.where).returncode == 0


def echo_wrongly(conn):
    buffers = []
    for message in conn:
        offset, stag, length = struct.unpack(">QII", message.data)
        buffers.append(library.RemoteBuffer(stag, offset, length))
        if len(buffers) == 2:
            conn.write(conn.read(buffers[0])[:-1], buffers[1])
        conn.send(bytes(16))


@pytest.mark.parametrize(
    ("serve", "words"),
    [
        (echo_wrongly, "round 1: the data came back changed, first at octet 63"),
        (lambda conn: conn.recv(), "round 1: the peer closed"),
        (list, "round 1: no Send came in time"),
    ],
)
def test_a_server_that_fails(later, serve, words):
    with library.listen() as listener:
        ping = later(iwarp, "ping", f"localhost:{listener.address[1]}", "--timeout", 1)
        with listener.next_request(20).accept() as conn:
            serve(conn)
    assert words in complaint(ping.result(), 1)


def test_an_http_server_at_the_address(later):
    model = PeerListener()
    ping = later(iwarp, "ping", "{}:{}".format(*model.address))
    model.accept().raw(b"HTTP/1.1 400 \x1b[31mBad\r\n\r\n")
    assert "speaks HTTP" in complaint(ping.result(), 1)
    model.close()


def test_a_refused_port_and_a_port_in_use():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        port = sock.getsockname()[1]
        assert "refused" in complaint(iwarp("ping", f"127.0.0.1:{port}"), 1)
        sock.listen()
        assert "already in use" in complaint(iwarp("ping", "--listen", port), 2)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([], "required"),
        (["127.0.0.1:9", "--listen", "0"], "not allowed"),
        (["127.0.0.1:http"], "no port number"),
        (["127.0.0.1:70000"], "port must be"),
        (["127.0.0.1:9", "--private-data", "00" * 600], "600 octets is too long"),
        (["127.0.0.1:9", "--private-data", "xyz"], "hex"),
        (["127.0.0.1:9", "--rtr", "atomic"], "rtr must"),
        (["127.0.0.1:9", "--size", "0"], "--size"),
        (["127.0.0.1:9", "--timeout", "-1"], "timeout"),
        (["--listen", "0", "--size", "9"], "client's to choose"),
    ],
)
def test_wrong_calls(given, words):
    assert words in complaint(iwarp("ping", *given), 2)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("peer", ("peer", 7174)),
        (" peer:80 ", ("peer", 80)),
        ("::1", ("::1", 7174)),
        ("[::1]", ("::1", 7174)),
        ("[fe80::1%eth0]:80", ("fe80::1%eth0", 80)),
        (":80", ("127.0.0.1", 80)),
        ("80", ("127.0.0.1", 80)),
    ],
)
def test_addresses(text, address):
    assert arguments.listen_address(text, 7174) == address
