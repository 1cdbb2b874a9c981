"""`iwarp check` as users run it."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from unittest.mock import ANY
from xml.etree import ElementTree

import pytest

import iwarp as library
from iwarp._addresses import show
from iwarp.capture import dissect
from iwarp.check import _runner as runner
from iwarp.testing import Peer, Segment
from tests import wire
from tests.check.stack import Model
from tests.cli.commands import IWARP, complaint, iwarp, listening, records

# A shell's loop would spend its time starting Python.
PING_FOR_EVER = """
import sys
from iwarp._cli import main
while True:
    main(["ping", *sys.argv[1:]])
"""
NEED_REVISION_2 = {case.title for case in runner.CASES if case.spec == 6581} | {
    *("reads-in-order", "reads-beyond-ird", "atomic-order", "rtr-awaited"),
    "crc-off",  # and this needs --no-crc
}
# Between them, the first two set-ups leave no case to skip.
SET_UPS = [
    ([], lambda title: title.startswith("marker") or title == "crc-off"),
    (["--markers", "--no-crc"], lambda title: title == "crc-one-sided"),
    (["--revision=1"], lambda title: title.startswith("marker") or title in NEED_REVISION_2),
]
set_ups = pytest.mark.parametrize(
    ("options", "may_skip"), SET_UPS, ids=["default", "markers", "revision-1"]
)


def by_verdict(text):
    found = {"pass": {}, "fail": {}, "skip": {}}
    for record in records(text):
        found[record["verdict"]][record["name"].split("/")[-1]] = record["actual"]
    return found


def assert_all_pass(text, role, may_skip):
    found = by_verdict(text)
    assert found["fail"] == {}
    assert not {title: why for title, why in found["skip"].items() if not may_skip(title)}
    assert len(found["pass"]) + len(found["skip"]) == len(runner.choose(role))


@contextlib.contextmanager
def check_listening(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*IWARP, "check", "--listen", "0", "--json", *arguments], **pipes
    ) as check:
        try:
            yield check, check.stderr.readline().split()[-1]
        finally:
            check.kill()


@contextlib.contextmanager
def model(*fault, **options):
    with contextlib.ExitStack() as stack:
        stack.callback((running := Model(*fault, **options)).stop)
        yield running


@set_ups
def test_our_responder_passes_every_case(options, may_skip):
    with listening("ping", "--listen", "0", *options) as server:
        for pipe in (server.stdout, server.stderr):  # or it would block on its own reports
            threading.Thread(target=pipe.read, daemon=True).start()
        done = iwarp("check", server.where, "--json")
    assert_all_pass(done.stdout, "responder", may_skip)
    assert (done.returncode, done.stderr) == (0, "")


@set_ups
def test_our_initiator_passes_every_case(options, may_skip):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with check_listening() as (check, where):
        size = ["--size", "1500"] * bool(options)
        command = [sys.executable, "-c", PING_FOR_EVER, where, *options, *size]
        with subprocess.Popen(command, **quiet) as client:
            try:
                out, err = check.communicate(timeout=100)
            finally:
                client.kill()
    assert_all_pass(out, "initiator", may_skip)
    assert (check.returncode, err) == (0, "")


@pytest.mark.parametrize("options", [{}, {"revision": 1}, {"ird": 0}], ids=str)
def test_another_application_gets_the_cases_that_need_no_rping(options):
    def serve(request):
        with contextlib.suppress(library.Error), request.accept() as conn:
            conn.send(b"welcome")
            while conn.recv().data:
                conn.send(b"what?")

    def accept_all():
        with contextlib.suppress(library.Closed):
            for request in listener:
                threading.Thread(target=serve, args=[request], daemon=True).start()

    with library.listen(**options) as listener:
        threading.Thread(target=accept_all, daemon=True).start()
        done = iwarp("check", show(listener.address), "--json", "--timeout", "2")
    found = by_verdict(done.stdout)
    assert (found["fail"], done.returncode) == ({}, 0)
    assert len(found["pass"]) > (10 if "ird" in options else 50)
    assert "rping's protocol, which broke off: a Send of 7 octets" in found["skip"]["send-too-long"]


def test_a_failure_is_explained_in_the_table_and_in_junit(tmp_path):
    chosen = "--only=send-too-long,wrong-key", "--only=marker-wrong"
    with model("send-too-long") as peer:
        done = iwarp("check", show(peer.address), *chosen, "--junit", tmp_path / "out.xml")
    assert (done.returncode, done.stderr) == (1, "")
    assert [" ".join(line.split()) for line in done.stdout.splitlines()[1:] if line] == [
        "The peer is the responder, and speaks rping's protocol.",
        "Level Case Actual",
        "pass MUST 5044/7.1.1/wrong-key the connection was closed",
        "skip SHOULD 5044/8/marker-wrong the peer does not ask for markers",
        "FAIL MUST 5041/7.1/send-too-long Terminate: no buffer available (1/2/2)",
        "FAIL 5041/7.1/send-too-long",
        "rule: A Send that is longer than the posted buffer is refused. (MUST, RFC",
        "5041 section 7.1)",
        "expected: Terminate: message too long for the buffer (1/2/5)",
        "actual: Terminate: no buffer available (1/2/2)",
        "1 passed, 1 failed (1 MUST, 0 SHOULD), 1 skipped",
    ]
    [suite] = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [suite.get(name) for name in ("tests", "failures", "skipped", "errors")] == list("3110")
    assert [case[0].tag for case in suite.iter("testcase")] == ["system-out", "skipped", "failure"]
    assert "expected: Terminate: message too long" in suite[-1][0].text


def test_the_json_record_and_the_capture(tmp_path):
    with model() as peer:
        only = "--only", "5041/7.1/unknown-queue"
        done = iwarp("check", show(peer.address), *only, "--json", "--pcap", tmp_path / "a.pcap")
    terminate = "Terminate: invalid queue number (1/2/1)"
    assert records(done.stdout) == [
        {
            "type": "case",
            "name": "5041/7.1/unknown-queue",
            "rule": "RFC 5041 section 7.1",
            "level": "MUST",
            "text": "A segment for a queue that does not exist is refused.",
            "verdict": "pass",
            "expected": terminate,
            "actual": terminate,
            "run": ANY,
        }
    ]
    ends = [each for each in dissect(tmp_path / "a.pcap") if getattr(each, "op", "") == "terminate"]
    assert [(each.layer, each.etype, each.code) for each in ends] == [(1, 2, 1)]


def listed(*arguments):
    return [
        record["name"] for record in records(iwarp("check", "--list", "--json", *arguments).stdout)
    ]


def test_listing_and_choosing():
    assert listed() == [case.name for case in runner.choose("responder")]
    assert listed("--listen", "--only", "RFC6581/9.1") == [
        f"6581/9.1/{title}" for title in ("reply-ird-3fff", "reply-ord-3fff", "insufficient-ird")
    ]
    assert listed("--only", "5044/8", "--must") == ["5044/8/nothing-after-error"]
    assert listed("--only=cut-*", "--skip=*-crc,*e*r") == [
        f"5044/6/cut-{title}" for title in ("length", "payload", "every-octet")
    ]
    sections = {case.section for case in runner.choose("responder", ["5040/5"])}
    assert {"5", "5.1", "5.2.1"} < sections
    first = iwarp("check", "--list").stdout.splitlines()[0].split(None, 2)
    assert first == [runner.CASES[0].name, "MUST", runner.CASES[0].text]


def test_the_help_warns():
    text = " ".join(iwarp("check", "--help").stdout.split())
    assert "sends invalid frames" in text
    assert "only on a peer that you may disturb" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give the HOST"),
        (["--list", "--only", "nothing"], "matches 'nothing'"),
        (["--list", "--only", "5044/wrong-kye"], "did you mean wrong-key?"),
        (["--list", "--only", "rejection"], "that is the responder"),
        (["--list", "--skip", "*"], "leaves no case"),
        (["--listen", "0", "--timeout", "nan"], "not a number of seconds"),
        (["--listen", "0", "--junit", "/no/such/folder.xml"], "cannot write"),
        (["--listen", "0", "--pcap", "/no/such/folder.pcap"], "cannot record"),
        (["127.0.0.1:99999"], "port"),
    ],
)
def test_a_wrong_call(arguments, words):
    assert words in complaint(iwarp("check", *arguments), 2)


def test_nobody_there(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = iwarp("check", show(deaf.getsockname()), "--junit", tmp_path / "out.xml")
    assert "connection refused" in complaint(done, 1)
    assert ElementTree.parse(tmp_path / "out.xml").getroot()[0].get("errors") == "1"
    done = iwarp("check", "--listen", "0", "--wait", "0.1")
    assert "nobody connected within 0.1 s" in complaint(done, 1)


@pytest.mark.parametrize(
    ("greeting", "words"),
    [(b"", "no MPA Reply came within 0.2 s"), (b"\x1b[2J<&\r\n", r"it sent b'\x1b[2J<&'")],
)
def test_a_server_that_is_not_iwarp(greeting, words):
    def greet():
        with contextlib.suppress(OSError):
            while True:
                stack.enter_context(server.accept()[0]).sendall(greeting)

    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=greet, daemon=True).start()
        timeout = "--timeout=5" if greeting else "--timeout=0.2"
        line = complaint(iwarp("check", show(server.getsockname()), timeout), 1)
        server.shutdown(socket.SHUT_RDWR)
    assert "accepts no MPA Request" in line
    assert words in line


def test_a_rejection_is_shown_as_text(tmp_path):
    def reject_all():
        with contextlib.suppress(library.Closed):
            for request in listener:
                request.reject(b"\x1b[2J]]><&")

    with library.listen() as listener:
        threading.Thread(target=reject_all, daemon=True).start()
        done = iwarp("check", show(listener.address), "--junit", tmp_path / "out.xml")
    words = r"the private data b'\x1b[2J]]><&'"
    assert words in complaint(done, 1)
    assert words in ElementTree.parse(tmp_path / "out.xml").find(".//error").get("message")


def test_pings_spare_buffers_are_each_clients_own():
    def spare(peer):
        peer.handshake()
        peer.send(Segment("send", struct.pack(">QII", 0, 1, 7)))
        peer.send(peer.recv().response(b"secret\0"))
        offset, stag, length = struct.unpack(">QII", peer.recv().payload)
        peer.send(Segment.read_request(stag, offset, length))
        assert peer.recv().payload == bytes(length)
        peer.send(Segment("write", b"secret", stag=stag, offset=offset))
        return Segment.read_request(stag, offset, 6)

    with listening("ping", "--listen", "0") as server:
        host, port = server.where.split(":")
        with Peer.connect(host, int(port)) as first, Peer.connect(host, int(port)) as second:
            first.send(read := spare(first))
            assert first.recv().payload == b"secret"
            spare(second)
            second.send(read)
            assert second.recv().code in ((0, 1, 0), (0, 1, 3))


class Dying(Model):
    """A Request with the Reply's key is its end: it hangs up, and then refuses or ignores all."""

    def __init__(self, hangs):
        self.hangs, self.dead = hangs, False
        super().__init__()

    def _serve(self, sock, initiator):
        if not self.dead and sock.recv(16, socket.MSG_PEEK | socket.MSG_WAITALL) != wire.REPLY_KEY:
            super()._serve(sock, initiator)
            return
        with sock:
            while self.dead and sock.recv(1000):
                pass
            self.dead = True
            if not self.hangs:
                self.stop()


