"""The pytest plugin, in projects of its own that find it through its entry point."""

import re
import subprocess
import sys
import textwrap

import pytest

from iwarp._pytest import fixtures
from iwarp.capture import Connection, dissect
from tests.test_examples import ROOT

MANUAL = (ROOT / "docs/pytest.md").read_text()
EXAMPLE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[0]
IMPORTS_FIRST = "import iwarp.testing, pytest; exit(pytest.main(['-Werror', 'test_it.py']))"


@pytest.fixture
def project(tmp_path):
    def run(source):
        (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
        (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
        options = "-q", "--iwarp-recordings=kept", f"--basetemp={tmp_path / 'temporary'}"
        command = [sys.executable, "-m", "pytest", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
        return done.stdout + done.stderr, sorted(tmp_path.glob("kept/*"))

    return run


def test_a_project_that_uses_no_fixture_does_not_import_iwarp(project):
    printed, kept = project("""
        import sys
        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("iwarp")
            assert "iwarp" not in sys.modules
    """)
    assert ("1 passed" in printed, kept) == (True, []), printed


def test_a_script_may_import_iwarp_before_it_starts_pytest(tmp_path):
    """pytest warns of a plugin's package that is imported already, if its distribution lists it.

    An editable install lists none, so these files stand in for those of a wheel.
    """
    (info := tmp_path / "wheel_of_iwarp-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: wheel_of_iwarp\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[pytest11]\niwarp = _iwarp_pytest\n")
    (info / "RECORD").write_text("iwarp/__init__.py,,\n")
    (tmp_path / "iwarp").symlink_to(ROOT / "iwarp")
    (tmp_path / "test_it.py").write_text("def test_it(iwarp_pair): pass\n")
    command = [sys.executable, "-Werror", "-c", IMPORTS_FIRST]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_projects_own_modules_do_not_spoil_the_explanation(project):
    printed, _ = project("""
        import pathlib
        def test_it(iwarp_pair):
            pathlib.Path("argparse.py").write_text("1 / 0")
            assert False
    """)
    assert "-> MPA Request" in printed, printed


def test_the_manuals_tests_pass_and_leave_no_recording(project):
    printed, kept = project(EXAMPLE)
    assert ("4 passed" in printed, kept) == (True, []), printed


def test_a_failure_is_saved_and_explained_as_the_manual_shows(project):
    project(broken := EXAMPLE.replace("(1, 1, 0)", "(1, 1, 1)"))
    printed, [kept] = project(broken)  # whose recording replaces the first run's
    assert "1 failed, 3 passed" in printed
    assert f"The traffic is saved in {kept}\n" in printed
    assert sum(isinstance(record, Connection) for record in dissect(kept)) == 1
    arrows = re.findall(r" (?:->|<-) [A-Z].*", MANUAL)
    assert len(arrows) > 3
    assert [line for line in arrows if line not in printed] == []


def test_failures_in_set_up_and_teardown_and_odd_names(project):
    printed, kept = project("""
        import socket
        import iwarp, pytest

        @pytest.fixture
        def broken(iwarp_pair):
            raise RuntimeError
        def test_set_up(broken): pass

        def test_teardown(iwarp_relay, iwarp_peer):
            with socket.create_server(("127.0.0.1", 0)) as server:
                relay = iwarp_relay(*server.getsockname(), rule=lambda fpdu: 1 / 0)
                conn = iwarp.connect(*relay.address, wait=False)
                with conn, pytest.raises(iwarp.ConnectionLost):
                    iwarp_peer(server).handshake()

        @pytest.mark.parametrize("name", ["../a/b" * 99, "../a:b" * 99])
        def test_long(iwarp_pair, name):
            for _ in range(200):
                iwarp_pair[0].send(b"\\x1b[2J")
            assert False

        def test_no_traffic(iwarp_pcap): assert False

        @pytest.mark.xfail
        def test_expected(iwarp_pair): assert False

        @pytest.mark.parametrize("iwarp_options", [{"pcap": None}])
        def test_unrecorded(iwarp_pair): assert False

        @pytest.mark.parametrize("iwarp_options", [{"source": "no address"}])
        def test_bad_option(iwarp_pair): pass

        def test_address(iwarp_peer):
            with pytest.raises(TypeError, match="the host and the port apart"):
                iwarp_peer(("127.0.0.1", 1))
    """)
    assert "4 failed, 2 passed, 1 xfailed, 3 errors" in printed
    names = [path.name.partition("-")[0] for path in kept]
    assert names == ["test_long", "test_long", "test_set_up", "test_teardown"]
    assert (printed.count(" iwarp recording "), printed.count("more lines come from")) == (4, 2)
    assert ("ZeroDivisionError" in printed, "\x1b" in printed) == (True, False)


def test_a_recording_replaces_no_file_of_another_kind(project):
    source = "def test_it(iwarp_pair): assert False"
    _, [kept] = project(source)
    kept.write_text("my notes")
    printed, _ = project(source)
    assert f"cannot record to {kept}: it exists already" in printed
    assert kept.read_text() == "my notes"


def test_a_pair_may_have_private_data_that_would_be_too_long_for_siw(tmp_path):
    options = {"private_data": bytes(254), "rtr": None}
    pairs = fixtures.pair(options, tmp_path / "pair.pcap")
    assert [len(client.negotiated.private_data) for client, _ in pairs] == [254]


def test_a_fault_that_was_never_made_fails_its_test(project):
    printed, _ = project("""
        import iwarp, pytest

        @pytest.fixture
        def connect(iwarp_relay):
            with iwarp.serve(list) as server:
                yield lambda **how: iwarp.connect(*iwarp_relay(*server.address, **how).address)

        def test_never(connect):
            connect(faults=["cut:op=request", "drop:op=atomic"]).close()

        def test_made(connect):
            connect(faults=["cut:op=request"]).close()

        def test_allowed(connect):
            connect(faults=["drop:op=atomic"], allow_unmade=True).close()

        def test_skipped(connect):
            connect(faults=["drop:op=atomic"]).close()
            pytest.skip()
    """)
    assert "1 failed, 2 passed, 1 skipped in" in printed, printed
    assert "the relay's fault drop:op=atomic was never made" in printed
