"""The filters of `iwarp dissect`, `--write`, and what it says of a capture with no iWARP."""

import os
import subprocess
from datetime import datetime

import pytest

from tests import wire
from tests.capture import storage, test_command
from tests.capture.packets import PCAPS, Result, Talk, ethernet, ip, pcap, response, segments
from tests.capture.test_esp import HEX, encrypted
from tests.capture.test_files import V4, check, section
from tests.capture.test_tunnels import wrapped
from tests.cli.commands import IWARP, complaint, records
from tests.programs import require

dissect = test_command.dissect
START = 1_700_000_000  # 2023-11-14T22:13:20Z


def talks():
    first = Talk(("192.0.2.1", 50000), ("192.0.2.2", 4420), time=START - 0.001).start()
    first.send(0, wire.send(1, b"one")).send(0, wire.write(0x100, 0, b"data"))
    first.time = START + 5
    first.send(0, wire.send(9, b"late"))
    second = Talk(("2001:db8::1", 50001), ("2001:db8::2", 445), time=START + 1).start()
    second.send(0, wire.read_request(1, 0x200, 0, 4)).send(1, *response(b"data"))
    other = Talk(("192.0.2.1", 50002), ("192.0.2.9", 80), time=START + 2).raw(0, b"GET / HTTP/1.1")
    again = Talk(*second.ends, isn=(9, 9), time=START + 3).start().send(0, wire.send(1))
    return [each.close().segments for each in (first, second, again, other)]


TALKS = talks()
MIXED = pcap(sorted((each for talk in TALKS for each in talk), key=lambda each: each.time))
FIRST = ["1 send", "1 write", "1 wrong-msn", "1 send", "1"]
SECOND, THIRD = ["2 read_request", "2 read_response", "2"], ["3 send", "3"]


def shown(done):
    found = [
        f"{each.get('connection') or each['id']} {each.get('op') or each.get('rule', '')}".strip()
        for each in records(done.stdout)
    ]
    return sorted(found, key=lambda each: each[0])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--host 192.0.2.2", FIRST),
        ("--host 192.0.2.77/24", FIRST),
        ("--host [2001:DB8:0::1]", SECOND + THIRD),
        ("--port 445 --connection 3", THIRD),
        ("--port 50000 --port 445", FIRST + SECOND + THIRD),
        ("--stag 0x100", ["1 write", "1 wrong-msn", "1"]),
        ("--stag 512", ["2 read_request", "2"]),
        ("--stag 00005151", SECOND),
        ("--op read", SECOND),
        ("--op Read-Response", SECOND[1:]),
        ("--op send --host 2001:db8::/32", THIRD),
        ("--since 4", FIRST[2:]),
        ("--until 0.006", ["1 send", "1 write", "1"]),
        ("--since 0.006 --until 0.006", ["1 write", "1"]),
        (f"--since {START + 2.5} --until 2023-11-14T22:13:24Z", ["1", *THIRD]),
        ("--since 23:13:22.5+01:00 --op send --port 445", THIRD),
        (f"--since {datetime.fromtimestamp(START + 4):%H:%M:%S}", FIRST[2:]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_filters(dissect, options, wanted):
    done = dissect(MIXED, "--json", *options.split())
    assert (shown(done), done.stderr) == (wanted, "")
    assert done.returncode == ("1 wrong-msn" in wanted)


def test_commands_are_chosen_by_stag_and_by_name(dissect):
    data = pcap(storage.TALKS["nvme"]().segments)

    def commands(*options):
        found = records(dissect(data, "--json", "--commands", *options).stdout)
        return [each for each in found if each["type"] == "command"]

    every = commands()
    one = next(each for each in every if each["stags"])
    by_stag = [each for each in every if one["stags"][0] in each["stags"]]
    by_name = [each for each in every if each["name"] == one["name"]]
    assert commands("--stag", one["stags"][0]) == by_stag != every
    assert commands("--op", one["name"].upper()) == by_name != every


@pytest.mark.parametrize("form", [[], ["--timeline"], ["--html", "-"]])
def test_every_view_is_filtered(dissect, form):
    text = dissect(MIXED, "--stag", "0x200", *form).stdout
    assert ("[2001:db8::2]:445" in text, "192.0.2.2:4420" in text) == (True, False)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--port 80", 1, "nothing passes the filters, in 3 iWARP connections"),
        ("--since 99", 1, "nothing passes"),
        ("--op wirte", 2, "is not one of write, read_request"),
        ("--since 2 --until 1", 2, "later than --until"),
    ],
)
def test_a_filter_that_leaves_nothing(dissect, options, status, words, tmp_path):
    done = dissect(MIXED, *options.split(), "--write", tmp_path / "out")
    assert (words in complaint(done, status), done.stdout) == (True, "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "option",
    ["--host=192.0.2.2:4420", "--stag=0x100000000", "--since=nan", "--until=-1", "--since=25:00"],
)
def test_a_wrong_value(dissect, option, capsys):
    with pytest.raises(SystemExit, match="2"):
        dissect(MIXED, option)
    assert f"{option.partition('=')[2]!r} is not a" in capsys.readouterr().err


