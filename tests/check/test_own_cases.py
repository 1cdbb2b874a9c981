"""`iwarp check --cases`, and the public `iwarp.check`."""

import contextlib
import re
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

import iwarp as library
from iwarp._addresses import show
from tests.check.test_command import by_verdict, check_listening
from tests.cli.commands import complaint, iwarp, records
from tests.test_examples import ROOT

MANUAL = (ROOT / "docs/check.md").read_text().split("## Cases of your own")[1]
EXAMPLE, PRINTED = re.findall(r"^```(?:python)?\n([ip].*?)```", MANUAL, re.DOTALL | re.MULTILINE)[
    :2
]
HEAD = """\
from iwarp.check import Cases, Failed, Skipped, require
from iwarp.testing import Segment
cases = Cases("Team")
def case(run): return cases.case("1", "A rule.")(run)
def opened(target, **options):
    (session := target.connect()).handshake(**options)
    return session
"""


@pytest.fixture
def write(tmp_path):
    def write(body):
        (path := tmp_path / "team.py").write_text(HEAD + textwrap.dedent(body))
        return path

    return write


@pytest.fixture
def echo():
    """An application that is no rping. It keeps what it was sent."""

    def handle(conn):
        with contextlib.suppress(library.Error):
            region = conn.register(bytearray(b"readable"), remote_read=True)
            for message in conn:
                server.heard.append(message.data)
                if message.data == b"bye":
                    return
                conn.send(region.remote.pack() if message.data == b"where" else message.data)

    with library.serve(handle, private_data=b"hi") as server:
        server.heard = []
        yield server


@pytest.fixture
def nvme(tmp_path):
    (disk := tmp_path / "disk").write_bytes(bytes(4096))
    command = [sys.executable, ROOT / "examples/storage/nvme_target.py", disk, "nqn.x", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as target:
        try:
            yield target.stdout.readline().split()[-1]
        finally:
            target.terminate()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]
)
def test_the_manuals_cases_pass_against_the_nvme_target(nvme, tmp_path, encoding, newline):
    (path := tmp_path / "nvme_cases.py").write_text(EXAMPLE, encoding, newline=newline)
    done = iwarp("check", nvme, "--cases", path, "--only", "nvme")
    assert (done.returncode, done.stderr) == (0, "")
    assert PRINTED in done.stdout


def test_private_data_opens_the_built_in_cases_to_the_nvme_target(nvme):
    assert "give --private-data" in complaint(iwarp("check", nvme), 1)
    queue = "0000 0000 2000 1f00 ffff" + "00" * 22
    done = iwarp("check", nvme, "--private-data", queue, "--json", "--timeout=2")
    found = by_verdict(done.stdout)
    assert (found["fail"], done.returncode) == ({}, 0)
    assert {"block-missing", "write-unknown-stag", "crc-checked"} < found["pass"].keys()


def test_a_case_that_raises_fails_alone(write, echo, tmp_path):
    path = write("""
        import json, sys
        print("loading")
        @case
        def divides(target): 1 / 0
        @case
        def asserts(target): assert opened(target) is None, "it opened"
        @case
        def in_a_library(target): json.loads("")
        @case
        def exits(target): sys.exit(0)
        @case
        def compares(target): return 1 == 2
        @case
        def mistypes(target): opened(target).expect("sned")
        @cases.refusal("1", "A rule.")
        def forgets(target): opened(target)
        @case
        def fails(target): raise Failed("\\x1b[2J")
        @case
        def skips(target): raise Skipped("no such feature")
        @case
        def passes(target): print("chatter")
    """)
    junit = "--junit", tmp_path / "out.xml"
    done = iwarp("check", show(echo.address), "--cases", path, "--only=team", "--json", *junit)
    found, raised = by_verdict(done.stdout), "the case raised "
    assert found["fail"].pop("mistypes").startswith(raised + "ValueError: op must be one of")
    assert found["fail"].pop("in-a-library").endswith("(char 0) (team.py, line 16)")
    assert found == {
        "fail": {
            "divides": raised + "ZeroDivisionError: division by zero (team.py, line 12)",
            "asserts": raised + "AssertionError: it opened (team.py, line 14)",
            "exits": raised + "SystemExit: 0 (team.py, line 18)",
            "compares": raised + "TypeError: a case must return a string or None, not bool",
            "forgets": raised + "TypeError: a refusal must return its Session, not None",
            "fails": "\x1b[2J",
        },
        "skip": {"skips": "no such feature"},
        "pass": {"passes": "as expected"},
    }
    assert (done.returncode, done.stderr, echo.heard) == (1, "loading\nchatter\n", [])
    assert records(done.stdout)[0]["rule"] == "Team section 1"
    assert ElementTree.parse(tmp_path / "out.xml").find(".//testcase").get("classname") == "Team"


def test_what_a_case_does_to_the_process_ends_with_it(write, echo, tmp_path):
    path = write("""
        import os, subprocess, sys
        def child(): subprocess.run([sys.executable, "-c", "print('a child')"])
        child()
        @case
        def meddles(target):
            child()
            os.chdir("elsewhere")
            target.timeout = None
            target.connect()
        @case
        def follows(target): return f"{opened(target).peer.timeout:g}"
    """)
    (tmp_path / "elsewhere").mkdir()
    options = "--cases", path, "--only=team", "--json", "--junit=out.xml"
    done = iwarp("check", show(echo.address), *options, cwd=tmp_path)
    assert (by_verdict(done.stdout)["pass"], done.stderr) == ({"follows": "5"}, "a child\n" * 2)
    assert ElementTree.parse(tmp_path / "out.xml").find("testsuite").get("tests") == "2"


