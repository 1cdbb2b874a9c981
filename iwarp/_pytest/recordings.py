"""Keeps the recording of a test that fails, and adds the analyser's explanation to its report.

This module is a pytest plugin too. It is registered on first use, so other tests never meet a hook.
"""

import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from iwarp._outputs import refusing
from iwarp._pcap.writer import forget, is_empty, recording

_FIRST_LINES, _LAST_LINES = 20, 60  # a failure is usually near the start or the end
_LARGEST_EXPLAINED = 64 << 20


@dataclass
class _Recording:
    path: Path
    is_kept: bool = False


_KEY = pytest.StashKey[_Recording]()


def begin(request: pytest.FixtureRequest, temporary: pytest.TempPathFactory) -> Path:
    config, test = request.config, request.node
    if not config.pluginmanager.has_plugin(__name__):
        config.pluginmanager.register(sys.modules[__name__], __name__)
    folder = temporary.getbasetemp() / "iwarp"
    if given := config.getoption("--iwarp-recordings"):
        folder = config.invocation_params.dir / given
    with refusing(f"keep recordings in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    # Tests in different files may share a name, and a parameter may hold any character.
    digest = hashlib.sha256(test.nodeid.encode(errors="replace")).hexdigest()[:8]
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", test.name)[:80].strip("-")
    recording(path := folder / f"{name}-{digest}.pcap")  # which empties that of an earlier run
    test.stash[_KEY] = _Recording(path)
    return path


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report: pytest.TestReport = (yield).get_result()
    if not (own := item.stash.get(_KEY, None)):
        return
    if report.failed and not own.is_kept and not is_empty(own.path):
        own.is_kept = True
        report.sections.append(("iwarp recording", explain(own.path)))
    if report.when == "teardown":
        forget(own.path)
        if not own.is_kept:
            own.path.unlink(missing_ok=True)


def explain(path: Path) -> str:
    """The analyser runs in a process of its own, where the test's patches cannot reach it."""
    saved = f"The traffic is saved in {path}"
    command = f"iwarp dissect --timeline {shlex.quote(str(path))}"
    if path.stat().st_size > _LARGEST_EXPLAINED:
        return f"{saved}\nIt is too large to explain here, so run: {command}"
    done = subprocess.run(  # with -P, or the project's own modules could hide those that it needs
        [sys.executable, "-P", "-m", "iwarp", "dissect", "--timeline", "--payloads", path],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
    )
    lines = (done.stdout + done.stderr).splitlines()
    if (left_out := len(lines) - _FIRST_LINES - _LAST_LINES) > 1:
        lines[_FIRST_LINES:-_LAST_LINES] = [f"... {left_out:,} more lines come from: {command}"]
    return "\n".join([saved, "", *lines])
