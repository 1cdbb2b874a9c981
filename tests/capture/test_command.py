"""`iwarp dissect` and `--pcap`, as a user runs them."""

import gzip
import os
import pty
import re
import signal
import statistics
import subprocess
import sys
import time
from random import Random

import pytest

from iwarp._cli import main
from iwarp._cli.dissect import figures
from tests import wire
from tests.capture import storage
from tests.capture.packets import ACK, FIN, PCAPS, Result, Talk, pcap, send
from tests.capture.test_esp import HEX, XFRM, encrypted
from tests.cli.commands import IWARP, complaint, iwarp, listening, records

NASTY = b"\x1b]0;owned\x07\x9b2J\r\n[red]</script>"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.fixture
def dissect(capsys, tmp_path):
    """Runs the command in this process, since importing scapy takes half a second."""

    def run(*arguments):
        words = []
        for each in arguments:
            if isinstance(each, Talk | bytes):
                path = tmp_path / f"{len(words)}.pcap"
                path.write_bytes(each if isinstance(each, bytes) else pcap(each.segments))
            words.append(str(path if isinstance(each, Talk | bytes) else each))
        status = main(["dissect", *words])
        return subprocess.CompletedProcess(words, status, *capsys.readouterr())

    return run


def test_the_summary(dissect):
    done = dissect(PCAPS / "self-fallback.pcap")
    assert (done.returncode, done.stderr, done.stdout.count("Connection ")) == (0, "", 1)
    for words in (
        "First try",
        "revision 1 (fell back from 2)",
        "latency",
        "closed by the",
        "0 errors",
    ):
        assert words in done.stdout
    assert len(done.stdout.splitlines()) < 24


def test_an_error_is_status_1_and_a_warning_is_not(dissect):
    done = dissect(Talk().start().send(0, *[wire.send(9)] * 10))
    assert done.returncode == 1
    assert (
        "packet 6: the initiator's Send has MSN 9, and 1 is due [wrong-msn, RFC 5041" in done.stdout
    )
    assert (done.stdout.count("MSN 9"), "the first of 10 like it" in done.stdout) == (1, True)
    assert dissect(Talk().start().send(1, wire.send(1))).returncode == 0


@pytest.mark.parametrize("name", sorted(path.name for path in PCAPS.glob("*.pcap")))
def test_the_timeline_has_a_line_for_each_message(dissect, name):
    lines = dissect("--timeline", PCAPS / name).stdout.splitlines()
    arrows = [line for line in lines if line[:7].strip().isdigit() and line[26:28] in ("->", "<-")]
    packets = [int(line[:7]) for line in arrows if "MPA Re" not in line]
    assert packets == [each.packet for each in Result(PCAPS / name).messages]


def test_json(dissect):
    talk = Talk().start().send(0, wire.write(7, 8, b"secret")).send(1, wire.terminate("11000000"))
    write, terminate, finding, connection = records(dissect("--json", talk).stdout)
    where = {"connection": 1, "sender": "initiator", "packet": 6, "time": 0.006}
    wanted = {"type": "message", "op": "write", "length": 6, "stag": 7, "offset": 8}
    assert write.items() >= (where | wanted).items()
    assert not {"msn", "payload"} & write.keys()
    assert terminate.items() >= {"op": "terminate", "layer": 1, "etype": 1, "code": 0}.items()
    assert finding.keys() == {"type", "severity", "rule", "section", "text", *where}
    ends = {
        "type": "connection",
        "id": 1,
        "initiator": "192.0.2.1:50000",
        "responder": "192.0.2.2:7471",
    }
    assert connection.items() >= ends.items()
    assert records(iwarp("demo", "--json").stdout)[0].keys() <= connection.keys()


@pytest.mark.parametrize("form", [[], ["--timeline"], ["--json"], ["--html", "-"]])
def test_payloads_are_shown_only_when_asked_for(dissect, form, tmp_path):
    talk = Talk().start().send(0, wire.send(1, b"secret"))
    spelling = b"secret".hex() if "--json" in form else "secret"
    assert spelling not in dissect(talk, *form, "--extract", tmp_path / "out").stdout
    assert spelling in dissect(talk, *form, "--payloads").stdout


