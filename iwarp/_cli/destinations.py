"""The files that a command writes. One that `iwarp._outputs` refuses makes a wrong call."""

import io
import os
import stat
from collections.abc import Iterable

from iwarp._outputs import Output, refusing


def check(output: Output) -> None:
    with refusing(f"write {output.path}"):
        output.check()


def write(output: Output, pieces: Iterable[bytes]) -> None:
    with refusing(f"write {output.path}"), io.BufferedWriter(output.open()) as file:
        file.writelines(pieces)


def keep_apart(inputs: Iterable[str | None], outputs: Iterable[str | None]) -> None:
    """An output replaces its file, so a slip must not name an input or another output."""
    seen = {_identity(path): path for path in inputs if path}
    for path in filter(None, outputs):
        identity = _identity(path)
        if identity in seen:
            other = "standard input" if seen[identity] == "-" else seen[identity]
            raise ValueError(f"writing {path} would destroy {other}; give it a new file's name")
        seen[identity] = path


def _identity(path: str) -> object:
    """The same for all names of one file, such as hard links, or names that differ in case."""
    try:
        status = os.stat(0 if path == "-" else path)
    except OSError:
        return os.path.realpath(path)
    if not stat.S_ISREG(status.st_mode):
        return object()  # /dev/null may be named twice
    return status.st_dev, status.st_ino
