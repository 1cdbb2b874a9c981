"""The table itself. These need no guest."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.interop import matrix

ROOT = Path(__file__).parents[2]


def cells(lines):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [row for row in rows if row and not row[0].startswith("--")]


def test_the_table_has_rows_in_each_group():
    command = [sys.executable, "-m", "pytest", "--siw", "--collect-only", "-qq", "tests/interop"]
    _, *rows = cells(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    assert [row[0].strip("*") for row in rows if not row[1]] == list(matrix.GROUPS)
    assert all("not run" in "".join(row) for row in rows if row[1])


def test_a_case_has_the_worst_verdict_of_its_phases():
    outcomes = {"passed": "ab", "error": "b", "failed": "c", "skipped": "d", "": "abcde"}
    stats = {key: [SimpleNamespace(nodeid=id) for id in ids] for key, ids in outcomes.items()}
    places = dict.fromkeys("abcde", ("Endings", "row", "responder"))
    assert cells(matrix.table(places, matrix.verdicts(stats))) == [
        ["Case", "As initiator", "As responder"],
        ["**Endings**", "", ""],
        ["row", "-", "2 FAIL, 1 not run, 1 pass, 1 skipped"],
    ]
