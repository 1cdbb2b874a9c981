"""The captures that ship with the project."""

import os
import re
import subprocess
from random import Random

import pytest

from iwarp._cli import main
from tests.capture import mangling, scenarios
from tests.capture.packets import PCAPS, Result, segments
from tests.cli.commands import IWARP

KEPT = scenarios.kept()


def test_every_file_is_listed():
    assert sorted(path.name for path in PCAPS.glob("*.pcap")) == list(KEPT)
    assert all(f"| {name} |" in (PCAPS / "README.md").read_text() for name in KEPT)
    assert {f"self-{name}.pcap" for name in scenarios.OURS} <= KEPT.keys()


@pytest.mark.parametrize("name", KEPT)
def test_each_gives_its_expected_result(name):
    scenarios.check(PCAPS / name, KEPT[name])
    for mangle in mangling.recut, mangling.mirror, mangling.retransmit, mangling.wrap:
        scenarios.check(mangle(segments(PCAPS / name), Random(name)), KEPT[name])


@pytest.mark.parametrize("name", KEPT)
@pytest.mark.parametrize("mangle", [mangling.everything, *mangling.STRIPPING])
def test_the_messages_survive(name, mangle):
    assert Result(mangle(segments(PCAPS / name), Random(name))).ops == KEPT[name]["messages"]


def test_the_manuals_examples(monkeypatch, capsys):
    monkeypatch.chdir(PCAPS.parent)
    page = (PCAPS.parent / "docs/captures.md").read_text()
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, {})
    shown = capsys.readouterr().out
    assert "initiator immediate 8 b'12345678'" in shown
    assert "Read Request 1500 octets" in shown


def test_the_manuals_summary():
    page = (PCAPS.parent / "docs/captures.md").read_text()
    command, *lines = re.search(r"```console\n(.*?)```", page, re.DOTALL)[1].splitlines()
    options = {"cwd": PCAPS.parent, "env": os.environ | {"TZ": "UTC"}, "text": True}
    done = subprocess.run([*IWARP, *command.split()[2:]], capture_output=True, **options)
    assert set(lines) - set(done.stdout.splitlines()) == {"..."}


def test_the_examples_of_commands(monkeypatch, capsys):
    monkeypatch.chdir(PCAPS.parent)
    page = (PCAPS.parent / "docs/storage-commands.md").read_text()
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, {})
    shown = capsys.readouterr().out
    assert "196 Read LBA Out of Range" in shown
    assert "NVMe-oF response 0x5c LBA Out of Range" in shown
    command, *lines = re.search(r"```console\n(.*?)```", page, re.DOTALL)[1].splitlines()
    main(command.split()[2:])
    assert set(lines) - set(capsys.readouterr().out.splitlines()) == {"..."}