@pytest.mark.parametrize("hangs", [False, True], ids=["crashes", "hangs"])
def test_a_peer_that_dies_fails_the_case_though_it_closed_as_due(hangs):
    peer = Dying(hangs)
    done = iwarp("check", show(peer.address), "--json", "--only=5044/7,7306", "--timeout=2")
    peer.stop()
    found = by_verdict(done.stdout)
    assert list(found["fail"]) == ["same-role"]
    assert "then the peer was gone" in found["fail"]["same-role"]
    assert found["skip"]["fetch-add"] == "not run, since the peer was gone"
    assert "the peer was gone after 5044/7.1.2/same-role, with 21 cases" in complaint(done, 1)


def test_a_server_for_one_client_gets_a_hint():
    class Once(Model):
        def _serve(self, sock, initiator):
            self.stop()
            super()._serve(sock, initiator)

    assert "a stock rping server needs -P" in complaint(iwarp("check", show(Once().address)), 1)


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda check: check.send_signal(signal.SIGINT), 130),
        (lambda check: check.terminate(), 130),
        (lambda check: check.stdout.close(), 141),
    ],
    ids=["ctrl-c", "sigterm", "head"],
)
@pytest.mark.parametrize("form", [[], ["--json"]], ids=["table", "json"])
def test_a_stopped_run_keeps_its_results_and_is_not_green(tmp_path, form, stop, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with model() as peer:
        command = [*IWARP, "check", show(peer.address), *form, "--junit", tmp_path / "out.xml"]
        with subprocess.Popen(
            command, env=os.environ | {"PYTHONUNBUFFERED": "1"}, **pipes
        ) as check:
            next(line for line in check.stdout if runner.CASES[0].name in line)
            stop(check)
            assert (check.stderr.read(), check.wait(20)) == ("", status)
    [suite] = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (suite[1].get("name"), suite.get("errors")) == (runner.CASES[0].name, "1")
    assert "the run was stopped after" in suite[-1][0].get("message")
