"""The summary answers first and fits 80 lines, and every view gives the same verdict."""

import gc
import json
import re
from dataclasses import replace
from datetime import datetime
from itertools import pairwise

import pytest

from iwarp import capture
from iwarp._cli.dissect.summary import Summary
from tests import wire
from tests.capture import storage, test_command
from tests.capture.packets import PCAPS, Talk, pcap, response
from tests.cli.commands import records

dissect = test_command.dissect
START = 1_700_000_000


def client(number):
    return Talk(("192.0.2.1", 1000 + number), time=START + number)


def capture_of(talks):
    return pcap(sorted((s for talk in talks for s in talk.segments), key=lambda each: each.time))


def storm():
    talks = [client(n).start().send(0, wire.send(1)).close() for n in range(1, 61)]
    talks += [client(n).start().reset(1) for n in range(61, 66)]
    talks += [client(n).start(wire.request(0, 1), wire.reply(0, 1)).close() for n in range(66, 69)]
    talks += [client(n).raw(0, wire.request(0, 1)).close(1) for n in range(69, 99)]
    for n, code in (99, "11000000"), (100, "11000000"), (101, "11010000"):
        talks.append(client(n).start().send(0, wire.send(1)).send(1, wire.terminate(code)))
    return capture_of(talks)


def words(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


def clock(seconds):
    return f"{datetime.fromtimestamp(START + seconds):%H:%M:%S}"


def test_what_went_wrong_comes_first_by_cause_and_worst_first(dissect):
    lines = words(dissect(storm()))
    assert lines[0] == "3 errors and 30 warnings, in 33 of 101 connections"
    assert lines[1].startswith(f"error {clock(99)}.007 connection 99, packet ")
    assert "invalid STag" in lines[1]
    assert lines[2] == (
        f"the first of 2 like it, from {clock(99)}.007 to {clock(100)}.007, on connections 99, 100"
    )
    assert ("connection 101" in lines[3], "base or bounds" in lines[3]) == (True, True)
    assert (lines[4][:7], "[no-reply" in lines[4]) == ("warning", True)
    assert lines[5].endswith("on connections 69, 70, 71, 72, 73 and 25 more")


def test_healthy_connections_are_rolled_up_and_broken_ones_named(dissect):
    lines = words(dissect(storm()))
    healthy = [(a.partition(":")[0], b[:14]) for a, b in pairwise(lines) if a[:7] == "Healthy"]
    assert healthy == [
        ("Healthy 60 x closed by the initiator", "MPA revision 2"),
        ("Healthy 5 x reset by the responder", "MPA revision 2"),
        ("Healthy 3 x closed by the initiator", "MPA revision 1"),
    ]
    named = [int(line.split()[1][:-1]) for line in lines if line.startswith("Connection ")]
    assert named == [99, 100, 101, 69, 70, 71, 72, 73]
    assert "and 25 more troubled connections" in lines
    assert lines[-2].startswith("--all shows everything")


def test_all_shows_every_connection_and_finding_after_the_same_answer(dissect):
    brief, full = (dissect(storm(), *more).stdout for more in ([], ["--all"]))
    answer, _, rest = full.partition("\n\n")
    assert answer == brief.partition("\n\n")[0]
    assert re.findall(r"^Connection (\d+)", rest, re.MULTILINE) == [str(n) for n in range(1, 102)]
    assert (rest.count("[no-reply"), rest.count("[terminate"), "--all" in rest) == (30, 3, False)


def test_a_time_of_day_works_in_since(dissect):
    time = words(dissect(storm()))[3].split()[1]
    lines = words(dissect(storm(), "--since", time, "--port", 1101))
    assert lines[0] == "1 error in 1 connection"
    assert any(line.startswith(f"Filters --port 1101 --since {clock(101)}") for line in lines)


def test_the_longest_wait_stands_for_its_cause(dissect):
    link = storage.nvme_link()
    for id, seconds in enumerate([2, 7, 3]):
        link.say(0, storage.nvme(id)).wait(seconds).say(1, storage.nvme_done(id)).wait(1)
    lines = words(dissect(link))
    assert "owed the response to Read 0x1 of packet 8 for 7.001 s" in lines[1]
    assert lines[2].startswith("the longest of 3 like it")


def test_findings_that_are_only_counted_count_in_their_cause(dissect):
    lines = words(dissect(Talk().start().send(0, *[wire.send(9)] * 250)))
    assert (lines[0], lines[2][:24]) == ("250 errors in 1 connection", "the first of 250 like it")


@pytest.mark.parametrize(
    ("span", "errors"),
    [(["--until", 1], 0), (["--since", 3], 5), (["--since", 1, "--until", 3], 250)],
)
def test_findings_at_other_times_do_not_count_however_many_they_are(dissect, span, errors):
    talk = Talk().start().send(0, wire.send(1))
    for count in 250, 5:
        talk.time += 2
        talk.send(0, *[wire.send(9)] * count)
    done = dissect(talk, *span)
    assert (done.returncode, f" {errors} errors" in words(done)[-1]) == (bool(errors), True)
    assert ("[wrong-msn" in done.stdout) == bool(errors)


def everything_wrong(number):
    """Many rules, causes, commands and ways of being agreed."""
    link = storage.Link(client=("192.0.2.1", 1000 + number), ord=number + 1)
    if number % 3 != 2:
        for n in range(40):
            link.say(0, storage.rpc(n, storage.call(n, n % 21 + 1, storage.HANDLE)))
            if n % 3:
                link.say(1, storage.rpc(n, storage.reply(n, storage.words(n % 30, 0))))
        link.send(0, wire.send(999)).send(1, *response(b"data")).write(0x999)
        link.raw(0, wire.fpdu(wire.send(1000))[:-1] + b"?")
        link.send(1, wire.terminate(f"0{number % 3}0{number % 10}0000"))
    return link.reset(number % 2)


@pytest.mark.parametrize("count", [1, 2, 4, 9, 20, 21, 120])
def test_any_summary_fits_80_lines(dissect, count):
    shown = dissect(capture_of(map(everything_wrong, range(count)))).stdout
    assert 40 < len(shown.splitlines()) <= 80
    assert shown.splitlines()[1].startswith("  error")
    if count <= 20:
        assert len(re.findall(r"^Connection \d+:", shown, re.MULTILINE)) == count


@pytest.mark.parametrize(("files", "each"), [(2, 4), (5, 4), (3, 25), (90, 1)])
def test_several_files_share_the_80_lines(dissect, files, each):
    captures = [capture_of(map(everything_wrong, range(each)))] * (files - 1)
    done = dissect(capture_of([client(1).start().close()]), *captures)
    lines, total = words(done), 1 + (files - 1) * each
    assert (len(lines) <= 80, done.returncode, lines[1][:5]) == (True, 1, "error")
    assert lines[0].endswith(f" of {total} connections")
    assert lines[-1].startswith(f"{total} connections, ")
    [first, *_] = (line for line in lines if line.startswith("File "))
    assert re.search(r"1\.pcap: connections? 2\b", first)


def test_files_whose_summaries_fit_have_one_each(dissect):
    lines = words(dissect(client(1).start().close(), client(2).start().close()))
    verdicts = [after for line, after in pairwise(lines) if line.startswith("==> ")]
    assert verdicts == ["No error or warning in 1 connection"] * 2


def test_the_summary_does_not_grow_with_the_connections():
    found = list(capture.dissect(PCAPS / "siw-nvme-target.pcap", commands=True))
    [command, *_], [finding, *_], [connection, *_] = (
        [each for each in found if isinstance(each, kind)]
        for kind in (capture.Command, capture.Finding, capture.Connection)
    )
    summary = Summary(several=False)

    def reachable_after(ids):
        for n in ids:
            text = "".join(chr(ord("g") + int(digit)) for digit in str(n))  # a cause of its own
            summary.show("a", replace(command, connection=n, latency=None))
            summary.show("a", replace(finding, connection=n, text=text))
            fields = {"ird": n, "responder": f"host:{n}", "findings": {finding.rule: n % 2}}
            summary.show("a", replace(connection, id=n, **fields))
        seen, todo = set(), [summary]
        while todo:
            if id(each := todo.pop()) not in seen and not isinstance(each, type):
                seen.add(id(each))
                todo += gc.get_referents(each)
        return len(seen)

    assert reachable_after(range(1, 500)) + 100 > reachable_after(range(500, 3000))


def stray_write():
    return storage.nvme_link().say(0, storage.nvme(1)).write(0x999).reset(1)


@pytest.mark.parametrize(
    ("source", "status", "rules"),
    [
        (stray_write(), 1, ["outside-buffer", "unanswered-commands"]),
        (PCAPS / "siw-nvme-target.pcap", 0, ["command-failed"] * 2),
    ],
)
@pytest.mark.parametrize("more", [[], ["--commands"]])
def test_every_view_has_the_same_findings_and_status(dissect, source, status, rules, more):
    forms = [], ["--timeline"], ["--payloads"], ["--json"], ["--html", "-"]
    *texts, listed, page = (dissect(source, *form, *more) for form in forms)
    assert {each.returncode for each in (*texts, listed, page)} == {status}
    findings = [each for each in records(listed.stdout) if each["type"] == "finding"]
    assert [each["rule"] for each in findings] == rules
    for done in *texts, page:
        assert all(each["text"] in done.stdout for each in findings)
    assert len({done.stdout.splitlines()[-1] for done in texts}) == 1
    verdict = json.loads(re.search(r'"verdict":(".*?")', page.stdout)[1])
    assert all(verdict in done.stdout.splitlines() for done in texts)
