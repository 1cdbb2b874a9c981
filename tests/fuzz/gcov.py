"""Runs tests/accel on a gcov build, and prints the branch coverage of the C."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz import builds

LEAST = 95
TESTS = """
import sys, pytest
from tests.fuzz import builds
builds.load(sys.argv[1])
sys.exit(pytest.main(["-q", "tests/accel", "-k", "not python and not armv8"]))
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        library = builds.build(folder, "gcc", "-O0", "--coverage")
        subprocess.run([sys.executable, "-c", TESTS, library], cwd=builds.ROOT, check=True)
        command = ["gcov", "--branch-probabilities", "--json-format", "--stdout"]
        counts = sorted(Path(folder).glob("*.gcda"))
        reports = subprocess.run([*command, *counts], capture_output=True, check=True).stdout
    shares = {}
    for report in reports.splitlines():
        for file in json.loads(report)["files"]:
            if (path := Path(file["file"])).suffix == ".c":
                shares[path.name] = summarise(path.name, file["lines"])
    # Which kernels run, and so what crc32c.c can reach, depends on the CPU.
    if min(shares["framing.c"], shares["module.c"]) < LEAST:
        sys.exit(f"the C's branch coverage is under {LEAST}%")


def summarise(name, lines):
    branches = [(line["line_number"], each["count"]) for line in lines for each in line["branches"]]
    missed = [number for number, count in branches if not count]
    share = 100 * (1 - len(missed) / len(branches))
    print(f"{name}: {share:.1f}% of {len(branches)} branches; missed in {sorted(set(missed))}")
    return share


main()
