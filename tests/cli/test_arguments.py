"""What holds for the arguments of every command."""

import socket

import pytest

from tests.capture.packets import earlier_capture
from tests.cli.commands import complaint, iwarp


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
