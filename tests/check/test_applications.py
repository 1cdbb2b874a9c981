"""`iwarp check --application`. tests/interop has the runs against the kernel's targets."""

import json
import random
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp as library
from iwarp._addresses import show
from iwarp._cli.check.baseline import Baseline
from iwarp.check import Application, require
from iwarp.check import _runner as runner
from iwarp.testing import Segment
from tests import wire
from tests.check.rig import modelled, results, verdicts
from tests.check.stack import BASE, HangUp, Stream
from tests.check.test_command import by_verdict, model
from tests.check.test_own_cases import echo, write
from tests.cli.commands import complaint, iwarp
from tests.test_examples import ROOT

__all__ = ["echo", "write"]

MANUAL = (ROOT / "docs/check.md").read_text().split("### An application of your own")[1]
EXAMPLE = re.findall(r"^```python\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE)[0]
DATA = bytes(range(64))


class Lending(Stream):
    """Like a storage target, it shows no memory but the sink of a Read, which allows no Reads."""

    def server(self):
        while True:
            message = yield
            if message == b"read".ljust(16):
                self.read(sink := self.register(len(DATA), "sw"), 1, 0, len(DATA))
                continue
            if message == b"write".ljust(16):
                self.emit(wire.write(2, 0, bytes(sink.data)[self.has("round-trip") :]))
            self.post(wire.SEND, 0, b"done")


class Borrower(Application):
    """It uses only what is public."""

    too_long = 5000

    def prompt(self):
        return Segment("send", b"answer".ljust(16))

    def answered(self):
        self.session.expect("send")

    def make_read(self):
        self.session.send(Segment("send", b"read".ljust(16)))
        return self.session.expect("read_request"), DATA

    def make_write(self):
        self.session.send(Segment("send", b"write".ljust(16)))
        require(self.session.expect("write").payload == DATA, "other data")
        self.answered()


def lending(cases, fault=None, stream=Lending):
    settings = {"application": Borrower}
    with modelled("responder", fault, stream=stream, settings=settings) as (_, target):
        return results(target, runner.choose("responder", *cases))


def test_a_sink_opens_the_cases_that_need_no_reading_back():
    found = lending([(), ["*marker*", "7306"]])
    assert verdicts(found, "fail") == {}
    assert verdicts(found, "skip").keys() == {
        *("pad-zero", "write-segments", "write-part", "read-part", "read-after-write"),
        *("write-before", "read-before", "write-overruns", "read-overruns", "write-forbidden"),
        "crc-off",
    }


def test_each_case_that_the_interface_opens_finds_its_fault():
    titles = "round-trip", "send-segments", "send-too-long", "send-invalidate"
    titles += "response-segments", "response-beyond", "write-beyond", "write-wraps"
    titles += "read-sink", "reads-in-order", "reads-beyond-ird"
    faults = {title: title for title in titles}
    faults |= {"read-beyond": "read-forbidden", "read-forbidden": "wrong-code"}
    faults |= {"write-foreign-stag": "bare-close", "read-foreign-stag": "terminate-layout"}
    with ThreadPoolExecutor(8) as pool:  # some show only when a wait runs out
        runs = {title: pool.submit(lending, [[title]], fault) for title, fault in faults.items()}
    found = {title: run.result()[title] for title, run in runs.items()}
    assert verdicts(found, "fail").keys() == faults.keys()
    assert [each.actual for each in found.values() if "before the case" in each.actual] == []


@pytest.mark.parametrize("title", ["write-foreign-stag", "read-forbidden"])
def test_what_an_application_may_allow_is_no_failure(title):
    assert lending([[title]], title)[title].actual.startswith("it was allowed")


def test_a_gate_notices_that_a_faulty_refusal_has_become_no_refusal(tmp_path):
    [before], [after] = (
        lending([["read-forbidden"]], fault).values() for fault in ("wrong-code", "read-forbidden")
    )
    record = {"name": before.case.name, "verdict": before.verdict, "actual": before.actual}
    (path := tmp_path / "baseline").write_text(json.dumps(record))
    assert (before.verdict, after.verdict) == ("fail", "skip")
    assert Baseline(str(path)).change(after) == "worse"


def test_no_write_lands_in_a_pool_around_the_sink():
    """A target may register all its buffers as one region, which then holds other hosts' data."""
    strays, sink = [], BASE + (1 << 45)

    class Pooled(Lending):
        def read(self, region, stag, offset, length):
            self.reading = region
            body = struct.pack(">IQIIQ", region.stag, sink, length, stag, offset)
            self.post(wire.READ_REQUEST, 1, body)

        def locate(self, name, right, stag, offset, length):
            if abs(offset - sink) < 1 << 40 and not sink <= offset <= sink + len(DATA) - length:
                strays.append((name, offset - sink))
            return super().locate(name, right, stag, (offset - sink + BASE) % 2**64, length)

    found = lending([["write-*", "response-*", "read-be*"]], stream=Pooled)
    assert (strays, verdicts(found, "fail")) == ([], {})
    assert {"write-before", "write-beyond", "read-before"} < verdicts(found, "pass").keys()


class NeedsDepths(Lending):
    """As Linux's NFS server, it rejects a client that does not say that it serves Reads."""

    flags_of_rejection = wire.R

    def respond(self):
        self.fill(20)
        if not self.buffer[16] & wire.S:
            self.sock.sendall(wire.reply(self.flags_of_rejection, 2, bytes(4)))
            while self.sock.recv(1 << 16):
                pass
            raise HangUp
        super().respond()


def test_the_application_s_rejection_is_not_the_device_s_failure():
    class Enhances(NeedsDepths):
        flags_of_rejection = wire.R | wire.S

    class UnderRping(NeedsDepths):
        server = Stream.server

    titles = ["revision-1", "unenhanced-reply"]
    assert list(verdicts(lending([titles], stream=NeedsDepths), "skip")) == titles
    assert list(verdicts(lending([titles], stream=Enhances), "fail")) == titles
    with modelled("responder", stream=UnderRping) as (_, target):  # which accepts everybody
        assert list(verdicts(results(target, runner.choose("responder", titles)), "fail")) == titles


def test_nvme_against_the_example_target(tmp_path):
    """It has no discovery controller, and the sinks of its Reads take nothing but a Response."""
    (disk := tmp_path / "disk").write_bytes(data := random.Random(1).randbytes(8192))
    command = [sys.executable, ROOT / "examples/storage/nvme_target.py", disk, "nqn.x", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as target:
        try:
            where = target.stdout.readline().split()[-1]
            done = iwarp("check", where, "--application=nvme", "--json")
        finally:
            target.terminate()
    found = by_verdict(done.stdout)
    assert (found["fail"], done.returncode, disk.read_bytes()) == ({}, 0, data)
    assert {"send-too-long", "cut-payload", "response-beyond"} < found["pass"].keys()
    assert "refuses Connect to its discovery controller" in found["skip"]["round-trip"]


def test_an_application_that_was_asked_for_must_answer():
    with model() as peer:
        done = iwarp("check", show(peer.address), "--application=nfs")
    assert "the peer does not speak nfs's protocol" in complaint(done, 1)
    assert "rping" not in done.stderr


def nfs_server(body):
    """A model, whose reply to COMPOUND is `body(tag)`. It Writes whenever it is offered a chunk."""

    def handle(conn):
        for message in conn:
            words = struct.unpack_from(">12I", message.data)
            call, chunk = message.data[28:], None
            if words[4]:  # a Read list
                call = conn.read(
                    library.RemoteBuffer(words[6], words[8] << 32 | words[9], words[7])
                )
            elif words[6]:
                call = message.data[48:]
                chunk = library.RemoteBuffer(words[8], words[10] << 32 | words[11], words[9])
            reply = call[:4] + struct.pack(">4I", 1, 0, 0, 0) + body(call[68:136])
            if chunk:
                conn.write(reply, chunk)
                conn.send(message.data[:12] + struct.pack(">I", 1) + message.data[16:48])
            else:
                conn.send(message.data[:12] + bytes(16) + reply)

    return library.serve(handle)


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        (lambda tag: bytes(8) + tag, "pass"),
        (lambda tag: struct.pack(">3I", 2, 3, 3), "pass"),
        (lambda tag: bytes(8) + tag.replace(b"M", b"m"), "fail"),
    ],
    ids=["version-4", "only-version-3", "spoilt"],
)
def test_nfs_checks_what_the_server_can_repeat(body, verdict):
    with nfs_server(body) as server:
        options = "--application=nfs", "--only=round-trip", "--json"
        found = by_verdict(iwarp("check", show(server.address), *options).stdout)
    assert list(found[verdict]) == ["round-trip"]


