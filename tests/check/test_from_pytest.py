"""The fixture `iwarp_case`, in projects of their own."""

import re
import socket

from iwarp._addresses import show
from tests.check.test_baseline import RELEASED
from tests.check.test_command import model
from tests.test_pytest_plugin import MANUAL, project

__all__ = ["project"]

EXAMPLE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
THREE = "--only=send-too-long,wrong-key,marker-wrong"


def source(address, *options):
    return f"""
        import pytest
        @pytest.mark.iwarp_check(*{options!r})
        def test_device(iwarp_case): iwarp_case(*{address!r})
    """


def test_each_case_is_a_test_and_a_failure_is_explained(project):
    with model("send-too-long") as peer:
        printed, [kept] = project(source(peer.address, THREE))
    assert "1 failed, 1 passed, 1 skipped" in printed, printed
    assert "FAILED test_it.py::test_device[5041/7.1/send-too-long]" in printed
    assert "actual:   Terminate: no buffer available (1/2/2)" in printed
    assert re.search(rf"saved in {kept}\n.*<- Terminate", printed, re.DOTALL)


def test_a_baseline_excuses_only_the_failure_that_it_holds(project, tmp_path):
    (tmp_path / "baseline.jsonl").write_bytes(RELEASED.read_bytes())
    for fault, totals in ("send-too-long", "1 skipped, 1 xfailed"), ("wrong-code", "1 failed"):
        with model(fault) as peer:
            printed, _ = project(source(peer.address, THREE, "--baseline=baseline.jsonl"))
        assert totals in printed.splitlines()[-1], printed
    assert "baseline: fail in another way" in printed


def test_the_manual_s_test(project):
    with model("terminate-layout") as peer:
        host, port = show(peer.address).split(":")
        text = EXAMPLE.replace('"192.0.2.2", 7174', f'"{host}", {port}')
        assert text != EXAMPLE
        printed, kept = project(text)
    assert (re.match(r"\d\d passed in", printed.splitlines()[-1]) is not None, kept) == (True, [])


def test_an_initiator_and_a_team_s_own_case(project, tmp_path):
    (tmp_path / "team.py").write_text(
        "from iwarp.check import Cases\ncases = Cases('team')\n"
        "@cases.case('1', 'A rule.')\ndef begins(target): target.application().begin()\n"
    )
    printed, _ = project("""
        import socket, subprocess, sys, pytest
        LOOP = "import sys, iwarp._cli as cli\\nwhile True: cli.main(['ping', sys.argv[1]])"
        @pytest.fixture(scope="module")
        def server():
            with socket.create_server(("127.0.0.1", 0)) as server:
                command = [sys.executable, "-c", LOOP, "%s:%d" % server.getsockname()]
                with subprocess.Popen(command) as client:
                    yield server
                    client.kill()
        @pytest.mark.iwarp_check("--listen", "--cases=team.py", "--only=team,rejection")
        def test_client(iwarp_case, server): iwarp_case(server)
    """)
    assert "2 passed in" in printed, printed


def test_a_peer_that_is_gone_fails_though_the_baseline_knows_the_case(project):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        printed, _ = project(source(deaf.getsockname(), THREE, f"--baseline={RELEASED}"))
    assert "3 failed in" in printed, printed


def test_a_wrong_option_is_named(project):
    printed, _ = project(source(("127.0.0.1", 1), "--json"))
    assert "iwarp_check(--json): unrecognized arguments: --json" in printed
    assert "1 error" in printed
