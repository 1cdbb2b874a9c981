"""The `iwarp perf` command against perftest's six tests, in both roles. No speed is judged."""

import json
import subprocess
import sys

import pytest

from tests.interop.guest import PATIENCE
from tests.interop.namespace import TIED

PERF = [*TIED, sys.executable, "-m", "iwarp", "perf", "--json"]
SIZE, COUNT = 3001, 600  # more messages than a stock receiver has buffers

ops = pytest.mark.parametrize("op", ["write", "read", "send"])
kinds = pytest.mark.parametrize("kind", ["bw", "lat"])


def stock(op, kind, port):
    return f"ib_{op}_{kind} -R -F -s {SIZE} -n {COUNT} -p {port}"


def ours(op, kind, *role):
    latency = ["--latency"] * (kind == "lat")
    return [*PERF, op, *role, f"--size={SIZE}", f"--count={COUNT}", *latency]


def has_row(lines):
    return [str(SIZE), str(COUNT)] in [line.split()[:2] for line in lines]


def assert_result(line, op, kind):
    result = json.loads(line)
    assert (result["op"], result["size"], "round_trip_us" in result) == (op, SIZE, kind == "lat")
    assert result["count"] in (COUNT, COUNT - 1)  # who answers sees one round trip fewer


@ops
@kinds
def test_client(siw, op, kind):
    port = siw.new_port()
    server = siw.serve(stock(op, kind, port), port)
    command = ours(op, kind, f"{siw.address}:{port}")
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stderr, done.returncode) == ("", 0)
    assert_result(done.stdout.splitlines()[-1], op, kind)
    assert has_row(server.finish()) or (op, kind) == ("read", "lat")  # which prints none


@ops
@kinds
def test_server(siw, op, kind):
    port = siw.new_port()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(ours(op, kind, f"--listen={siw.host}:{port}"), **pipes) as server:
        try:
            assert server.stdout.readline().startswith("listening")
            assert has_row(siw.run(f"{stock(op, kind, port)} {siw.host}"))
            assert json.loads(server.stdout.readline())["type"] == "connection"
            if (op, kind) != ("read", "lat"):
                assert_result(server.stdout.readline(), op, kind)
        finally:
            server.terminate()
        assert server.stdout.read() == ""
