"""A baseline guards how a case fails, `--tolerate` waives one quirk, and results name their run."""

import json
import re
import signal
import time
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest

import iwarp as library
from iwarp._addresses import show
from iwarp._cli.check.baseline import Baseline
from iwarp.check import _runner as runner
from iwarp.check._outcome import stable
from iwarp.check._quirks import QUIRKS
from iwarp.check._time_limit import Overdue, within
from iwarp.check._verdicts import Failed, preparing
from tests import wire
from tests.check.rig import ROLES, modelled, results, verdicts
from tests.check.stack import OPCODE, Fatal, HangUp, Stream
from tests.check.test_command import by_verdict, model
from tests.check.test_own_cases import echo, write
from tests.cli.commands import complaint, iwarp, records

__all__ = ["echo", "write"]

# Commit 43f4f25's --json, against Linux 6.12's siw under `rping -s -P`
SIW_RELEASED = Path(__file__).with_name("siw_release.jsonl")
READS = "--only=read-before,read-beyond,read-overruns,read-wraps"


class LikeSiw(Stream):
    """Its Terminates have siw's layout, and it has none of RFC 7306."""

    def send(self, ulpdu):
        if ulpdu[1] & 0xF == wire.TERMINATE:
            first, code, flags = ulpdu[18:21]
            flags = 0 if (first, code) == (2, 6) else flags >> 7 | flags >> 5 & 2 | flags >> 3 & 4
            ulpdu = ulpdu[:18] + bytes([first >> 4 | first << 4 & 0xFF, code, flags]) + ulpdu[21:]
        super().send(ulpdu)

    def dispatch(self, ulpdu):
        if ulpdu[1] & 0xF >= wire.IMMEDIATE:
            raise Fatal(OPCODE)
        super().dispatch(ulpdu)


def check(*arguments, fault=None, **options):
    with model(fault, **options) as peer:
        return iwarp("check", show(peer.address), *arguments)


# The baseline


@pytest.mark.parametrize("fields", [(), ("outcome", "run")], ids=["now", "as-released"])
def test_a_known_failure_that_starts_to_leak_fails_the_run(tmp_path, fields):
    earlier = records(check(READS, "--json", stream=LikeSiw).stdout)
    kept = [{key: each[key] for key in each if key not in fields} for each in earlier]
    (path := tmp_path / "baseline").write_text("\n".join(map(json.dumps, kept)))
    same = check(READS, "--baseline", path, stream=LikeSiw)
    assert (same.returncode, "5040" in same.stdout) == (0, False)
    assert same.stdout.endswith("Against the baseline: 0 worse, 4 the same\n")

    junit = "--junit", tmp_path / "out.xml"
    done = check(READS, "--baseline", path, *junit, fault="read-beyond", stream=LikeSiw)
    assert (done.returncode, set(re.findall(r"5040/\S+", done.stdout))) == (
        1,
        {"5040/7.2/read-beyond"},
    )
    assert "went on with a Read Response of 16 octets" in done.stdout
    assert "fail in another way, was: Terminate 1/0/1: the right code" in done.stdout
    assert ElementTree.parse(tmp_path / "out.xml").getroot()[0].get("failures") == "1"


@pytest.mark.parametrize(
    "texts",
    [
        ("no Terminate: the connection was closed", "no Terminate: the connection was reset"),
        (
            "the connection was closed after 20 octets of an FPDU",
            "the connection was reset after 7 octets of an FPDU",
        ),
        ("no FPDU came within 5 s", "no FPDU came within 0.25 s"),
        ("the pad ff after 3 octets", "the pad 0a7f after 2 octets"),
        ("data for STag 0x00001100 at 0x7f00a000", "data for STag 0xa3c41200 at 0x55d0c0de0010"),
        ("it read back as b'\\x00a'", 'it read back as b"it\'s"'),
        ("raised KeyError: 1 (team.py, line 3)", "raised KeyError: 1 (team.py, line 40)"),
        ("lost 127.0.0.1:40001 after 12.5 ms", "lost 127.0.0.1:5 after 3 ms"),
        (
            "Terminate: insufficient IRD resources (2/0/6)",
            "Terminate 2/0/6, which with layer and type swapped is unexpected opcode (0/2/6)",
        ),
    ],
)
def test_what_varies_between_identical_runs_is_no_difference(texts):
    assert stable(texts[0]) == stable(texts[1])


