"""Builds the extension with ASan and UBSan, and runs a fuzzer or pytest on that build."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz import TARGETS, builds

FLAGS = "-O1", "-fsanitize=address,undefined,fuzzer-no-link", "-fno-sanitize-recover=all"
# Hands the C a buffer that claims one octet more than was allocated.
OVERREAD = """
import array, ctypes, sys
from tests.fuzz import builds
builds.load(sys.argv[1])
from iwarp.accel import crc32c
octets = array.array("B", [0]) * 100
crc32c((ctypes.c_char * 101).from_address(octets.buffer_info()[0]))
"""


def sanitized(*arguments, options="", **keywords):
    environment = {
        **os.environ,
        "LD_PRELOAD": str(Path(atheris.path()) / "asan_with_fuzzer.so"),
        # CPython frees little at exit. tests/accel/test_memory_safety.py looks for leaks instead.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16"
        f":malloc_context_size=0{options}",
        "PYTHONMALLOC": "malloc",  # or small objects would share arenas that ASan cannot see into
        "PYTHONHASHSEED": "0",
        "IWARP_ACCEL": "c",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=builds.ROOT, **keywords)


def assert_sanitizers_work(library):
    assert b"__ubsan_handle" in library.read_bytes(), "the build has no UBSan"
    report = sanitized("-c", OVERREAD, library, options=":symbolize=0", capture_output=True).stderr
    assert b"heap-buffer-overflow" in report, f"ASan missed an overread: {report.decode()}"


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.fuzz",
        description=__doc__,
        epilog="Other arguments go to libFuzzer (-max_total_time=900, or a file to replay) or to"
        " pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("target", choices=[*TARGETS, "all", "pytest"])
    parser.add_argument("--corpus", type=Path, help="a folder that keeps the inputs between runs")
    options, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        library = builds.build(folder, "clang", *FLAGS)
        assert_sanitizers_work(library)
        corpus = (options.corpus or Path(folder)).resolve()
        for target in TARGETS if options.target == "all" else [options.target]:
            arguments = library, target, corpus / target, *rest
            if sanitized("-m", "tests.fuzz.child", *arguments).returncode:
                sys.exit(f"{target} failed under the sanitizers")


main()
