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


def test_the_docs_show_every_case_as_passing():
    """Whether they do pass is for `--siw` to say, which skips none."""
    command = [sys.executable, "-m", "pytest", "--siw", "--collect-only", "-qq", "tests/interop"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True).replace("not run", "pass")
    section = (ROOT / "docs/interop.md").read_text().split("\n## The matrix\n")[1].split("\n## ")[0]
    assert len(cells(printed.splitlines())) > len(matrix.GROUPS)
    assert cells(section.splitlines()) == cells(printed.splitlines())


def test_a_case_has_the_worst_verdict_of_its_phases():
    outcomes = {"passed": "ab", "error": "b", "failed": "c", "skipped": "d", "": "abcde"}
    stats = {key: [SimpleNamespace(nodeid=id) for id in ids] for key, ids in outcomes.items()}
    places = dict.fromkeys("abcde", ("Endings", "row", "responder"))
    assert cells(matrix.table(places, matrix.verdicts(stats))) == [
        ["Case", "As initiator", "As responder"],
        ["**Endings**", "", ""],
        ["row", "-", "2 FAIL, 1 not run, 1 pass, 1 skipped"],
    ]