def test_the_manual_s_application_serves_the_built_in_cases_and_its_own(echo, tmp_path):
    (path := tmp_path / "echo.py").write_text(EXAMPLE + "print('loaded')\n")
    options = "--application", path, "--cases", path, "--only=5044/6,send-too-long,echo"
    done = iwarp("check", show(echo.address), *options, "--json")
    found = by_verdict(done.stdout)
    assert (found["fail"], done.returncode, done.stderr) == ({}, 0, "loaded\n")
    assert {"cut-payload", "cut-trailer", "repeated"} < found["pass"].keys()
    assert list(found["skip"]) == ["send-too-long"]


CLASS = """
from iwarp.check import Application
class Mine(Application):
    def prompt(self): return Segment("send", bytes(16))
    def answered(self): self.session.expect("send")
"""


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("", 2, "needs one subclass of iwarp.check.Application, not 0"),
        (CLASS + CLASS.replace("Mine", "Other"), 2, "not 2"),
        (CLASS.replace("answered", "answer"), 2, "Mine lacks answered"),
        (CLASS + "    private_data = 'text'", 2, "private_data must be bytes"),
        (CLASS + "    private_data = bytes(600)", 2, "has 600 octets"),
        (CLASS + "    only = 'initiator'", 2, "only for a peer that is the initiator"),
        (CLASS.replace("16", "3"), 1, "a prompt must be a Send of 16 to 400 octets"),
        (
            CLASS.replace('expect("send")', 'expect("write")') + "    def begin(self): pass",
            1,
            "does not speak mine's protocol: a Send of 16 octets",
        ),
        (CLASS + "    def begin(self): 1 / 0", 1, "by zero (team.py, line 13)"),
    ],
)
def test_an_application_that_cannot_be_used_is_named(write, echo, body, status, words):
    done = iwarp("check", show(echo.address), "--application", write(body))
    assert words in complaint(done, status)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--application=nvmf"], "must be rping, nvme, nfs or a FILE.py, not 'nvmf'"),
        (["--application=nvme", "--listen"], "only for a peer that is the responder"),
    ],
)
def test_a_wrong_application(arguments, words):
    assert words in complaint(iwarp("check", "--list", *arguments), 2)