# --write


def frames_in(path):
    """Each frame's time and digest, according to tshark."""
    command = [require("tshark"), "-r", path, "-o", "frame.generate_md5_hash:TRUE", "-Tfields"]
    command += ["-eframe.time_epoch", "-eframe.len", "-eframe.md5_hash"]
    return subprocess.run(command, capture_output=True, check=True).stdout.splitlines()


@pytest.mark.parametrize(
    ("options", "index", "name"),
    [("--stag 0x100", 0, "out.pcap"), ("--op read", 1, "out.pcapng"), ("--connection 3", 2, "out")],
)
def test_the_chosen_connection_is_written_whole_and_alone(dissect, options, index, name, tmp_path):
    done = dissect(MIXED, *options.split(), "--write", tmp_path / name)
    assert f"wrote {len(TALKS[index])} packets of 1 connection" in done.stderr
    (tmp_path / "wanted").write_bytes(pcap(TALKS[index]))
    assert frames_in(tmp_path / name) == frames_in(tmp_path / "wanted")
    assert (tmp_path / name).stat().st_mode & 0o77 == 0


def test_a_span_of_time_is_written_with_its_handshake(dissect, tmp_path):
    dissect(MIXED, "--since", 4, "--write", tmp_path / "out")
    assert [each.seq for each in segments(tmp_path / "out")] == [
        each.seq for each in TALKS[0][:5] + TALKS[0][7:]
    ]
    assert Result(tmp_path / "out").connection.revision == 2


@pytest.mark.parametrize("form", ["--timeline", "--commands"])
def test_the_seconds_that_are_shown_work_in_since_and_until(dissect, form):
    def lines(*filters):
        listed = dissect(PCAPS / "siw-nvme-target.pcap", form, *filters).stdout
        return listed.partition("\n\n")[0].splitlines()[1:]

    line = lines("--connection", 2)[5]
    seconds = line.split()[1]
    assert line in lines()
    assert line in lines("--since", seconds, "--until", seconds)


def test_each_files_seconds_count_from_its_own_first_packet(dissect):
    listed = dissect("--timeline", "--op", "send", pcap(TALKS[0]), pcap(TALKS[2])).stdout
    found = [float(line.split()[1]) for line in listed.splitlines() if "-> Send" in line]
    assert found == pytest.approx([0.005, 5.001, 0.005])


def test_an_extracted_file_has_the_same_name_whatever_the_filters(dissect, tmp_path):
    def extracted(folder, *filters):
        dissect(MIXED, "--commands", "--extract", tmp_path / folder, *filters)
        return {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}

    assert extracted("late", "--since", 4) == {"1-000003-initiator-send.bin": b"late"}
    assert extracted("writes", "--op", "write").items() < extracted("all").items()


