"""The files that `iwarp check` reads and writes."""

import json
import os
from pathlib import Path

import iwarp._sockets as sockets

_LARGEST = 16 << 20


def read(path: str) -> str:
    """The text, whether an editor or PowerShell saved it as UTF-8 or UTF-16, with a BOM or not."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise OSError("it is larger than 16 MiB")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {sockets.reason(error)}") from None
    except UnicodeError:
        raise ValueError(f"cannot read {path}: it is not text in UTF-8 or UTF-16") from None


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