def test_failures_of_different_kinds_have_different_outcomes():
    texts = [
        "Terminate: no buffer available (1/2/2)",
        "before the case began: Terminate: no buffer available (1/2/2)",
        "Terminate: MSN out of range (1/2/3)",
        "Terminate 2/1/3: the right code, but with layer and type swapped",
        "no Terminate: the connection was closed",
        "no Terminate: the peer went on with a Read Response of 16 octets",
        "no Terminate: the peer went on with a Read Response of 0 octets",
        "no FPDU came within 5 s",
        *(f"the status {status}" for status in ("0xc", "0x182")),
        *(f"it returned {n:#018x}, and left {m:#018x}" for n, m in ((1, 1), (1, 2), (2, 1))),
    ]
    assert len({stable(text) for text in texts}) == len(texts)


def test_a_release_s_baseline_of_siw_guards_each_failure():
    baseline, cases = Baseline(str(SIW_RELEASED)), {case.name: case for case in runner.CASES}
    failures = [each for each in records(SIW_RELEASED.read_text()) if each["verdict"] == "fail"]
    assert (len(baseline.verdicts), len(failures)) == (140, 36)
    for record in failures:
        case = cases[record["name"]]
        assert baseline.change(runner.Result(case, "fail", record["actual"])) == "same"
        assert baseline.change(runner.Result(case, "fail", "a Read Response")) == "worse"


def test_a_case_may_say_what_of_its_failure_is_compared(write, echo, tmp_path):
    def run(count, kind, *options):
        path = write(f"@case\ndef a(t): raise Failed('{count} were {kind}', outcome='{kind}')")
        return iwarp("check", show(echo.address), "--cases", path, "--only=team", *options)

    (path := tmp_path / "baseline").write_text(run(3, "lost", "--json").stdout)
    assert run(40, "lost", "--baseline", path).returncode == 0
    assert run(3, "doubled", "--baseline", path).returncode == 1


def test_another_assert_is_another_way_to_fail_but_a_moved_one_is_not(write, echo, tmp_path):
    def run(leaks, *options, above=""):
        body = f"{above}LEAKS = {leaks}\n@case\ndef a(t):\n assert not LEAKS\n assert 1 == 2"
        return iwarp("check", show(echo.address), "--cases", write(body), "--only=team", *options)

    (path := tmp_path / "baseline").write_text(run(0, "--json").stdout)
    assert run(0, "--baseline", path, above="\n\n").returncode == 0
    assert run(1, "--baseline", path, above="\n").returncode == 1


def test_an_outcome_is_kept_in_the_steps_before_a_case():
    with pytest.raises(Failed) as caught, preparing():
        raise Failed("3 were lost", outcome="lost")
    assert caught.value.outcome == "before the case began: lost"


def test_other_options_than_the_baseline_s_are_pointed_out(tmp_path):
    (path := tmp_path / "baseline").write_text(check(READS, "--json", "--no-crc").stdout)
    assert "other options" not in check(READS, "--baseline", path, "--no-crc", "--must").stdout
    assert "The baseline had other options: --no-crc\n" in check(READS, "--baseline", path).stdout


# What was tested


