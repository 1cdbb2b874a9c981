"""What a user's type checker sees."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mypy")

PROGRAM = """
import {package} as api

def handle(event: api.Event, done: api.Completion, conn: api.Connection) -> None:
    reveal_type(event.connection)
    reveal_type(event.request)
    reveal_type(done.connection)
    reveal_type(conn.cq.poll()[0].connection)
    reveal_type(api.SharedReceiveQueue(api.CompletionQueue()).cq.poll()[0].connection)
"""


def test_events_and_completions_have_their_front_ends_types(tmp_path):
    for package, file in (("iwarp", "blocking"), ("iwarp.aio", "awaiting")):
        (tmp_path / f"{file}.py").write_text(PROGRAM.format(package=package))
    command = [sys.executable, "-m", "mypy", "--strict", *sorted(tmp_path.glob("*.py"))]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    kinds = "Connection", "Request", "Connection", "Connection", "Connection"
    for file, front_end in (("blocking", "_blocking"), ("awaiting", "aio")):
        found = re.findall(
            rf'{file}\.py.* is "iwarp\.{front_end}\.\w+\.(\w+) \| None"', done.stdout
        )
        assert tuple(found) == kinds, done.stdout
