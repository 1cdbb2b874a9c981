import os
import pty
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp as library
from iwarp._cli.perf.plan import Plan, Result
from iwarp.capture import Message, dissect
from tests.cli.commands import IWARP, complaint, iwarp, listening, records

OPS = ["write", "read", "send"]


@pytest.fixture(scope="module")
def server():
    with ThreadPoolExecutor() as pool, listening("perf", "--listen", "0") as process:
        pool.submit(process.stdout.read)  # or a full pipe would stop it
        yield process


def results(*arguments):
    done = iwarp("perf", *arguments, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    connection, *found = records(done.stdout)
    assert connection["type"] == "connection"
    return found


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("size", "count"), [(1, 1), (70_001, 1100)])
def test_bandwidth(server, op, size, count):
    [result] = results(op, server.where, "--size", size, "--count", count)
    assert (result["type"], result["op"], result["size"], result["count"]) == (
        "result",
        op,
        size,
        count,
    )
    assert result["bytes_per_second"] == pytest.approx(size * result["messages_per_second"])
    assert "round_trip_us" not in result


@pytest.mark.parametrize("op", OPS)
def test_several_connections_each_carry_the_count(server, op, tmp_path):
    call = op, server.where, "-q", 3, "--size", 100, "--count", 700, "--pcap", tmp_path / "a.pcap"
    [result] = results(*call)
    assert (result["connections"], result["count"]) == (3, 2100)
    messages = [each for each in dissect(tmp_path / "a.pcap") if isinstance(each, Message)]
    name = "read_response" if op == "read" else op
    carried = Counter(each.connection for each in messages if (each.op, each.length) == (name, 100))
    assert list(carried.values()) == [700] * 3


@pytest.mark.parametrize("op", OPS)
def test_a_sweep_on_several_connections(server, op):
    found = results(op, server.where, "--sweep", "--count", 5, "--connections", 2)
    assert [(result["size"], result["count"]) for result in found] == [
        (2**n, 10) for n in range(1, 24)
    ]


def test_latency_has_one_connection():
    assert "takes no -q" in complaint(iwarp("perf", "read", "127.0.0.1:9", "--latency", "-q2"), 2)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("more", [[], ["--busy-poll"]], ids=["sleeping", "busy"])
def test_latency(server, op, more):
    [result] = results(op, server.where, "--latency", "--count", 300, *more)
    assert (result["size"], result["count"]) == (2, 299 if op == "write" else 300)
    assert 0 < result["round_trip_us"] <= result["round_trip_p99_us"]


@pytest.mark.parametrize(
    "kind", [["write"], ["send"], ["write", "--latency"], ["send", "--latency"]]
)
def test_a_sweep(server, kind):
    found = results(kind[0], server.where, *kind[1:], "--sweep", "--count", 5)
    assert [result["size"] for result in found] == [2**n for n in range(1, 24)]


@pytest.mark.parametrize("count", [1, 2])
def test_a_sweep_of_too_few_sends_to_need_credit(server, count):
    found = results("send", server.where, "--sweep", "--count", count)
    assert [result["count"] for result in found] == [count] * 23


def test_a_terminal_gets_progress_and_a_table(server):
    ours, theirs = pty.openpty()
    command = [*IWARP, "perf", "read", server.where, "--size", "4096", "--count", "300"]
    environment = {**os.environ, "TERM": "xterm"}
    table = subprocess.check_output(command, stderr=theirs, env=environment, text=True)
    assert "Read bandwidth, 4,096 octets" in os.read(ours, 1 << 16).decode()
    assert ["4,096", "300"] in [line.split()[:2] for line in table.splitlines()]
    os.close(ours)
    os.close(theirs)


def test_the_median_and_p99():
    result = Result.of_round_trips(8, [n / 1e6 for n in range(200, 0, -1)])
    assert (result.median_us, result.p99_us) == pytest.approx((100.5, 198))


def test_a_stock_version_string_holds_no_plan():
    assert Plan.unpack(bytes(11)) is None
    assert Plan.unpack(Plan("send", True, None, 7).pack()) == Plan("send", True, None, 7)


def test_a_listener_outlives_a_wrong_client(server):
    with library.connect("127.0.0.1", int(server.where.split(":")[1])) as conn:
        conn.send(b"hello")
        assert "sent 5 octets where 16 were due" in server.stderr.readline()
    assert results("send", server.where, "--count", 5)


def test_a_test_that_needs_reads_says_so():
    with listening("perf", "--listen", "0", "--ird", "0") as server:
        assert "ORD" in complaint(iwarp("perf", "write", server.where), 1)


@pytest.mark.parametrize(
    "given", [["127.0.0.1:9"], ["write"], ["write", "127.0.0.1:9", "--latency", "--count", "1"]]
)
def test_wrong_calls(given):
    assert complaint(iwarp("perf", *given), 2)


def test_options_may_stand_between_the_operation_and_the_host(server):
    [result] = results("send", "--size", 3, "--count", 1, server.where)
    assert (result["op"], result["size"]) == ("send", 3)
