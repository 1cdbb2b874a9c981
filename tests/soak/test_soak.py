import subprocess
import sys
from pathlib import Path

import pytest

from tests.peer import wait_until
from tests.soak.__main__ import SLACK, growth

SOAK = sys.executable, "-m", "tests.soak"
ROOT = Path(__file__).parents[2]


def test_a_short_soak(namespaces):
    subprocess.run([*SOAK, "--seconds", "5", "--rounds", "2"], cwd=ROOT, check=True)


@pytest.mark.parametrize("what", SLACK)
def test_growth_fails_it(what):
    before = dict.fromkeys(SLACK, 0)
    [complaint] = growth([before] * 4, [SLACK] * 3 + [SLACK | {what: SLACK[what] + 1}])
    assert complaint.startswith(f"the asyncio server's {what} grew")


def test_no_namespace_outlives_a_soak_that_is_killed(namespaces):
    with subprocess.Popen(
        [sys.executable, "-u", *SOAK[1:]], cwd=ROOT, stdout=subprocess.PIPE
    ) as soak:
        soak.stdout.readline()
        children = Path(f"/proc/{soak.pid}/task/{soak.pid}/children").read_text().split()
        held = [Path(f"/proc/{pid}/ns/net") for pid in children]
        made = {each.readlink() for each in held} - {Path("/proc/self/ns/net").readlink()}
        soak.kill()
    assert len(made) == 2
    wait_until(lambda: not any(each.exists() for each in held))
