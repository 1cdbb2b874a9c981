"""What holds for the arguments of every command."""

import contextlib
import socket

import pytest

from tests import wire
from tests.capture.packets import earlier_capture
from tests.cli.commands import complaint, iwarp, listening
from tests.peer import Peer


@pytest.mark.parametrize(
    "command",
    [
        "--vers demo --js",
        "demo --js",
        "ping 127.0.0.1:1 --js",
        "perf write 127.0.0.1:1 --js",
        "dissect missing.pcap --js",
        "check --list --js",
        "relay 127.0.0.1:1 --listen 0 --js",
    ],
)
def test_a_flag_cannot_be_abbreviated(command):
    flags = [word for word in command.split() if word in ("--vers", "--js")]
    assert f"unrecognized arguments: {' '.join(flags)}" in complaint(iwarp(*command.split()), 2)


@pytest.mark.parametrize("command", ["ping", "perf", "check", "relay 127.0.0.1:1"])
def test_a_command_that_cannot_have_its_port_leaves_the_recording(command, tmp_path):
    (path := tmp_path / "link.pcap").write_bytes(theirs := earlier_capture())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = iwarp(*command.split(), "--listen", taken.getsockname()[1], "--pcap", path)
    assert "cannot listen" in complaint(done, 2)
    assert path.read_bytes() == theirs


@pytest.mark.parametrize(
    "command",
    ["ping 127.0.0.1:99999", "perf write 127.0.0.1:0", f"demo --private-data {'00' * 600}"],
    ids=["ping", "perf", "demo"],
)
def test_a_wrong_argument_leaves_the_recording(command, tmp_path):
    (path := tmp_path / "link.pcap").write_bytes(earlier := earlier_capture())
    complaint(iwarp(*command.split(), "--pcap", path), 2)
    assert path.read_bytes() == earlier


@pytest.mark.parametrize("command", ["ping", "perf"])
@pytest.mark.parametrize(("revision", "most"), [(2, 252), (1, 256)])
def test_a_listener_refuses_a_large_reply_at_once(command, revision, most):
    given = "--listen", 0, "--revision", revision, "--private-data", "00" * (most + 1)
    assert f"at most {most}, or pass --large-reply" in complaint(iwarp(command, *given), 2)


@pytest.mark.parametrize(("command", "size"), [("ping", 252), ("ping", 300), ("perf", 300)])
def test_a_listener_can_insist_on_a_large_reply(command, size):
    given = "--private-data", "ab" * size, *["--large-reply"] * (size > 252)
    with listening(command, "--listen", "0", *given) as server:
        host, port = server.where.split(":")
        with contextlib.closing(Peer.connect((host, int(port)))) as model:
            model.raw(wire.request())
            assert model.startup().endswith(b"\xab" * size)


def test_the_demo_has_no_siw_to_spare():
    done = iwarp("demo", "--json", "--rtr", "none", "--private-data", "00" * 254)
    assert (done.returncode, done.stderr) == (0, "")
