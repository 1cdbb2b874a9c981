"""No output replaces a file of another kind, and one that holds payloads is private."""

import json
import os
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest

import iwarp
from iwarp._cli import main
from iwarp._outputs import CAPTURE, Output
from iwarp.testing import Peer, Relay
from tests.capture.packets import PCAPS, Talk, earlier_capture, pcap, send
from tests.cli import commands

PAYLOAD = "1-000001-initiator-send.bin"
CHECK = "check --listen=0 --wait=0.01"
# Each of these writes to `file`.
COMMANDS = {
    "pcap": "demo --pcap file",
    "check-pcap": f"{CHECK} --pcap file",
    "check-page": f"{CHECK} --html file",
    "junit": f"{CHECK} --junit file",
    "page": "dissect in.pcap --html file",
    "payload-page": "dissect in.pcap --payloads --html file",
    "write": "dissect in.pcap --write file",
}
PUBLIC = ["junit", "page"]
PRIVATE = [name for name in COMMANDS if name not in PUBLIC]
FILES = {
    "text": b"my only copy",
    "xml": b'<?xml version="1.0"?><project/>',
    "svg": b"<svg></svg>",
    "baseline": json.dumps({"type": "case"}).encode(),
    "capture": (PCAPS / "self-atomics.pcap").read_bytes(),
    "page": b'<!DOCTYPE html>\n<html lang="en">an earlier page',
    "junit": b"<?xml version='1.0' encoding='utf-8'?>\n<testsuites>an earlier report",
}
KINDS = {"pcap": "capture", "check-pcap": "capture", "junit": "junit"}
KINDS |= dict.fromkeys(["check-page", "page", "payload-page"], "page")
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # `check` takes SIGTERM
    Path("in.pcap").write_bytes(pcap(Talk().start().send(0, *send(1, b"secret")).segments))
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def run(capsys):
    def run(line):
        return subprocess.CompletedProcess(line, main(line.split()), *capsys.readouterr())

    return run


@pytest.fixture
def refusal(run):
    """The complaint of a command that did no work and changed nothing."""

    def refusal(line):
        before = snapshot()
        done = run(line)
        assert (done.stdout, snapshot()) == ("", before)
        return commands.complaint(done, 2)

    return refusal


def snapshot():
    paths = Path().rglob("*")
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    ("output", "kind"),
    [(output, kind) for output in COMMANDS for kind in FILES if KINDS.get(output) != kind],
)
def test_a_file_of_another_kind_is_refused(refusal, output, kind):
    Path("file").write_bytes(FILES[kind])
    said = refusal(COMMANDS[output])
    assert "file" in said
    assert "exists already" in said


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("output", COMMANDS)
def test_a_link_to_another_kind_is_refused(refusal, output, link):
    Path("notes").write_bytes(FILES["text"])
    link("notes", "file")
    assert "exists already" in refusal(COMMANDS[output])


@pytest.mark.parametrize("output", KINDS)
def test_a_file_of_the_same_kind_is_replaced(run, output):
    Path("file").write_bytes(earlier := FILES[KINDS[output]])
    assert run(COMMANDS[output]).returncode < 2
    assert Path("file").stat().st_size
    assert earlier not in Path("file").read_bytes()
    assert mode("file") == (0o644 if output in PUBLIC else 0o600)
    assert run(COMMANDS[output]).returncode < 2


@pytest.mark.parametrize("before", ["missing", "empty", "symlink", "dangling", "hard-link"])
@pytest.mark.parametrize("output", COMMANDS)
def test_only_what_holds_payloads_is_private(run, output, before):
    real = Path("file" if before in ("missing", "empty") else "real")
    if before not in ("missing", "dangling"):
        real.touch()
    if real.name == "real":
        (os.link if before == "hard-link" else os.symlink)(real, "file")
    assert run(COMMANDS[output]).returncode < 2
    assert real.stat().st_size
    assert mode(real) == (0o644 if output in PUBLIC else 0o600)


@as_root
@pytest.mark.parametrize("output", PRIVATE)
def test_payloads_go_to_no_other_users_file(refusal, output):
    Path("file").touch(0o600)
    os.chown("file", NOBODY, NOBODY)
    assert "belongs to another user" in refusal(COMMANDS[output])


@as_root
def test_payloads_go_to_no_other_users_fifo(refusal):
    os.mkfifo("file")
    os.chown("file", NOBODY, NOBODY)
    assert "belongs to another user" in refusal(COMMANDS["payload-page"])


