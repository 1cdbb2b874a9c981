"""The `iwarp ping` command against the stock rping, in both roles."""

import pytest

from tests.interop import commands, matrix
from tests.interop.commands import where

ROUNDS = 3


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


def ping(siw, role, size, revision, crc, rtr):
    port, options = siw.new_port(), ["--crc" if crc else "--no-crc", "--rtr", rtr or "none"]
    if role == "initiator":
        own_depths = "-q" if revision == 1 else ""
        server = siw.serve(f"rping -s -v -a {siw.address} -p {port} -S {size} {own_depths}", port)
        options += [f"--revision={revision}", f"--size={size}", f"--count={ROUNDS}"]
        connection, result = commands.records("ping", where(siw.address, port), *options)
        lines = server.finish()
    else:
        siw.configure(mpa_version=revision, peer_to_peer=bool(rtr))
        with commands.listening(where(siw.host, port), "ping", *options) as records:
            lines = siw.run(f"rping -c -v -V -a {siw.host} -p {port} -S {size} -C {ROUNDS}")
            connection, result = next(records), next(records)
    assert_negotiated(connection, revision, crc, rtr)
    assert (result["rounds"], result["size"]) == (ROUNDS, size)
    assert printed(lines) == list(texts(size))


@matrix.tools("`rping`: each revision and RTR, CRC on and off, three sizes")
@pytest.mark.parametrize("size", [64, 1443, 65535])
@pytest.mark.parametrize("crc", [True, False], ids=["crc", "no-crc"])
@pytest.mark.parametrize(("revision", "rtr"), [(1, None), (2, None), (2, "write"), (2, "read")])
def test_rping(siw, role, revision, rtr, crc, size):
    ping(siw, role, size, revision, crc, rtr)


@matrix.tools("`rping` over IPv6")
def test_rping_over_ipv6(siw, role):
    siw.use_ip(6)
    ping(siw, role, 4099, 2, True, None)


@matrix.tools("`rping` with every default")
def test_every_default(siw, role):
    if role == "initiator":
        server = siw.serve(f"rping -s -v -a {siw.address}", 7174)
        connection, result = commands.records("ping", siw.address)
        lines = server.finish()
    else:
        with commands.listening(where(siw.host, 7174), "ping") as records:
            lines = siw.run(f"rping -c -v -V -C 5 -a {siw.host}")
            connection, result = next(records), next(records)
    assert_negotiated(connection, 2, True, "write" if role == "initiator" else None)
    assert result["rounds"] == 5
    assert printed(lines) == list(texts(64, rounds=5))


def test_client_names_the_option_that_revision_1_needs(siw):
    port = siw.new_port()
    siw.serve(f"rping -s -a {siw.address} -p {port}", port)
    done = commands.run("ping", where(siw.address, port), "--revision=1")
    assert done.returncode == 1
    assert "needs -q for revision 1" in done.stderr


@matrix.set_up("Send RTR alone, which siw lacks, ends in 2/0/7", role="initiator")
@pytest.mark.parametrize("pause", [0, 30])
def test_client_with_send_rtr_alone_leaves_siw_standing(siw, pause):
    """The tolerance `slow-refusal`. Without it, the guest's kernel crashes."""
    siw.may_crash()
    siw.configure(reply_pause_ms=pause)
    port = siw.new_port()
    siw.serve(f"rping -s -P -a {siw.address} -p {port}", port)
    done = commands.run("ping", where(siw.address, port), "--rtr=send")
    assert (done.returncode, "(2/0/7)" in done.stderr) == (1, True)
    assert commands.records("ping", where(siw.address, port))[-1]["rounds"] == 5
    assert any("TERMINATE" in line for line in siw.kernel_log())


def test_reconnecting_to_one_stock_server(siw):
    """Only one at a time, since `rping -P` loses clients that come together."""
    port = siw.new_port()
    siw.serve(f"rping -s -P -a {siw.address} -p {port}", port)
    [result] = commands.records("ping", where(siw.address, port), "--reconnect", "--count=3")
    assert (result["established"], result["failed"], result["rounds"]) == (3, 0, 3)
