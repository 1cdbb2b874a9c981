"""The `iwarp perf` command against perftest's six tests, in both roles. No speed is judged."""

import pytest

from tests.interop import commands, matrix
from tests.interop.guest import PATIENCE

SIZE, COUNT = 3001, 600  # more messages than a stock receiver has buffers
SWEEP, SWEEP_COUNT = [1 << power for power in range(1, 24)], 5  # the fewest that perftest allows

ops = pytest.mark.parametrize("op", ["write", "read", "send"])
kinds = pytest.mark.parametrize("kind", ["bw", "lat"])


def known_to(client, op, kind, sizes):
    """The sizes that a side has figures for. The target of one-sided work has the last at most."""
    if client or op == "send" or (op, kind) == ("write", "lat"):
        return sizes
    return sizes[-1:] if kind == "bw" else []


def rows(lines):
    return [line.split() for line in lines if line.lstrip()[:1].isdigit()]


def untimed(lines):
    """On a busy machine perftest may fail to time its own clock, and then reports a rate of 0."""
    return any("Correlation coefficient" in line for line in lines) and not float(
        rows(lines)[-1][4]
    )


def check(siw, role, op, kind, sizes, count, stock_options, our_options, connections=1):
    siw.use_ip(4)  # all that its -R knows
    port, client = siw.new_port(), role == "initiator"
    stock = f"ib_{op}_{kind} -R -F {stock_options} -n {count} -p {port}"
    ours = [*our_options, f"--count={count}", f"--timeout={PATIENCE}"]
    ours += ["--latency"] * (kind == "lat")
    expected = known_to(client, op, kind, sizes)
    if client:
        server = siw.serve(stock, port)
        _, *results = commands.records("perf", op, f"{siw.address}:{port}", *ours, timeout=100)
        lines = server.finish()
    else:
        with commands.listening(f"{siw.host}:{port}", "perf", op, *ours) as records:
            lines = siw.run(f"stdbuf -oL {stock} {siw.host}")
            if op != "send" and kind == "bw" and untimed(lines):
                expected = []  # our listener's only figures are the client's
            _, *results = (next(records) for _ in range(1 + len(expected)))

    count *= connections
    shown = [[str(size), str(count)] for size in known_to(not client, op, kind, sizes)]
    assert [row[:2] for row in rows(lines)] == shown
    answers = kind == "lat" and client == (op == "write")  # and so sees one round trip fewer
    assert [(each["op"], each["size"], each["count"]) for each in results] == [
        (op, size, count - answers) for size in expected
    ]
    assert all(("round_trip_us" in each) == (kind == "lat") for each in results)


@matrix.tools("`ib_{op}_{kind} -R`")
@ops
@kinds
def test_one_size(siw, role, op, kind):
    check(siw, role, op, kind, [SIZE], COUNT, f"-s {SIZE}", [f"--size={SIZE}"])


@matrix.tools("The six with `-a`, against `--sweep`")
@ops
@kinds
def test_a_sweep(siw, role, op, kind):
    siw.widen_link()
    check(siw, role, op, kind, SWEEP, SWEEP_COUNT, "-a", ["--sweep", "--no-crc"])


@matrix.tools("The three for bandwidth with `-q 3`")
@ops
def test_several_queue_pairs(siw, role, op):
    check(siw, role, op, "bw", [SIZE], COUNT, f"-s {SIZE} -q 3", [f"--size={SIZE}", "-q3"], 3)
