"""Both roles against rdma-core's iwpmd, in a guest whose siw maps its ports as an adapter does."""

import asyncio
import select
import socket
from contextlib import closing

import pytest

import iwarp
import iwarp._mapper_query as mapper_query
from iwarp import aio
from iwarp._mapper_format import Kind, MapperMessage
from iwarp.testing import Relay
from tests.capture.packets import Result
from tests.interop import commands, machine
from tests.interop.commands import where
from tests.interop.guest import Guest
from tests.interop.test_ping import printed, texts
from tests.peer import wait_until

_AS_AN_ADAPTER = (
    "echo 1 >/sys/module/siw/parameters/port_mapping && rdma link delete siw0"
    " && rdma link add siw0 type siw netdev eth0"
)


@pytest.fixture(scope="module")
def siw_machine(pytestconfig, tmp_path_factory):
    """A guest of its own, since a kernel does not forget a port mapper that it has met."""
    if pytestconfig.getoption("--siw-ssh"):
        pytest.skip("needs the emulated guest, to make siw map its ports")
    with machine.emulated(tmp_path_factory.mktemp("mapping")) as started:
        with started.entered():
            guest = Guest(started)
            guest.run(_AS_AN_ADAPTER)
            daemon = guest.start("iwpmd --systemd")
            is_bound = "grep -qs ':0F5F ' /proc/net/udp6"
            asleep = f"read _ _ state _ </proc/{daemon.pid}/stat && [ $state = S ]"
            guest.run(f"until {is_bound} && {asleep}; do kill -0 {daemon.pid} || exit; done")
            started.kernel_log()
        with closing(guest):
            yield started


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(mapper_query, "PATIENCE", 20)  # the guest is emulated


def serve_rping(siw, port, address=None):
    return serve(siw, f"rping -s -v -a {address or siw.address} -p {port}", port)


def serve(siw, command, port):
    """Returns the server, and the port on which it really listens."""
    server = siw.start(command)
    rows = "cat /proc/net/tcp /proc/net/tcp6 | grep ' 0A ' | grep -v ':08AE '"  # not the shell's
    asleep = f"read _ _ state _ </proc/{server.pid}/stat && [ $state = S ]"
    ours = f"grep -v ':{port:04X} '"
    siw.run(f"until {rows} | {ours} && {asleep}; do kill -0 {server.pid} || exit; done")
    [row] = siw.run(f"{rows} | {ours}")
    return server, int(row.split()[1].rpartition(":")[2], 16)


@pytest.mark.parametrize("version", [4, 6])
def test_connect_finds_a_mapped_listener(siw, version):
    siw.use_ip(version)
    _, real = serve_rping(siw, port := siw.new_port())
    with pytest.raises(iwarp.Unreachable, match="connection refused"):
        iwarp.connect(siw.address, port, port_mapper=False)
    with iwarp.connect(siw.address, port) as conn:
        assert conn.peer == (siw.address, real)


def test_so_does_asyncio_where_the_listener_has_every_address(siw):
    _, real = serve_rping(siw, port := siw.new_port(), "0.0.0.0")

    async def peer():
        async with aio.connect(siw.address, port) as conn:
            return conn.peer

    assert asyncio.run(peer()) == (siw.address, real)


def test_a_port_with_no_listener_is_refused(siw):
    query = mapper_query.Query(tcp := socket.socket(), (siw.address, port := siw.new_port()))
    with tcp:
        for sock, _ in query.waits(20):
            select.select([sock], [], [], 20)
    assert (query.is_answered, query.moved_to) == (True, None)
    with pytest.raises(iwarp.Unreachable, match="failed: connection refused"):
        iwarp.connect(siw.address, port)


def test_ping_finds_a_mapped_listener(siw):
    server, real = serve_rping(siw, port := siw.new_port())
    connection, result = commands.records("ping", where(siw.address, port))
    assert (connection["responder"], result["rounds"]) == (where(siw.address, real), 5)
    assert printed(server.finish()) == list(texts(64, rounds=5))


def test_the_analyser_reads_what_iwpmd_sends(siw, tmp_path):
    _, real = serve_rping(siw, port := siw.new_port())
    iwarp.connect(siw.address, port, pcap=tmp_path / "a.pcap").close()
    result = Result(tmp_path / "a.pcap")
    assert (result.connection.asked_port, result.rules[0]) == (port, "port-mapper")
    assert result.findings[0].text.endswith(f"was given port {real}")


def test_check_finds_a_mapped_listener(siw):
    port = siw.new_port()
    serve(siw, f"rping -s -P -a {siw.address} -p {port}", port)
    [case] = commands.records("check", where(siw.address, port), "--only=round-trip")
    assert case["verdict"] == "pass"


def test_the_relay_finds_a_mapped_listener(siw):
    serve_rping(siw, port := siw.new_port())
    with Relay(siw.address, port) as relay:
        assert commands.records("ping", where(*relay.address))[-1]["rounds"] == 5


def test_so_does_perf_although_the_port_changes_between_its_connections(siw):
    port = siw.new_port()
    server, _ = serve(siw, f"ib_write_bw -R -F -n 10 -s 100 -p {port}", port)
    options = "--count=10", "--size=100", "--timeout=60"
    assert commands.records("perf", "write", where(siw.address, port), *options)[-1]["count"] == 10
    server.finish()


@pytest.mark.parametrize("version", [4, 6])
def test_the_guest_takes_our_accept(siw, version):
    """Without one, the kernel would log a timeout, which fails the test."""
    siw.use_ip(version)
    port = siw.new_port()
    with commands.listening(where(siw.host, port), "ping", "--port-mapper") as records:
        lines = siw.run(f"rping -c -v -V -C 3 -a {siw.host} -p {port}")
        _, result = next(records), next(records)
    assert (result["rounds"], printed(lines)) == (3, list(texts(64)))


def test_the_guest_acknowledges_an_accept_and_goes_on_after_a_reject(siw, monkeypatch):
    heard, parse = [], MapperMessage.parse

    def noting(data):
        heard.append(message := parse(data))
        return message

    monkeypatch.setattr(MapperMessage, "parse", noting)
    with (
        iwarp.listen(siw.host, port_mapper=True) as mapped,
        iwarp.listen(siw.host) as plain,
    ):
        for listener in (plain, mapped):
            siw.start(f"rping -c -C 1 -a {siw.host} -p {listener.address[1]}")
            listener.next_request(60).reject()
        wait_until(lambda: heard[-1].kind is Kind.ACKNOWLEDGE)
    assert {(each.kind, each.accepting_port) for each in heard} == {
        (Kind.REQUEST, plain.address[1]),
        (Kind.REQUEST, mapped.address[1]),
        (Kind.ACKNOWLEDGE, mapped.address[1]),
    }
    [logged] = siw.kernel_log()
    assert "Received a Reject" in logged