def test_captured_octets_stay_text(dissect):
    talk = Talk().start(wire.request(0, 1, NASTY), wire.reply(wire.R, 1, NASTY))
    other = Talk(isn=(7, 9)).raw(0, wire.request()).raw(1, NASTY)
    shown = dissect("--payloads", talk.send(0, wire.send(1, NASTY)), other).stdout
    assert "\\x1b]0;owned" in shown
    assert shown.replace("\n", "").isprintable()


def test_extraction(dissect, tmp_path):
    payload = os.urandom(5000)
    talk = Talk().start().send(0, *send(1, payload), wire.read_request(1, 1, 0, 1))
    talk.send(0, wire.write(1, 0, b"abc"))
    assert dissect(talk, "--extract", tmp_path / "all").stderr == ""
    files = {path.name: path.read_bytes() for path in (tmp_path / "all").iterdir()}
    assert files == {"1-000001-initiator-send.bin": payload, "1-000003-initiator-write.bin": b"abc"}
    done = dissect(talk, "--extract", tmp_path / "some", "--max-payload", 10)
    assert (tmp_path / "some/1-000001-initiator-send.partial.bin").read_bytes() == payload[:10]
    assert "1 payload named .partial" in done.stderr


def test_several_files_and_one_connection(dissect):
    files = PCAPS / "self-terminate-read.pcap", PCAPS / "self-atomics.pcap"
    done = dissect("--json", *files)
    found = [(each["id"], each["file"]) for each in records(done.stdout) if "id" in each]
    assert (done.returncode, found) == (1, [(1, str(files[0])), (2, str(files[1]))])
    done = dissect("--json", "--connection", 2, *files)
    ids = {each.get("connection") or each["id"] for each in records(done.stdout)}
    assert (done.returncode, ids) == (0, {2})
    assert "no connection 3" in complaint(dissect("--json", "--connection", 3, *files), 2)


