"""Builds the extension with ThreadSanitizer, and runs pytest on that build with these arguments."""

import _socket
import os
import select
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.fuzz import builds

NO_GIL = sysconfig.get_config_var("Py_GIL_DISABLED")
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


def flags():
    yield from ("-fsanitize=thread", "-Wno-tsan")
    if NO_GIL:  # ownership.c says why
        sources = (builds.ROOT / "accel").rglob("*.[ch]")
        others = [f"/{each.name}" for each in sources if not each.name.startswith("py_")]
        others += ["/tests/fuzz/", sysconfig.get_path("include")]
        yield Path(__file__).with_name("ownership.c")
        yield "-finstrument-functions"
        yield f"-finstrument-functions-exclude-file-list={','.join(others)}"
        for name in "Type_GenericAlloc", "Capsule_New", "Object_GC_UnTrack", "Capsule_GetPointer":
            yield f"-Wl,--wrap=Py{name}"


def suppressions():
    """With no GIL, Python orders its own calls of the C library in ways that cannot be seen."""
    files = [sys.executable, *(getattr(each, "__file__", None) for each in (_socket, select))]
    return "".join(
        f"called_from_lib:/{Path(each).resolve().name}$\n" for each in files if each and NO_GIL
    )


def sanitized(library, *arguments, **keywords):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libtsan.so"], text=True).strip()
    environment = {
        **os.environ,
        "LD_PRELOAD": runtime,
        "TSAN_OPTIONS": f"halt_on_error=1:suppressions={library.with_name('suppressions')}",
        "IWARP_ACCEL": "c",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=builds.ROOT, **keywords)


def assert_races_are_seen(library):
    report = sanitized(library, "-c", RACE, library, capture_output=True).stderr
    assert b"data race" in report, f"ThreadSanitizer missed a race: {report.decode()}"
    assert b"framing.c" in report, f"it found another: {report.decode()}"


def main():
    # A sanitized process cannot start threads after a fork, and the rest here have just one thread.
    chosen = "-m", "not forked_child", "-k", "not python and not trailer and not malloc"
    arguments = *chosen, "-o", f"testpaths={' '.join(THREADED)}", *sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        library = builds.build(folder, "gcc", "-O1", *flags())
        library.with_name("suppressions").write_text(suppressions())
        assert_races_are_seen(library)
        child = "-m", "tests.fuzz.child", library, "pytest", ""
        if sanitized(library, *child, *arguments).returncode:
            sys.exit("the tests failed under ThreadSanitizer")


main()
