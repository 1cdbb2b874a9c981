"""`--cases`: runs the user's Python files, and gathers the cases that they declare."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from iwarp.check import Cases
from iwarp.check._case import Case, declared
from iwarp.check._runner import CASES, explain_exception


def load(paths: Sequence[str]) -> list[Case]:
    taken, found = {case.name.lower(): case for case in CASES}, []
    for number, path in enumerate(dict.fromkeys(paths)):
        if not (cases := list(_cases_in(path, f"_iwarp_cases_{number}"))):
            raise ValueError(f"{path} has no case: it needs an iwarp.check.Cases at its top level")
        for case in cases:
            if case.name.lower() not in taken:
                taken[case.name.lower()] = case
                found.append(replace(case, run=_contained()(case.run)))
            elif taken[case.name.lower()] is not case:  # one that two files import is no clash
                raise ValueError(f"{path}: there is already a case named {case.name}")
    return found


def _cases_in(path: str, name: str) -> Iterator[Case]:
    loader = SourceFileLoader(name, path)  # given outright, so that the file may have any suffix
    spec = spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = module_from_spec(spec)
    sys.modules[name] = module  # where dataclasses and pickle look for it
    sys.path.append(str(Path(path).resolve().parent))  # for the modules beside it
    try:
        with _contained():
            loader.exec_module(module)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # which includes `sys.exit`, and pytest's own
        cause = explain_exception(error)
        if "cannot contain null bytes" in cause:  # which is all that Python says of UTF-16
            cause += "; save the file as UTF-8"
        raise ValueError(f"cannot load {path}: {cause}") from None
    for value in vars(module).values():
        if isinstance(value, Cases):
            yield from declared(value)


@contextmanager
def _contained() -> Iterator[None]:
    """Keeps the user's code from spoiling the JSON, or from moving the files that we write.

    Its output goes to standard error, and so does that of the programs that it runs.
    """
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr), chdir(os.curdir):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