def test_esp_keys(dissect, tmp_path):
    (tmp_path / "keys").write_text(XFRM, encoding="utf-16")
    capture = pcap(encrypted())
    assert "2 messages" in dissect(capture, "--esp-key", f"0x1001:{HEX}").stdout
    assert "2 messages" in dissect(capture, "--esp-keys", tmp_path / "keys").stdout
    assert "SPI 0x1001" in complaint(dissect(capture), 1)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["missing.pcap"], 2, "missing.pcap: no such file"),
        (["."], 2, "is a directory"),
        ([b"\x1b[2J"], 2, "not a pcap or pcapng capture"),
        ([pcap([], link_type=247)], 2, "link type 247 (InfiniBand)"),
        ([pcap([])], 1, "holds no iWARP"),
        ([Talk().raw(0, b"GET / HTTP/1.1\r\n")], 1, "holds no iWARP"),
        ([Talk().start(), "--esp-key", "1:00"], 2, "--esp-key: aes-gcm takes"),
        ([Talk().start(), "--esp-keys", "missing"], 2, "missing: no such file"),
        ([Talk().start(), "--html", "missing/page.html"], 2, "cannot write"),
        ([Talk().start(), "--html", "other.pcap"], 2, "names the page to write"),
        ([Talk().start(), "--html", "-", "--json"], 2, "takes stdout"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_one_line_names_the_cause(dissect, arguments, status, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in complaint(dissect(*arguments), status)


def test_a_cut_off_file(dissect):
    done = dissect(gzip.compress(pcap(Talk().start().send(0, wire.send(1)).close().segments)[:-9]))
    assert (done.returncode, done.stderr) == (0, "")
    assert "warning    the file is cut off" in done.stdout
    assert "1 message, 0 errors, 1 warning" in done.stdout


def test_a_live_pipe_is_shown_as_it_comes_and_summed_up_at_ctrl_c():
    with subprocess.Popen([*IWARP, "dissect", "--json", "-"], **PIPES) as process:
        process.stdin.write(pcap(Talk().start().send(0, wire.send(1)).segments))
        process.stdin.flush()
        assert records(process.stdout.readline())[0]["op"] == "send"
        process.send_signal(signal.SIGINT)
        assert records(process.stdout.read())[0]["end"] == "open"
    assert process.returncode == 0


def test_long_work_shows_progress_on_a_terminal():
    data, (screen, terminal) = pcap(Talk().start().send(0, wire.send(1)).segments), pty.openpty()
    command, env = [*IWARP, "dissect", "--json", "-"], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stderr=terminal, env=env, **PIPES) as process:
        process.stdin.write(data)
        process.stdin.flush()
        process.stdout.readline()
        time.sleep(1.1)
        process.stdin.write(data[24:])
        process.stdin.flush()
        shown = b""
        while b"standard input" not in shown:
            shown += os.read(screen, 4096)
        assert records(process.communicate()[0])[0]["type"] == "connection"
    os.close(screen), os.close(terminal)


def without_scapy(*arguments):
    code = "import sys; sys.modules['scapy'] = None; from iwarp._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_no_command_needs_scapy(tmp_path):
    done = without_scapy("demo", "--pcap", tmp_path / "demo.pcap")
    assert (done.returncode, "'hello, RDMA'" in done.stdout) == (0, True)
    assert Result(tmp_path / "demo.pcap").ops["send"] == 3
    assert "1 connection" in without_scapy("dissect", tmp_path / "demo.pcap").stdout


def test_ping_records_at_both_ends(tmp_path):
    with listening("ping", "--listen", "0", "--pcap", str(tmp_path / "server")) as server:
        assert (
            iwarp("ping", server.where, "--count", 2, "--pcap", tmp_path / "client").returncode == 0
        )
    for name in "client", "server":
        result = Result(tmp_path / name)
        assert (result.ops["send"], result.timeless) == (8, [])
    assert "cannot record to" in complaint(iwarp("demo", "--pcap", tmp_path / "no/file"), 2)


def test_the_last_line_counts_findings_that_are_not_listed(dissect):
    done = dissect(Talk().start().send(0, *[wire.send(9)] * 250))
    assert done.stdout.endswith("250 messages, 250 errors, 0 warnings\n")


@pytest.mark.parametrize("source", ["trace", PCAPS / "self-atomics.pcap"], ids=["itself", "other"])
def test_a_page_replaces_only_a_page(dissect, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace").write_bytes(data := pcap(Talk().start().segments))
    assert dissect(source, "--html", "./trace").returncode == 2
    assert (tmp_path / "trace").read_bytes() == data
    assert [dissect(source, "--html", "page").returncode for _ in range(2)] == [0, 0]


def test_standard_input_that_is_closed(dissect, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    done = dissect("-")
    assert (done.returncode, done.stderr) == (2, "iwarp: standard input: it is closed\n")


NVME = PCAPS / "siw-nvme-target.pcap"


def test_the_summary_names_the_failed_the_unanswered_and_the_slowest(dissect):
    link = storage.nvme_link()
    for id in range(200):
        link.say(0, storage.nvme(id)).wait({7: 0.5, 9: 0.05, 11: 0.02}.get(id, 0))
        link.say(1, storage.nvme_done(id, 0x281 * (id in (3, 4))))
    done = dissect(link.say(0, storage.nvme(200, storage.NVME_WRITE)))
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert "Commands 201 NVMe-oF commands, 2 failed, 1 unanswered" in lines
    assert lines[-1] == "1 connection, 401 messages, 201 commands, 0 errors, 2 warnings"
    assert lines[lines.index("Command count failed unanswered octets median p99 worst") + 1 :][
        :9
    ] == [
        "Read 200 2 0 0 1.000 ms 21.000 ms 501.000 ms",
        "Write 1 0 1 0 - - -",
        "",
        "Failed Read 0x3 (connection 1, packet 12): Unrecovered Read Error; and 1 more like it",
        "Unanswered Write 0xc8 (connection 1, packet 406): no response in the capture",
        "Slowest Read 0x7 (connection 1, packet 20): 501.000 ms",
        "Read 0x9 (connection 1, packet 24): 51.000 ms",
        "Read 0xb (connection 1, packet 28): 21.000 ms",
        "",
    ]


def test_percentiles_of_many_are_close_and_take_little_room():
    random, row = Random(1), figures.Row()
    latencies = [random.lognormvariate(-8, 1) for _ in range(50_000)] + [0.0]
    for latency in latencies:
        row.add(latency)
    assert len(row.latencies) + len(row.buckets) < 2500
    wanted = statistics.quantiles(latencies, n=100)
    assert [row.percentile(50), row.percentile(99)] == pytest.approx(wanted[49::49], rel=0.006)
    assert row.percentile(100) == max(latencies)


def test_the_names_in_a_summary_are_limited(dissect):
    link = storage.Link()
    for n in range(100):
        link.say(0, storage.rpc(n, storage.call(n, 1, program=n)))
        link.say(1, storage.rpc(n, storage.reply(n, accepted=1)))
    shown = dissect(link).stdout
    assert re.search(r"^others +36 +36 ", shown, re.MULTILINE)
    assert "and 92 more; --commands lists them all" in shown


def test_commands_in_text_and_json(dissect):
    assert "Read 0x5c: FAILED, LBA Out of Range" in dissect(NVME, "--commands").stdout
    timeline = dissect(NVME, "--commands", "--timeline").stdout
    assert (timeline.count(" == "), timeline.count("for command 0x5c")) == (33, 2)
    for flags in ["--commands"], ["--protocol", "nvme"]:
        found = [
            each for each in records(dissect(NVME, "--json", *flags).stdout) if "failed" in each
        ]
        assert found == [each.as_dict() for each in storage.Commands(NVME).commands]
    wrong = dissect(NVME, "--protocol", "iser")
    assert (wrong.returncode, "[malformed-command]" in wrong.stdout) == (1, True)


def test_a_listing_has_a_line_for_a_command_only_if_asked(dissect):
    assert "command" not in {each["type"] for each in records(dissect(NVME, "--json").stdout)}
    assert " == " not in dissect(NVME, "--timeline").stdout


def test_connections_are_summed_up_in_order(dissect):
    shown = dissect(PCAPS / "siw-nvme-host.pcap").stdout  # they end in the order 2, 1, 4, 3
    assert re.findall(r"^Connection (\d)", shown, re.MULTILINE) == list("1234")


def test_the_timeline_shows_closes_and_resets(dissect):
    talk = Talk().start().send(0, wire.send(1)).raw(0, flags=FIN | ACK).reset(1)
    lines = [" ".join(line.split()) for line in dissect("--timeline", talk).stdout.splitlines()]
    assert lines[4:6] == [
        "7 0.006000 1 -- the initiator closed TCP (FIN)",
        "8 0.007000 1 -- the responder reset TCP (RST)",
    ]


def test_signals_are_not_counted_as_data(dissect):
    talk = Talk().start(
        *(frame(data=wire.block(rtr="write")) for frame in (wire.request, wire.reply))
    )
    talk.send(0, *[wire.write(0, 0)] * 3, wire.write(1, 0, b"data"), wire.send(1))
    assert "1 x Write, 1 x Send; also the RTR, 2 empty Writes\n" in dissect(talk).stdout


def test_the_timelines_columns_are_straight(dissect):
    sends = (wire.send(n, b"abc", opcode, stag=n) for n, opcode in enumerate(range(3, 7), 1))
    lines = dissect("--timeline", Talk().start().send(0, *sends)).stdout.splitlines()
    assert len({line.index("3 octets") for line in lines[3:7]}) == 1
