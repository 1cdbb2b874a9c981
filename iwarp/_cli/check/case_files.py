"""`--cases` and `--application`: runs the user's Python files, and takes what they declare."""

import hashlib
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from iwarp.check import Application, Cases
from iwarp.check._applications import by_name
from iwarp.check._case import Case, declared
from iwarp.check._runner import CASES, explain_exception
from iwarp.check._session import Role


def load(paths: Sequence[str]) -> list[Case]:
    taken, found = {case.name.lower(): case for case in CASES}, []
    for path in dict.fromkeys(paths):
        groups = [each for each in vars(_module(path)).values() if isinstance(each, Cases)]
        if not (cases := [case for group in groups for case in declared(group)]):
            raise ValueError(f"{path} has no case: it needs an iwarp.check.Cases at its top level")
        for case in cases:
            if case.name.lower() not in taken:
                taken[case.name.lower()] = case
                found.append(case)
            elif taken[case.name.lower()] is not case:  # one that two files import is no clash
                raise ValueError(f"{path}: there is already a case named {case.name}")
    return found


def is_built_in(name: str | None) -> bool:
    return name is None or name.lower() in by_name("responder")


def application(name: str, role: Role) -> type[Application]:
    """`name` is that of a built-in application, or the path of a file that defines one."""
    known = by_name(role)
    if not (is_built_in(name) or name.endswith(".py") or os.path.isfile(name)):
        raise ValueError(f"--application must be {', '.join(known)} or a FILE.py, not {name!r}")
    kind = known.get(name.lower()) or _application_in(name)
    if kind.only not in (None, role):
        raise ValueError(f"--application {name} is only for a peer that is the {kind.only}")
    for attribute, wanted in ("port", int), ("private_data", bytes), ("too_long", int):
        value = getattr(kind, attribute)
        if not (isinstance(value, wanted) or value is getattr(Application, attribute)):
            raise ValueError(f"{name}: {attribute} must be {wanted.__name__}, not {value!r}")
    return kind


def _application_in(path: str) -> type[Application]:
    module = _module(path)
    classes = {each for each in vars(module).values() if isinstance(each, type)}
    kinds = {each for each in classes if issubclass(each, Application)} - {Application}
    kinds -= {base for kind in kinds for base in kind.__mro__[1:]}
    if len(kinds) != 1:
        raise ValueError(f"{path} needs one subclass of iwarp.check.Application, not {len(kinds)}")
    [kind] = kinds
    if inspect.isabstract(kind):
        missing = " and ".join(sorted(kind.__abstractmethods__))
        raise ValueError(f"{path}: {kind.__name__} lacks {missing}")
    return kind


def _module(path: str) -> ModuleType:
    """A file is run once, though it may hold both cases and an application."""
    name = f"_iwarp_cases_{hashlib.sha256(os.fsencode(Path(path).resolve())).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    # Given outright, so that the file may have any suffix, and its lines be read from any folder.
    loader = SourceFileLoader(name, os.path.abspath(path))
    spec = spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = module_from_spec(spec)
    sys.modules[name] = module  # where dataclasses and pickle look for it
    sys.path.append(str(Path(path).resolve().parent))  # for the modules beside it
    try:
        os.stat(path)  # so that a missing file is named as it was typed
        with contained():
            loader.exec_module(module)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # which includes `sys.exit`, and pytest's own
        del sys.modules[name]
        cause = explain_exception(error)
        if "cannot contain null bytes" in cause:  # which is all that Python says of UTF-16
            cause += "; save the file as UTF-8"
        raise ValueError(f"cannot load {path}: {cause}") from None
    return module


@contextmanager
def contained() -> Iterator[None]:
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
