"""The `iwarp ping` command against the stock rping, in both roles."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.interop.guest import PATIENCE
from tests.interop.namespace import TIED

ROUNDS = 3
PING = [*TIED, sys.executable, "-m", "iwarp", "ping", "--json"]

sizes = pytest.mark.parametrize("size", [64, 1443, 65535])
crcs = pytest.mark.parametrize("crc", [True, False], ids=["crc", "no-crc"])
set_ups = pytest.mark.parametrize(
    ("revision", "rtr"), [(1, None), (2, None), (2, "write"), (2, "read")]
)


def options(crc, rtr):
    return ["--crc" if crc else "--no-crc", "--rtr", rtr or "none"]


def texts(size, rounds=ROUNDS):
    """What rping sends in each round, less the zero octet that ends it."""
    for round in range(rounds):
        ramp = "".join(chr(65 + (round + at) % 58) for at in range(size))
        yield f"rdma-ping-{round}: {ramp}"[: size - 1]


def printed(lines):
    """The data that `rping -v` has shown."""
    return [line.partition("ping data: ")[2] for line in lines if "ping data: " in line]


def assert_negotiated(record, revision, crc, rtr):
    expected = {"type": "connection", "revision": revision, "crc": crc, "rtr": rtr}
    expected |= {"fell_back": False, "markers_in": False, "markers_out": False}
    assert {name: record[name] for name in expected} == expected


def ping(*arguments):
    return subprocess.run([*PING, *arguments], capture_output=True, text=True, timeout=PATIENCE)


@contextmanager
def ping_server(where, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*PING, "--listen", where, *arguments], **pipes) as server:
        try:
            assert server.stdout.readline() == f"listening on {where}\n"
            yield server
        finally:
            server.terminate()
        assert (server.stdout.read(), server.wait(PATIENCE)) == ("", 0)


@sizes
@crcs
@set_ups
def test_client(siw, revision, rtr, crc, size):
    port, own_depths = siw.new_port(), "-q" if revision == 1 else ""
    server = siw.serve(f"rping -s -v -a {siw.address} -p {port} -S {size} {own_depths}", port)
    ours = [f"--revision={revision}", f"--size={size}", f"--count={ROUNDS}", *options(crc, rtr)]
    done = ping(f"{siw.address}:{port}", *ours)
    assert (done.stderr, done.returncode) == ("", 0)
    connection, result = map(json.loads, done.stdout.splitlines())
    assert_negotiated(connection, revision, crc, rtr)
    assert (result["rounds"], result["size"]) == (ROUNDS, size)
    assert printed(server.finish()) == list(texts(size))


@sizes
@crcs
@set_ups
def test_server(siw, revision, rtr, crc, size):
    siw.configure(mpa_version=revision, peer_to_peer=bool(rtr))
    port = siw.new_port()
    with ping_server(f"{siw.host}:{port}", *options(crc, rtr)) as server:
        lines = siw.run(f"rping -c -v -V -a {siw.host} -p {port} -S {size} -C {ROUNDS}")
        assert printed(lines) == list(texts(size))
        assert_negotiated(json.loads(server.stdout.readline()), revision, crc, rtr)
        result = json.loads(server.stdout.readline())
        assert (result["rounds"], result["size"]) == (ROUNDS, size)


def test_client_with_every_default(siw):
    server = siw.serve(f"rping -s -v -a {siw.address}", 7174)
    done = ping(siw.address)
    assert (done.stderr, done.returncode) == ("", 0)
    connection, result = map(json.loads, done.stdout.splitlines())
    assert_negotiated(connection, 2, True, "write")
    assert result["rounds"] == 5
    assert printed(server.finish()) == list(texts(64, rounds=5))


def test_server_follows_a_client_that_asks_for_crcs(siw):
    siw.configure(mpa_crc_required=True)
    port = siw.new_port()
    with ping_server(f"{siw.host}:{port}", "--no-crc") as server:
        lines = siw.run(f"rping -c -v -V -a {siw.host} -p {port} -C {ROUNDS}")
        assert printed(lines) == list(texts(64))
        assert_negotiated(json.loads(server.stdout.readline()), 2, True, None)
        assert json.loads(server.stdout.readline())["rounds"] == ROUNDS


def test_client_names_the_option_that_revision_1_needs(siw):
    port = siw.new_port()
    siw.serve(f"rping -s -a {siw.address} -p {port}", port)
    done = ping(f"{siw.address}:{port}", "--revision=1")
    assert done.returncode == 1
    assert "needs -q for revision 1" in done.stderr


@pytest.mark.parametrize("pause", [0, 30])
def test_client_with_send_rtr_alone_leaves_siw_standing(siw, pause):
    """The tolerance `slow-refusal`. Without it, the guest's kernel crashes."""
    siw.configure(reply_pause_ms=pause)
    port = siw.new_port()
    siw.serve(f"rping -s -P -a {siw.address} -p {port}", port)
    done = ping(f"{siw.address}:{port}", "--rtr=send")
    assert (done.returncode, "(2/0/7)" in done.stderr) == (1, True)
    assert ping(f"{siw.address}:{port}").returncode == 0
    assert any("TERMINATE" in line for line in siw.kernel_log())
