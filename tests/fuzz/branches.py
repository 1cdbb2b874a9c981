"""The gate on branch coverage: of the layers from coverage.py's data, and of the C by gcov."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz import builds

LEAST = 95
LAYERS = "accel", "mpa", "ddp", "rdmap"
UNJUDGED = "crc32c.c"  # what it can reach depends on the CPU
TESTS = """
import sys, pytest
from tests.fuzz import builds
builds.load(sys.argv[1])
sys.exit(pytest.main(["-q", "tests/accel", "tests/engine", "-k", "not python and not armv8"]))
"""


def output(*command):
    return subprocess.run(command, cwd=builds.ROOT, stdout=subprocess.PIPE, check=True).stdout


def of_python():
    """Branches alone, since coverage.py's own percentage counts statements too."""
    files = json.loads(output(sys.executable, "-m", "coverage", "json", "-q", "-o", "-"))["files"]
    for layer in LAYERS:
        ours = [each["summary"] for name, each in files.items() if Path(name).parent.name == layer]
        yield (
            layer,
            *(sum(each[key] for each in ours) for key in ("covered_branches", "num_branches")),
        )


def of_c():
    with tempfile.TemporaryDirectory() as folder:
        library = builds.build(folder, "gcc", "-O0", "--coverage", "-fprofile-update=atomic")
        subprocess.run([sys.executable, "-c", TESTS, library], cwd=builds.ROOT, check=True)
        reports = output("gcov", "-b", "--json-format", "--stdout", *Path(folder).glob("*.gcda"))
    files = {
        Path(file["file"]).name: file
        for report in reports.splitlines()
        for file in json.loads(report)["files"]
    }
    for source in sorted((builds.ROOT / "accel").rglob("*.c")):
        counts = [
            each["count"] for line in files[source.name]["lines"] for each in line["branches"]
        ]
        yield source.name, sum(map(bool, counts)), len(counts)


def main():
    short = []
    for name, taken, branches in [*of_python(), *of_c()]:
        print(f"{name:<16} {taken:>3} of {branches:>3} branches, {taken / branches:.1%}")
        if name != UNJUDGED and 100 * taken < LEAST * branches:
            short.append(name)
    if short:
        sys.exit(f"branch coverage is under {LEAST}% in {', '.join(short)}")


main()