def test_a_pipe_is_written(tmp_path):
    command = [*IWARP, "dissect", "-", "--port", "445", "--write", tmp_path / "out"]
    subprocess.run(command, input=MIXED, capture_output=True, check=True)
    assert Result(tmp_path / "out").records == Result(TALKS[1] + TALKS[2]).records


@pytest.mark.parametrize("merge", [[], ["--merge"]])
def test_several_files_are_written_as_one(dissect, merge, tmp_path):
    dissect(*map(pcap, TALKS), *merge, "--op", "send", "--write", tmp_path / "out")
    assert len(Result(tmp_path / "out").connections) == 2
    assert Result(tmp_path / "out").ops == {"send": 3, "write": 1}


def test_both_attempts_of_a_fallback_are_written(dissect, tmp_path):
    dissect(PCAPS / "self-fallback.pcap", "--write", tmp_path / "out")
    assert Result(tmp_path / "out").records == Result(PCAPS / "self-fallback.pcap").records


def fragments():
    for each in V4:
        hosts, tcp = (each.source[0], each.sink[0]), each.tcp()
        yield ethernet(ip(*hosts, 6, tcp[24:], 3))
        yield ethernet(ip(*hosts, 6, tcp[:24], 0x2000))


@pytest.mark.parametrize(
    "data",
    [
        pcap(wrapped("erspan II")),
        pcap(encrypted()),
        pcap(fragments()),
        section([1, 101], [(n % 2, e.ip() if n % 2 else e.ethernet()) for n, e in enumerate(V4)]),
    ],
    ids=["a tunnel", "ESP", "fragments", "two link types"],
)
def test_frames_are_written_as_they_were_captured(dissect, data, tmp_path):
    dissect(data, "--esp-key", f"*:{HEX}", "--write", tmp_path / "out")
    check(tmp_path / "out", esp_keys=f"*:{HEX}")
    assert frames_in(tmp_path / "out") == frames_in(tmp_path / "0.pcap")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("in --write ./in", "would destroy in"),
        ("in --write soft", "would destroy in"),
        ("in --write hard", "would destroy in"),
        ("other in --merge --write in", "would destroy in"),
        ("in new --merge --write new", "would destroy new"),
        ("in --html new --write new", "would destroy new"),
        ("--write other in", "exists already"),
        ("in --write .", "exists already"),
        ("in --write -", "needs the name of a file"),
        ("in --write missing/out", "cannot write missing/out"),
    ],
)
def test_no_file_is_destroyed(dissect, arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "in", "other":
        (tmp_path / name).write_bytes(MIXED)
    os.symlink("in", "soft"), os.link("in", "hard")
    assert words in complaint(dissect(*arguments.split()), 2)
    left = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert left == dict.fromkeys(["in", "other", "soft", "hard"], MIXED)


# No iWARP


def test_what_a_capture_with_no_iwarp_holds(dissect):
    def udp(port):
        return ethernet(ip("10.0.0.1", "10.0.0.2", 17, bytes(2) + port.to_bytes(2) + bytes(30)))

    frames = [each.ethernet() for each in TALKS[3]] + [udp(4791)] * 3 + [udp(53)] * 2
    frames += [udp(2152)] * 2 + [bytes(12) + b"\x08\x06" + bytes(28)]
    frames += [ethernet(ip("10.0.0.1", "10.0.0.2", 47, b"\0\0\x89\x49" + bytes(99)))]
    assert complaint(dissect(pcap(frames)), 1).endswith(
        "the capture holds no iWARP; it has 16 packets: 7 of TCP (1 connection, port 80),"
        " 3 of RoCE v2 (RDMA, but not iWARP), 2 of UDP, 1 of ARP;"
        " not opened: 2 of GTP-U, 1 of EtherType 0x8949"
    )
    assert complaint(dissect(pcap([])), 1).endswith("holds no iWARP; it has no packets")
    assert "not opened: 10 of packets that end" in complaint(dissect(pcap(V4, snap=40)), 1)
