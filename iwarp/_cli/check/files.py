"""The files that `iwarp check` writes."""

import os
from pathlib import Path

import iwarp._sockets as sockets


def write(path: str, data: bytes) -> None:
    try:
        Path(path).write_bytes(data)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {sockets.reason(error)}") from None


def keep_apart(inputs: list[str | None], outputs: list[str | None]) -> None:
    """An output replaces its file, so a slip must not name an input or another output."""
    seen = {_identity(path) for path in inputs if path}
    for path in filter(None, outputs):
        if _identity(path) in seen:
            raise ValueError(f"{path} is named twice, and would be overwritten")
        seen.add(_identity(path))


def _identity(path: str) -> object:
    """The same for all names of one file, such as hard links, or names that differ in case."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