def test_each_method_of_a_session_passes_and_fails(write, echo):
    path = write("""
        import iwarp
        def after(target, data, **how):
            (session := opened(target)).send(Segment("send", data), **how)
            return session
        def add(title, run): cases.case("1", "A rule.", title=title)(run)
        add("echo", lambda t: after(t, b"a", cuts=[3]).expect("send").payload.decode())
        add("no-write", lambda t: after(t, b"a").expect("write"))
        add("silence", lambda t: opened(t).recv(0.1))
        add("nothing", lambda t: opened(t).expect_nothing())
        add("something", lambda t: after(t, b"a").expect_nothing())
        add("close", lambda t: after(t, b"bye").expect_close())
        add("no-close", lambda t: after(t, b"a").expect_close())
        add("terminate", lambda t: after(t, b"a", crc="bad").expect_terminate((2, 0, 2)))
        add("other-code", lambda t: after(t, b"a", crc="bad").expect_terminate((1, 1, 0)))
        @case
        def read(target):
            remote = iwarp.RemoteBuffer.unpack((session := after(target, b"where")).recv().payload)
            return session.read(remote.stag, remote.offset, 4).decode()
        @case
        def options(target):
            old = target.connect().handshake(revision=1, markers=True)
            new = target.connect().handshake(rtr="send", ird=3)
            return f"{old.revision} {old.private_data} {new.enhanced.ord} {min(new.enhanced.rtr)}"
    """)
    done = iwarp(
        "check", show(echo.address), "--cases", path, "--only=team", "--json", "--timeout=20"
    )
    crc_error = "Terminate: CRC error (2/0/2)"
    assert by_verdict(done.stdout) == {
        "pass": {
            "echo": "a",
            "nothing": "as expected",
            "close": "the connection was closed",
            "terminate": crc_error,
            "read": "read",
            "options": "1 b'hi' 3 send",
        },
        "fail": {
            **dict.fromkeys(["no-write", "something", "no-close"], "a Send of 1 octets"),
            "silence": "no FPDU came within 0.1 s",
            "other-code": crc_error,
        },
        "skip": {},
    }


def test_cases_for_an_initiator(write):
    path = write("""
        @cases.case("1", "A rule.", only="initiator")
        def greets(target):
            return opened(target, rtr="write").expect("send").payload.decode()
        @cases.case("1", "A rule.", only="responder")
        def other(target): raise Failed("it is not for this role")
    """)
    with check_listening("--cases", path, "--only=team", "--private-data=abcd") as (check, where):
        host, port = where.split(":")
        with library.connect(host, int(port)) as conn:
            assert (conn.negotiated.rtr, conn.negotiated.private_data) == ("write", b"\xab\xcd")
            conn.send(b"hello")
        with library.connect(host, int(port), wait=False):  # which shows that it has not crashed
            out, _ = check.communicate(timeout=30)
    assert (by_verdict(out)["pass"], check.returncode) == ({"greets": "hello"}, 0)


def test_own_cases_follow_the_built_in_ones_and_may_import_their_neighbours(write, tmp_path):
    (tmp_path / "neighbour.py").write_text(HEAD + "@case\ndef shared(target): pass\n")
    (first := tmp_path / "first.py").write_text("from neighbour import cases\n")
    second = write("""
        from neighbour import cases as again
        rfc = Cases(5044)
        @rfc.case("7.1.1", "A rule.", level="SHOULD")
        def mine(target): pass
    """)
    options = "check", "--list", "--json", "--cases", first, "--cases", second
    listed = records(iwarp(*options, "--only=RFC5044/7.1.1,team").stdout)
    names = [record["name"] for record in listed]
    assert names[-2:] == ["Team/1/shared", "5044/7.1.1/mine"]
    assert "5044/7.1.1/wrong-key" in names
    assert listed[-1]["rule"] == "RFC 5044 section 7.1.1"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "has no case"),
        ("def (:", "SyntaxError: invalid syntax (team.py, line 8)"),
        ("import no_such_module", "No module named 'no_such_module' (team.py, line 8)"),
        ("raise SystemExit", "SystemExit"),
        ("import pytest; pytest.importorskip('no_such_module')", "could not import"),
        ("@case\nasync def a(target): pass", "no async and no yield"),
        ("@cases.case\ndef a(target): pass", "missing 1 required"),
        ("@case\ndef a(target): pass\ncase(a)", "already a case named Team/1/a"),
        ("c = Cases(5044)\nc.case('7.1.1', '', title='wrong-key')(id)", "already a case"),
        ("Cases('my team')", "letters, digits"),
        ("cases.case('1', 'A rule.', level='must')(id)", "level must be"),
        ("cases.case('1', 'A rule.', only='server')(id)", "only must be"),
        ("cases.refusal('1', 'A rule.', 1, 2, 5)(id)", "a code must be (layer, etype, code)"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(write, body, words):
    assert words in complaint(iwarp("check", "--list", "--cases", write(body)), 2)


def test_a_file_is_decoded_as_python_decodes_it(tmp_path):
    source = f"# coding: latin-1\n{HEAD}cases.case('1', 'Une règle.')(id)\n"
    (path := tmp_path / "cases.txt").write_text(source, "latin-1")
    listed = iwarp("check", "--list", "--json", "--only=team", "--cases", path)
    assert [record["text"] for record in records(listed.stdout)] == ["Une règle."]
    path.write_text(source, "utf-16")
    assert "save the file as UTF-8" in complaint(iwarp("check", "--list", "--cases", path), 2)


def test_a_missing_file_is_named():
    said = complaint(iwarp("check", "--list", "--cases", "missing.py"), 2)
    assert said.endswith("No such file or directory: 'missing.py'")
