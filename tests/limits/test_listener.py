"""Greedy and stalled clients, which are models, against a listener with its default limits."""

import contextlib
import itertools
import json
import os
import select
import socket
import subprocess
import time
from pathlib import Path

import pytest

import iwarp
from tests import wire
from tests.cli import commands
from tests.limits.capped import capped
from tests.peer import Peer, wait_until

resource = pytest.importorskip("resource")

REQUEST = wire.request(wire.S)  # with no CRC, which a model is slow to compute


class Server:
    def __init__(self, stack, log, *arguments, **caps):
        self._stack, self._log = stack, log
        with log.open("w") as errors:
            self.process = capped(*arguments, **caps, stdout=subprocess.PIPE, stderr=errors)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        self.address = "127.0.0.1", int(self.process.stdout.readline().split(":")[-1])

    @property
    def log(self):
        return self._log.read_text().splitlines()

    @property
    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    @property
    def sockets(self):
        """Its threads make their other descriptors only when they first need them."""
        count = 0
        for path in Path(f"/proc/{self.process.pid}/fd").iterdir():
            count += path.is_socket()
        return count

    @property
    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    def client(self, first_words):
        peer = Peer.connect(self.address)
        self._stack.callback(lambda: peer.sock.fileno() < 0 or peer.reset())
        peer.raw(first_words)
        peer.crc = False
        return peer

    def established(self):
        peer = self.client(REQUEST)
        reply = peer.startup()
        assert not reply[16] & wire.R
        return peer, iwarp.RemoteBuffer.unpack(reply[24:])

    def serves(self):
        with iwarp.connect(*self.address, timeout=20) as conn:
            return conn.read(iwarp.RemoteBuffer.unpack(conn.negotiated.private_data)[:2]) == b"!!"


