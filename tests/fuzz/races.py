"""Builds the extension with ThreadSanitizer, and runs pytest on that build with these arguments."""

import os
import subprocess
import sys
import tempfile

from tests.fuzz import builds

THREADED = [
    f"tests/engine/test_{name}.py" for name in ("serving", "full_socket", "losses", "failures")
]
# Two threads have the C write to one buffer, with the GIL released.
RACE = """
import sys, threading
from tests.fuzz import builds
builds.load(sys.argv[1])
from iwarp.accel._backend import frame, place
out = bytearray(1 << 24)
fpdus = frame(bytes([0xC1]) + bytes(13), out, 60000, None, False)
def write():
    for _ in range(20):
        place(fpdus, 0, len(fpdus), None, out, 0)
threading.Thread(target=write).start()
write()
"""


def sanitized(*arguments, **keywords):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libtsan.so"], text=True).strip()
    environment = {
        **os.environ,
        "LD_PRELOAD": runtime,
        "TSAN_OPTIONS": "halt_on_error=1",
        "IWARP_ACCEL": "c",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=builds.ROOT, **keywords)


def main():
    # A sanitized process cannot start threads after a fork, and the rest here have just one thread.
    chosen = "-m", "not forked_child", "-k", "not python and not trailer and not malloc"
    arguments = *chosen, "-o", f"testpaths={' '.join(THREADED)}", *sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        library = builds.build(folder, "gcc", "-O1", "-fsanitize=thread", "-Wno-tsan")
        report = sanitized("-c", RACE, library, capture_output=True).stderr
        assert b"data race" in report, f"ThreadSanitizer missed a race: {report.decode()}"
        if sanitized("-m", "tests.fuzz.child", library, "pytest", "", *arguments).returncode:
            sys.exit("the tests failed under ThreadSanitizer")


main()
