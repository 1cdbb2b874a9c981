import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAST_LINES = {
    "asyncio_server.py": "right answers: 100",
    "key_value_store.py": "visits: 200",
    "no_socket.py": "read: ..RDMA..",
    "numpy_arrays.py": "sums: [250000.0, 500000.0, 750000.0, 1000000.0]",
}


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(path):
    assert run(path).splitlines()[-1] == LAST_LINES[path.name]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/check.md"])
def test_a_pages_snippets_run_one_after_another(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert "assert" in "".join(snippets)
    run("-c", "\n".join(snippets))
