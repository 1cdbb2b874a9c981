"""What holds for the arguments of every command."""

import socket

import pytest

from iwarp._cli import make_parser
from tests.cli.commands import complaint, iwarp

CONNECTION = "json revision crc no-crc markers rtr ird ord private-data mulpdu timeout pcap"
# The flags of each command at each release. A line is never changed, and a release adds lines.
RELEASED = [
    ("demo", CONNECTION),
    ("ping", f"listen count size {CONNECTION}"),
    ("perf", f"listen latency size sweep count busy-poll {CONNECTION}"),
    ("dissect", "connection timeline json html payloads extract max-payload esp-key esp-keys"),
    ("check", "listen list only skip must json junit pcap timeout wait"),
]


@pytest.mark.parametrize(("command", "flags"), RELEASED)
def test_an_abbreviation_that_worked_means_the_same_flag(command, flags, capsys):
    def outcome(flag):
        try:
            return make_parser().parse_args([command, flag, "1", "operand"])
        except SystemExit as end:
            return end.code, capsys.readouterr()

    flags = [f"--{name}" for name in ["help", *flags.split()]]
    for flag in flags:
        for short in (flag[:size] for size in range(3, len(flag))):
            if sum(each.startswith(short) for each in flags) == 1:
                assert outcome(short) == outcome(flag), short


@pytest.mark.parametrize("command", ["ping", "perf", "check", "relay 127.0.0.1:1"])
def test_a_command_that_cannot_have_its_port_leaves_the_recording(command, tmp_path):
    (path := tmp_path / "link.pcap").write_bytes(theirs := b"what the port's holder has recorded")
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
    (path := tmp_path / "link.pcap").write_bytes(earlier := b"what an earlier run has recorded")
    complaint(iwarp(*command.split(), "--pcap", path), 2)
    assert path.read_bytes() == earlier