@pytest.fixture
def stack():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 17_000:
        pytest.skip("these need 17,000 file descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture(params=["blocking", "asyncio"])
def start(request, stack, tmp_path):
    started = []

    def start(mib=256, descriptors=None, **options):
        arguments = "-m", "tests.limits.server", request.param, json.dumps(options)
        server = Server(stack, tmp_path / "log", *arguments, mib=mib, descriptors=descriptors)
        started.append(server)
        return server

    yield start
    for server in started:
        assert [line for line in server.log if not line.startswith("iwarp.connection ")] == []
        assert server.process.poll() is None


def stall(server, count):
    """Clients that stop before, in and after the Request, before the RTR, and inside an FPDU."""
    stops = [
        b"",
        REQUEST[:10],
        REQUEST,
        wire.request(wire.S, data=wire.block(rtr="write")),
        REQUEST + wire.fpdu(wire.send(1, bytes(1000)), crc=False)[:500],
    ]
    return [server.client(stop) for stop in itertools.islice(itertools.cycle(stops), count)]


def test_a_thousand_stalled_clients_hold_nobody_up(start):
    server = start(timeout=None)
    stall(server, 1000)
    assert server.serves()
    assert (server.descriptors > 1000, server.log) == (True, [])


def test_half_open_handshakes(start):
    server = start(timeout=None)
    before, peers = server.sockets, [server.client(REQUEST[:10]) for _ in range(3000)]
    assert server.serves()
    assert [peer.until_end() for peer in peers[: 3000 - 1024]] == [[]] * (3000 - 1024)
    assert server.sockets - before in range(1023, 1026)  # the served one may still be closing
    assert "slow to send its MPA Request, and others are waiting" in server.log[0]
    assert (len(server.log), "leaving out further warnings" in server.log[-1]) == (101, True)


def test_connections(start):
    server, peers = start(mib=512), []
    for _ in range(16384 // 512):
        peers += [server.client(REQUEST) for _ in range(512)]
        assert not any(peer.startup()[16] & wire.R for peer in peers[-512:])
    with pytest.raises(iwarp.Rejected):
        server.serves()
    assert "rejected, as max_connections is 16384" in server.log[0]
    peers[0].sock.shutdown(socket.SHUT_WR)
    assert peers[0].until_end() == []
    assert server.serves()


def test_silent_clients_give_up_the_last_descriptors(start):
    server = start(descriptors=64, timeout=None)
    for _ in range(100):
        server.client(b"")
    assert server.serves()


def test_with_no_descriptor_it_rests_and_then_serves_again(start):
    server = start(descriptors=64)
    peers = [server.client(REQUEST) for _ in range(100)]
    wait_until(lambda: server.log)
    before = server.cpu_seconds
    time.sleep(0.5)
    assert server.cpu_seconds - before < 0.25
    assert server.log == ["iwarp.connection cannot accept clients for now: too many open files"]
    for peer in peers:
        peer.reset()
    assert server.serves()
    assert any("ended: the peer reset the connection" in line for line in server.log)


@pytest.mark.parametrize("size", [0, 60_000])
def test_held_messages(start, size):
    server = start()
    peer, _ = server.established()
    sends = (wire.send(msn, bytes(size)) for msn in itertools.count(1))
    peer.send(
        *itertools.islice(sends, (16 << 20) // (size + 512) - 1), wire.read_request(1, 1, 0, 0)
    )
    assert peer.next().opcode == wire.READ_RESPONSE  # so it is still reading
    peer.sock.settimeout(0.5)
    with pytest.raises(TimeoutError):  # TCP pushes back
        while True:
            peer.send(*itertools.islice(sends, 100))
    assert server.serves()


def test_the_size_of_a_message(start):
    server, piece = start(), bytes(32768)
    peer, _ = server.established()
    for offset in range(0, 64 << 20, len(piece)):
        peer.send(wire.send(1, piece, mo=offset, last=False))
    peer.send(wire.read_request(1, 1, 0, 0))
    assert peer.next().opcode == wire.READ_RESPONSE
    peer.send(wire.send(1, b"x", mo=64 << 20, last=False))
    assert [segment.code for segment in peer.until_end()] == [(1, 2, 5)]
    assert server.serves()
    assert "longer than the 67108864 octets allowed" in server.log[0]


def test_reads_whose_responses_are_never_taken(start):
    server = start()
    for _ in range(40):  # they ask for 20 GiB
        peer, remote = server.established()
        source = remote.stag, remote.offset, remote.length
        peer.send(*(wire.read_request(msn, *source) for msn in range(1, 17)))
    assert server.serves()
    assert server.log == []
    peer.send(wire.read_request(17, *source))
    assert (
        "more Reads and atomics outstanding than our IRD of 16" in wait_until(lambda: server.log)[0]
    )
    assert peer.until_end()[-1].code == (1, 2, 2)


@pytest.mark.parametrize("descriptors", [None, 64])
def test_iwarp_ping(stack, tmp_path, descriptors):
    arguments = "-m", "iwarp", "ping", "--listen", "127.0.0.1:0", "--timeout", 60
    server = Server(stack, tmp_path / "log", *arguments, mib=1024, descriptors=descriptors)
    stack.enter_context(
        subprocess.Popen(["wc"], stdin=server.process.stdout, stdout=subprocess.DEVNULL)
    )
    stack.callback(server.process.kill)
    peers = stall(server, 1000)
    if descriptors:
        wait_until(lambda: server.descriptors == descriptors)
        for peer in peers:
            peer.reset()
    done = commands.iwarp("ping", "{}:{}".format(*server.address), "--timeout", 20)
    assert (done.returncode, done.stderr) == (0, "")
    assert [line for line in server.log if not line.startswith("iwarp: ")] == []


PING = "-m", "iwarp", "ping", "--listen", "127.0.0.1:0"


def test_iwarp_ping_outlives_a_lack_of_threads(stack, tmp_path):
    server = Server(stack, tmp_path / "log", *PING, "--timeout", 60, mib=160)
    peers = [server.client(REQUEST)]
    while not peers[-1].startup()[16] & wire.R:
        peers.append(server.client(REQUEST))
    assert server.log[0].endswith("rejected, as no more threads can be started")
    for peer in peers:
        peer.reset()
    wait_until(lambda: len(os.listdir(f"/proc/{server.process.pid}/task")) < 5)
    assert commands.iwarp("ping", "{}:{}".format(*server.address)).returncode == 0
    assert [line for line in server.log if "out of memory" in line] == []


def test_iwarp_ping_drops_a_client_that_never_begins(stack, tmp_path):
    peer = Server(stack, tmp_path / "log", *PING, "--timeout", 1, mib=512).client(REQUEST)
    peer.startup()
    assert peer.until_end() == []


def test_iwarp_ping_reads_from_few_large_clients_at_once(stack, tmp_path):
    server = Server(stack, tmp_path / "log", *PING, "--timeout", 60, mib=512)
    large = wire.fpdu(wire.send(1, bytes(12) + (64 << 20).to_bytes(4)))
    peers = [server.client(wire.request() + large) for _ in range(5)]
    for peer in peers:
        peer.startup()

    def asked():
        return sum(bool(each.buffer or select.select([each.sock], [], [], 0)[0]) for each in peers)

    wait_until(lambda: asked() >= 4)
    assert commands.iwarp("ping", "{}:{}".format(*server.address)).returncode == 0
    assert asked() == 4
