"""`iwarp ping --connections` and `--reconnect`."""

import resource
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest

import iwarp as library
from iwarp._cli.output import Output
from iwarp._cli.ping import rping
from iwarp._cli.ping.tally import Tally
from iwarp.testing import Relay
from tests.cli.commands import IWARP, complaint, iwarp, records
from tests.peer import wait_until


def where(server):
    return "{}:{}".format(*server.address)


def serve_rping(conn):
    list(rping.server_rounds(conn, 20))


def test_the_connections_are_all_open_at_once():
    together = threading.Barrier(50, timeout=20)

    def handler(conn):
        together.wait()
        serve_rping(conn)

    with library.serve(handler) as server:
        done = iwarp(
            "ping", where(server), "--connections=50", "--count=2", "--json", "--timeout=30"
        )
    [result] = records(done.stdout)
    times = result.pop("set_up_ms")
    assert (done.returncode, done.stderr) == (0, "")
    assert result == {
        "type": "result",
        "connections": 50,
        "established": 50,
        "failed": 0,
        "fell_back": 0,
        "rounds": 100,
        "size": 64,
    }
    assert 0 < times["min"] <= times["median"] <= times["p99"] <= times["max"]


def test_reconnect_makes_a_connection_for_each_round():
    rounds = []
    with library.serve(lambda conn: rounds.append([*rping.server_rounds(conn, 20)])) as server:
        done = iwarp("ping", where(server), "--reconnect", "--connections=3", "--count=4")
        server.close(None)
    assert rounds == [[64]] * 12
    times, last = done.stdout.splitlines()
    assert times.startswith("set-up in ms: min ")
    assert last == "12 connections, 12 set up, 0 failed; 12 rounds of 64 octets verified"


def test_failures_are_counted_by_cause():
    faults = [
        "set:op=reply,rejected=1,connection=1",
        "set:op=reply,rejected=1,connection=2",
        "set:op=write,stag=+256,connection=3",
        "set:op=write,stag=+256,connection=4",
        "set:op=write,stag=+256,connection=5",
        "corrupt:op=write,connection=6",
        "reset:op=request,connection=7",
    ]
    with library.serve(serve_rping) as server, Relay(*server.address, faults=faults) as relay:
        done = iwarp("ping", where(relay), "--reconnect", "--count=8", "--json")
    *failures, result = records(done.stdout)
    assert complaint(done, 1) == "iwarp: 6 of 8 connections failed"
    wanted = [(3, "round", "invalid STag"), (2, "set-up", "rejected"), (1, "round", "changed")]
    for failure, (count, stage, words) in zip(failures, wanted, strict=True):
        assert (failure["type"], failure["count"], failure["stage"]) == ("failure", count, stage)
        assert words in failure["cause"]
    assert [result[name] for name in ("established", "failed", "fell_back", "rounds")] == [
        6,
        6,
        1,
        2,
    ]


def test_a_peers_words_stay_text():
    def gate(event):
        event.request.reject(b"\x1b[2J\n")

    with library.listen(on_event=gate) as listener:
        done = iwarp("ping", where(listener), "--connections=2")
    failure, last = done.stdout.splitlines()
    assert failure.startswith("2 failed in the set-up: the peer rejected")
    assert (failure.isprintable(), last[:34]) == (True, "2 connections, 0 set up, 2 failed;")


def test_an_endless_run_reports_when_it_is_interrupted():
    seen = []

    def handler(conn):
        seen.append(conn.peer)
        serve_rping(conn)

    with library.serve(handler) as server:
        command = [*IWARP, "ping", where(server), "--reconnect", "--count=0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            wait_until(lambda: len(seen) > 3)
            process.send_signal(signal.SIGINT)
            [result] = records(process.communicate(timeout=30)[0])
    assert (process.returncode, result["failed"], result["rounds"] >= 3) == (0, 0, True)


def test_one_that_has_verified_nothing_is_no_success():
    with library.listen(timeout=None) as listener:
        command = [*IWARP, "ping", where(listener), "--connections=1", "--count=0", "--timeout=99"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE) as process,
            listener.next_request(30).accept(),
        ):
            process.send_signal(signal.SIGINT)
            assert process.wait(30) in (130, -signal.SIGINT)


def few_files(hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, hard))


def test_our_own_limit_on_files_is_not_blamed_on_the_peer():
    with library.serve(serve_rping) as server:
        call = "ping", where(server), "--connections=40", "--count=1"
        assert iwarp(*call, preexec_fn=few_files(512)).returncode == 0
        assert "allows 64" in complaint(iwarp(*call, preexec_fn=few_files(64)), 2)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("--listen 0 --connections 2", "the client's to choose"),
        ("--listen 0 --reconnect", "the client's to choose"),
        ("127.0.0.1:9 --connections 0", "from 1 to 16384"),
        ("127.0.0.1:9 --connections 9 --size 67108864", "at most 512 MiB"),
        ("127.0.0.1:70000 --reconnect", "port"),
        (f"127.0.0.1:9 --reconnect --private-data {'00' * 600}", "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_calls(given, words):
    assert words in complaint(iwarp("ping", *given.split()), 2)


def test_the_percentiles_and_the_bound_on_causes(capsys):
    tally = Tally()
    for milliseconds in range(200, 0, -1):
        tally.add_set_up(milliseconds / 1000, SimpleNamespace(fell_back=False))
        tally.add_failure("round", OSError(f"cause {milliseconds}"))
    assert tally.report(Output(as_json=True), 64) == (200, 200)
    others, *failures, result = records(capsys.readouterr().out)
    assert (others["cause"], others["count"], len(failures)) == ("other causes", 100, 100)
    assert result["set_up_ms"] == {"min": 1, "median": 100, "p99": 198, "max": 200}
