"""`iwarp check --baseline`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from iwarp._addresses import show
from iwarp._cli.check.baseline import Baseline
from tests.check.test_command import model
from tests.cli.commands import complaint, iwarp, records

# Commit 18c8eea's --json, for these cases against the model with the fault "send-too-long"
RELEASED = Path(__file__).with_name("first_release.jsonl")
ONLY = "--only=send-too-long,wrong-key,marker-wrong"
VERDICTS = {
    "5044/7.1.1/wrong-key": "pass",
    "5044/8/marker-wrong": "skip",
    "5041/7.1/send-too-long": "fail",
}
TEXT = RELEASED.read_text()


def check(fault, *arguments, baseline=RELEASED):
    with model(fault) as peer:
        return iwarp("check", show(peer.address), ONLY, "--baseline", baseline, *arguments)


def test_a_known_failure_leaves_the_run_and_its_junit_green(tmp_path):
    done = check("send-too-long", "--junit", tmp_path / "out.xml")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("1 skipped\nAgainst the baseline: 0 worse, 3 the same\n")
    [suite] = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [case[0].tag for case in suite.iter("testcase")] == ["system-out", "skipped", "skipped"]
    assert suite[-1][0].get("message").startswith("fail, as before; Terminate: no buffer")


def test_what_got_worse_fails_and_what_got_better_or_is_new_is_named(tmp_path):
    more = "--only=round-trip", "--skip=marker-wrong", "--timeout=2"
    done = check("wrong-key", *more, "--junit", tmp_path / "out.xml")
    assert (done.returncode, done.stderr) == (1, "")
    assert [" ".join(line.split()) for line in done.stdout.splitlines() if line][-9:] == [
        "baseline: fail, was pass",
        "Worse:",
        "5044/7.1.1/wrong-key fail, was pass",
        "Better:",
        "5041/7.1/send-too-long pass, was fail",
        "New:",
        "5040/5/round-trip pass, and not in the baseline",
        "2 passed, 1 failed (1 MUST, 0 SHOULD), 0 skipped",
        "Against the baseline: 1 worse, 1 better, 1 new, 0 the same, 1 of its cases not run",
    ]
    assert ElementTree.parse(tmp_path / "out.xml").getroot()[0].get("failures") == "1"


@pytest.mark.parametrize(
    ("before", "changes", "status"),
    [
        ("pass", ["same", "worse", "worse"], 1),
        ("skip", ["better", "same", "worse"], 1),
        ("fail", ["better", "changed", "same"], 0),
        (None, ["new", "new", "new"], 0),
    ],
)
def test_each_change_of_verdict(tmp_path, before, changes, status):
    never_ran = {"verdict": "skip", "actual": "not run, since the peer was gone"}
    earlier = [each | ({"verdict": before} if before else never_ran) for each in records(TEXT)]
    earlier.append({"type": "case", "name": "one/of/another-run", "verdict": "pass"})
    (path := tmp_path / "baseline").write_text("\n".join(map(json.dumps, earlier)))
    done = check("send-too-long", "--json", baseline=path)
    found = [(each["verdict"], each["baseline"], each["change"]) for each in records(done.stdout)]
    assert found == list(zip(VERDICTS.values(), [before] * 3, changes, strict=True))
    assert done.returncode == status
    path.write_text(done.stdout)  # which is a baseline in its turn
    assert Baseline(str(path)).verdicts == VERDICTS


def test_a_new_failure_is_explained_and_does_not_fail_the_run():
    done = check("wrong-code", "--only=read-beyond", "--skip=send-too-long")
    explained = [line for line in done.stdout.splitlines() if line.startswith("FAIL 5")]
    assert (explained, done.returncode) == (["FAIL 5040/7.2/read-beyond"], 0)


def test_a_peer_that_is_gone_fails_though_nothing_got_worse():
    done = iwarp("check", "--listen", "0", "--wait", "0.1", "--baseline", RELEASED)
    assert "nobody connected" in complaint(done, 1)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        f"\n{TEXT}\n\n".encode(),
        TEXT.encode("utf-8-sig") * 2,
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("Terminate", "Termin\u2028ate").encode(),
        TEXT.replace("Terminate", "Terminé").encode("cp1252"),
    ],
    ids=["powershell", "utf-16-be", "notepad", "blank-lines", "joined", "cr", "u+2028", "ansi"],
)
def test_a_baseline_as_users_save_it(tmp_path, data):
    (path := tmp_path / "baseline").write_bytes(data)
    assert Baseline(str(path)).verdicts == VERDICTS


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "the shell empties it"),
        ("The peer is the responder", "line 1: 'The peer is the responder' is not JSON"),
        (TEXT[:-20], "line 3: '{"),
        (TEXT + '{"type": "connection"}', "line 4: this is no record of a case"),
        ('{"type": "case", "name": "a/b/c"}', "without --list"),
        ('{"name": "a/b/c", "verdict": ["pass"]}', "has no verdict"),
        (TEXT + TEXT.replace('"fail"', '"pass"'), "line 6: 5041/7.1/send-too-long has a second"),
        ("[" * 100_000, "is not JSON"),
        (" " * (17 << 20), "larger than 16 MiB"),
        ("\xd4\xc3\xb2\xa1", "is not JSON"),
        (json.dumps(records(TEXT)[0], indent=2), "one record on each line"),
        (json.dumps(records(TEXT)), "one record on each line"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_baseline_is_refused(tmp_path, text, words):
    (path := tmp_path / "baseline").write_text(text, "latin-1")
    with pytest.raises(ValueError, match="baseline") as refusal:
        Baseline(str(path))
    assert words in str(refusal.value)


@pytest.mark.parametrize("name", ["baseline", "hard-link"])
@pytest.mark.parametrize("output", ["--junit", "--html", "--pcap"])
def test_no_output_overwrites_the_baseline(tmp_path, output, name):
    (path := tmp_path / "baseline").write_text(TEXT)
    (tmp_path / "hard-link").hardlink_to(path)
    done = iwarp("check", "--listen=0", "--wait=1", "--baseline", path, output, name, cwd=tmp_path)
    assert f"would destroy {path}" in complaint(done, 2)
    assert path.read_text() == TEXT


def test_an_output_that_links_to_itself_is_refused(tmp_path):
    (path := tmp_path / "loop").symlink_to(path)
    assert "cannot write" in complaint(iwarp("check", "--listen=0", "--junit", path), 2)
