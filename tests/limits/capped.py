"""Runs Python under a cap on memory and CPU time, so that a limit which fails kills it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.programs import require

CPU_SECONDS = 30


def capped(*arguments, mib, descriptors=None, **pipes):
    caps = [f"--as={mib << 20}", f"--cpu={CPU_SECONDS}"]
    caps += [f"--nofile={descriptors}"] if descriptors else []
    # Each further arena of malloc's would take 64 MiB of addresses, and hold nothing.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    command = [require("prlimit"), *caps, sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=environment, text=True, **pipes
    )