def test_each_report_says_what_was_tested(tmp_path):
    options = "--no-crc", "--tolerate=bare-close", "--only=wrong-key", "--timeout=7"
    files = "--junit", tmp_path / "out.xml", "--html", tmp_path / "page.html"
    started = datetime.now(UTC).replace(microsecond=0)
    with model() as peer:
        [record] = records(iwarp("check", show(peer.address), *options, "--json", *files).stdout)
        text = iwarp("check", show(peer.address), *options).stdout
    run, where = record["run"], show(peer.address)
    assert started <= datetime.fromisoformat(run["date"]) <= datetime.now(UTC)
    due = {"peer": where, "role": "responder", "date": run["date"], "version": library.__version__}
    assert run == due | {"options": list(options)}
    due["options"] = " ".join(options)
    found = ElementTree.parse(tmp_path / "out.xml").iter("property")
    assert {each.get("name"): each.get("value") for each in found} == due
    page = (tmp_path / "page.html").read_text()
    assert dict(re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", page)) == due
    first = (
        f"Testing {where} at \\S+Z with iwarp {library.__version__}; options: {due['options']}\n"
    )
    assert re.match(first, text)


# --tolerate


def tolerating(role, quirk, cases, fault=None, **options):
    with modelled(role, fault, settings={"tolerate": {quirk}}, **options) as (_, target):
        return results(target, cases)


def about_terminates(role):
    cases = runner.choose(role, skip=["*marker*", "insufficient-ird"])
    return [case for case in cases if "Terminate" in case.text + case.expected]


@pytest.mark.parametrize("role", ROLES)
def test_a_swapped_terminate_is_waived_in_every_case(role):
    cases = about_terminates(role)
    with modelled(role, stream=LikeSiw) as (_, target):
        failures = verdicts(results(target, cases), "fail")
    found = tolerating(role, "swapped-terminate", cases, stream=LikeSiw)
    assert (len(failures) > 20, verdicts(found, "fail")) == (True, {})
    assert {(found[title].verdict, found[title].tolerated) for title in failures} == {
        ("pass", ("swapped-terminate",))
    }


@pytest.mark.parametrize("fault", ["read-beyond", "send-too-long", "quotes-length"])
def test_a_waiver_hides_no_other_fault(fault):
    cases = runner.choose("responder", [fault])
    found = tolerating("responder", "swapped-terminate", cases, fault, stream=LikeSiw)
    assert list(verdicts(found, "fail")) == [fault]


def test_a_peer_that_is_mended_needs_no_waiver():
    found = tolerating("responder", "swapped-terminate", about_terminates("responder"))
    assert verdicts(found, "fail") == {}
    assert [title for title, result in found.items() if result.tolerated] == []


@pytest.mark.parametrize("role", ROLES)
def test_a_bare_close_is_waived_in_every_case(role):
    cases = [case for case in runner.choose(role) if "Terminate" in case.text + case.expected]
    found = tolerating(role, "bare-close", cases, "bare-close", markers=True)
    assert verdicts(found, "fail") == {}
    assert (found["read-beyond"].verdict, found["quotes-length"].verdict) == ("pass", "skip")


class BreaksOff(Stream):
    """It finds that a Read is out of bounds only once it has sent the data."""

    def terminate(self, code):
        self.sock.sendall(wire.fpdu(wire.tagged(wire.READ_RESPONSE, 1, 0, b"a secret"))[:-4])
        raise HangUp


def test_half_an_answer_is_no_bare_close():
    cases = runner.choose("responder", ["read-beyond"])
    [result] = tolerating("responder", "bare-close", cases, stream=BreaksOff).values()
    assert result.verdict == "fail"
    assert result.outcome == "no Terminate: the connection ended after a part of an FPDU"


def test_an_answer_is_no_bare_close():
    cases = runner.choose("responder", ["read-beyond"])
    assert verdicts(tolerating("responder", "bare-close", cases, "read-beyond"), "fail")


@pytest.mark.parametrize(("fault", "verdict"), [("send-too-long", "pass"), ("wrong-code", "fail")])
def test_only_no_buffer_stands_in_for_too_long(fault, verdict):
    cases = runner.choose("responder", ["send-too-long"])
    found = tolerating("responder", "no-buffer-for-too-long", cases, fault)
    assert found["send-too-long"].verdict == verdict


def test_a_waiver_applies_to_a_team_s_own_cases(write):
    path = write("""
        def provoked(target, segment):
            (session := opened(target)).send(segment)
            return session
        @cases.refusal("1", "A rule.", (1, 2, 3))
        def refusal(target): return provoked(target, Segment("send", msn=9))
        @cases.refusal("1", "A rule.", (0, 2, 6))
        def either_way(target): return provoked(target, Segment(15))
        @case
        def by_hand(target):
            assert provoked(target, Segment("send", msn=9)).recv().code == (1, 2, 3)
    """)
    options = "--cases", path, "--only=team"
    assert len(by_verdict(check(*options, "--json", stream=LikeSiw).stdout)["fail"]) == 3
    done = check(*options, "--tolerate=swapped-terminate", stream=LikeSiw)
    assert (done.returncode, done.stdout.count("[tolerated: swapped-terminate]")) == (0, 3)
    assert done.stdout.endswith("Tolerated: swapped-terminate, in 3 of the cases\n")


def test_the_quirks_are_named_in_the_help_and_for_a_wrong_one():
    said = complaint(iwarp("check", "--list", "--tolerate=swapped"), 2)
    shown = "".join(iwarp("check", "--help").stdout.split())
    assert [name for name in QUIRKS if name in said and name in shown] == list(QUIRKS)


# Only the device's own doing


def test_a_skip_reads_siws_unexpected_opcode_as_it_is_meant():
    with modelled("responder", stream=LikeSiw) as (_, target):
        found = results(target, runner.choose("responder", ["7306"]))
    reasons = verdicts(found, "skip").values()
    assert len(reasons) == len(found)
    assert all(each.endswith("swapped is unexpected opcode (0/2/6)") for each in reasons)


class NoCrc(Stream):
    def respond(self):
        self.fill(20)
        if self.buffer[16] & wire.C:
            raise HangUp
        super().respond()


def test_a_peer_without_crcs():
    assert "give --no-crc" in complaint(check(stream=NoCrc, crc=False), 1)
    done = check("--no-crc", "--json", "--skip=*marker*", stream=NoCrc, crc=False)
    found = by_verdict(done.stdout)
    assert (found["fail"], done.returncode) == ({}, 0)
    assert found["skip"].keys() == {
        *("crc-sent", "crc-checked", "crc-one-sided", "crc-covers-pad", "crc-terminate"),
        *("nothing-after-error", "mpa-error-quotes-nothing"),
    }


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(("crc", "verdict"), [(False, "skip"), (True, "pass")])
def test_crcs_are_still_tested_if_the_peer_asks_for_them(role, crc, verdict):
    with modelled(role, crc=crc, settings={"crc": False}) as (_, target):
        found = results(target, runner.choose(role, ["crc-sent", "crc-terminate"]))
    assert {result.verdict for result in found.values()} == {verdict}


def test_a_case_that_loops_is_timed_out_and_the_next_one_runs(write, echo):
    path = write("""
        import time
        @case
        def spins(target):
            while True: pass
        @case
        def sleeps(target): time.sleep(1000)
        @case
        def ignores_everything(target):
            while True:
                try: time.sleep(1000)
                except: pass
        @case
        def carries_on(target):
            try: time.sleep(1000)
            except BaseException: return "well"
        def poll():
            try: time.sleep(1000)
            except: pass
        @case
        def ignores_it_twice(target):
            while True:
                try: poll()
                except: pass
        import socket, iwarp.testing
        server = socket.create_server(("127.0.0.1", 0))
        peer = iwarp.testing.Peer.connect(*server.getsockname())
        import atexit; atexit.register(peer.close); atexit.register(server.close)
        @case
        def ignores_what_iwarp_raises(target):
            while True:
                try: peer.recv(1000)
                except: continue
    """)
    options = "--cases", path, "--only=team", "--json", "--case-timeout=0.1"
    done = iwarp("check", show(echo.address), *options)
    failures = by_verdict(done.stdout)["fail"]
    assert (len(failures), done.returncode, done.stderr) == (6, 1, "")
    assert {stable(text) for text in failures.values()} == {
        "the case timed out: it was still running after * s"
    }
    assert failures["sleeps"].endswith("after 0.1 s (team.py, line 14)")


def test_the_time_limit_leaves_ctrl_c_as_it_was():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(Overdue):
            within(lambda: 0, lambda: time.sleep(100))
        with pytest.raises(KeyboardInterrupt):
            within(lambda: 100, lambda: signal.raise_signal(signal.SIGINT))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
