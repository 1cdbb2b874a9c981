"""What runs in the sanitized process: one fuzzer, or pytest."""

import importlib
import os
import sys
from pathlib import Path

from tests.fuzz import builds


def fuzz(library, name, corpus, arguments):
    import atheris

    with atheris.instrument_imports(include=["iwarp"], enable_loader_override=False):
        target = importlib.import_module(f"tests.fuzz.{name}")
    builds.assert_in_use(library)
    finds = builds.ROOT / "build" / "finds"
    finds.mkdir(parents=True, exist_ok=True)
    options = [f"-max_len={target.MAX_LENGTH}", f"-artifact_prefix={finds}/{name}-"]
    options += [
        "-len_control=0",
        "-print_funcs=0",
        "-timeout=60",
        "-print_final_stats=1",
        *arguments,
    ]
    if all(argument.startswith("-") for argument in arguments):  # or else it replays files
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
        options.append(str(corpus))
    atheris.Setup([name, *options], target.check)
    atheris.Fuzz()


def test(library, arguments):
    import pytest

    builds.assert_in_use(library)
    # A sanitizer's report would be lost with the process if pytest held the descriptors.
    # Workers would not have the instrumented build, so there are none.
    sys.exit(pytest.main(["--capture=sys", *arguments, "-n0"]))


def main(library, name, corpus, *arguments):
    del os.environ["LD_PRELOAD"]  # it is not for the compilers and tools that tests start
    builds.load(library)
    if name == "pytest":
        test(library, arguments)
    else:
        fuzz(library, name, Path(corpus), arguments)


main(*sys.argv[1:])
