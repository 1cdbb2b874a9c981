import os
import subprocess

import pytest

import iwarp as library
from tests.cli.commands import IWARP, complaint, iwarp, records


def test_version_names_the_backend():
    assert (
        iwarp("--version").stdout
        == f"iwarp {library.__version__} (backend: {library.accel.BACKEND})\n"
    )
    assert (
        "backend: python" in iwarp("--version", env={**os.environ, "IWARP_ACCEL": "python"}).stdout
    )


@pytest.mark.parametrize("backend", ["", "python"])
def test_the_demo_shows_what_crossed(backend):
    done = iwarp("demo", env={**os.environ, "IWARP_ACCEL": backend})
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("MPA Request", "MPA Reply", "Send", "Write", "Read Response", "'hello, RDMA'"):
        assert words in done.stdout


def test_the_demo_takes_options():
    done = iwarp(
        "demo", "--json", "--revision", 1, "--markers", "--no-crc", "--private-data", "0xBEEF"
    )
    connection, *messages = records(done.stdout)
    wanted = {"revision": 1, "crc": False, "markers_in": True, "rtr": None, "private_data": "beef"}
    assert connection.items() >= wanted.items()
    assert [(each["op"], each["length"]) for each in messages if each["length"]] == [
        ("send", 18),
        ("send", 20),
        ("write", 11),
        ("read_request", 11),
        ("read_response", 11),
        ("send", 4),
    ]


@pytest.mark.parametrize("arguments", [[], ["frobnicate"], ["demo", "--ird", "99999"]])
def test_a_wrong_call(arguments):
    assert complaint(iwarp(*arguments), 2)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["demo"], ["demo", "--json"]])
def test_output_that_cannot_be_written(arguments):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*IWARP, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert "No space left" in complaint(done, 2)


def test_each_message_has_one_line_of_an_80_column_terminal():
    lines = iwarp("demo", env={**os.environ, "COLUMNS": "80"}).stdout.splitlines()
    rows = lines[4 : lines.index("", 4)]
    assert len(rows) >= 10
    assert [row for row in rows if row[:2] not in ("->", "<-") or "…" in row] == []
    assert lines[lines.index("", 4) + 1].startswith("Agreed")