def test_a_file_system_may_impose_its_owner_on_a_file_that_we_make(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    output = Output("file", CAPTURE, private=True)
    for _ in range(2):
        with output.open(replace=False) as file:
            file.write(earlier_capture())
    assert Path("file").stat().st_size == 2 * len(earlier_capture())


@pytest.mark.parametrize("output", COMMANDS)
def test_a_folder_is_refused(refusal, output):
    os.mkdir("file")
    assert "file" in refusal(COMMANDS[output])


@pytest.mark.parametrize("option", ["--html=missing/", "--write=", "--write=missing/file"])
def test_a_name_that_can_be_no_file_is_refused(refusal, option):
    assert "no such file" in refusal(f"dissect in.pcap {option}")


@pytest.mark.parametrize("output", ["pcap", "check-pcap"])
def test_a_recording_needs_a_regular_file(refusal, output):
    os.mkfifo("file")
    assert "not a regular file" in refusal(COMMANDS[output])


@pytest.mark.parametrize("output", ["check-page", "payload-page", "junit"])
def test_a_fifo_gets_one_report(run, output):
    os.mkfifo("file")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(Path("file").read_text)
        assert run(COMMANDS[output]).returncode < 2
    assert reading.result().endswith(("</html>\n", "</testsuites>\n"))
    assert "was stopped" not in reading.result()
    assert mode("file") == 0o644


def test_reports_may_go_to_the_null_device(run):
    before = mode(os.devnull)
    done = run(f"{CHECK} --html {os.devnull} --junit {os.devnull}")
    assert (done.returncode, mode(os.devnull)) == (1, before)


def test_a_report_may_go_to_a_pipe_on_standard_output():
    done = commands.iwarp(*CHECK.split(), "--json", "--junit", "/dev/stdout")
    assert ElementTree.fromstring(done.stdout).tag == "testsuites"


def test_a_file_that_takes_standard_output_is_refused():
    command = [*commands.IWARP, "dissect", "in.pcap", "--html", "/dev/stdout"]
    with open("log", "w") as log:
        done = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, text=True, timeout=60)
    assert "standard output" in commands.complaint(done, 2)
    assert Path("log").read_text() == ""


@pytest.mark.parametrize("wrong", ["--junit", "--html", "--pcap"])
def test_check_replaces_nothing_if_one_output_is_refused(refusal, wrong):
    kinds = {"--junit": "junit", "--html": "page", "--pcap": "capture", wrong: "text"}
    for kind in kinds.values():
        Path(kind).write_bytes(FILES[kind])
    options = " ".join(f"{option} {kind}" for option, kind in kinds.items())
    assert "text: it exists already" in refusal(f"{CHECK} {options}")


def test_dissect_makes_nothing_if_one_output_is_refused(refusal):
    Path("notes").write_bytes(FILES["text"])
    Path("empty").touch()
    assert "notes" in refusal("dissect in.pcap --extract out --write empty --html notes")


def test_the_library_refuses_before_it_connects():
    Path("notes").write_bytes(FILES["text"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        for call in [
            lambda: iwarp.connect(*address, pcap="notes"),
            lambda: iwarp.listen(pcap="notes"),
            lambda: Peer.connect(*address, pcap="notes"),
            lambda: Peer.accept(server, pcap="notes"),
            lambda: Relay(*address, pcap="notes"),
        ]:
            with pytest.raises(ValueError, match="cannot record to notes: it exists already"):
                call()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert Path("notes").read_bytes() == FILES["text"]


def test_a_recording_adds_nothing_to_a_file_that_has_taken_its_place(caplog):
    with iwarp.serve(list, pcap="file") as server:
        Path("file").write_bytes(FILES["text"])
        with iwarp.connect(*server.address) as conn:
            conn.send(b"secret")
    assert Path("file").read_bytes() == FILES["text"]
    assert "stopped recording" in caplog.text


def test_extracted_payloads_are_private(run):
    assert run("dissect in.pcap --extract out").returncode == 0
    payload = Path("out", PAYLOAD)
    assert (mode("out"), mode(payload)) == (0o700, 0o600)
    payload.write_bytes(b"an earlier payload")
    payload.chmod(0o644)
    assert run("dissect in.pcap --extract out").returncode == 0
    assert (payload.read_bytes(), mode(payload)) == (b"secret", 0o600)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_payload_is_extracted_through_a_link(refusal, link):
    Path("notes").write_bytes(FILES["text"])
    link("notes", PAYLOAD)
    assert f"{PAYLOAD}: it is a link" in refusal("dissect in.pcap --extract .")


def test_no_payload_replaces_the_capture_that_is_being_read(refusal):
    os.rename("in.pcap", PAYLOAD)
    assert "would destroy" in refusal(f"dissect {PAYLOAD} --extract .")
