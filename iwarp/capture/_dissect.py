"""The library call."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import IO

from iwarp._arguments import integer
from iwarp.capture._analyser import Analyser
from iwarp.capture._detail import PROTOCOLS, Detail
from iwarp.capture._net import keys as _keys
from iwarp.capture._records import Record, Unreadable
from iwarp.capture._rules import Rule

Source = str | os.PathLike[str] | IO[bytes]
Progress = Callable[[int, int | None], object]


def dissect(
    source: Source,
    *,
    esp_keys: str | Iterable[str] = (),
    max_payload: int = 0,
    progress: Progress | None = None,
    commands: bool = False,
    protocol: str | None = None,
) -> Iterator[Record]:
    """Reads a capture, from a path or a binary file, and yields what happens in it.

    A `Connection` comes last of its records. `esp_keys` are texts such as "0x1001:aes-gcm:KEY",
    or whole key files. Each message keeps up to `max_payload` octets of its payload. `progress`
    is called with the octets read so far, and the file's size if it has one.
    """
    if isinstance(source, io.TextIOBase) or not (_is_path(source) or hasattr(source, "read")):
        raise TypeError(f"source must be a path or a binary file, not {type(source).__name__}")
    texts = [esp_keys] if isinstance(esp_keys, str) else esp_keys
    keys = [key for text in texts for key in _keys.parse(text)]
    if protocol not in (None, *PROTOCOLS):
        raise ValueError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
    detail = Detail(integer("max_payload", max_payload, 0, 1 << 62), commands, protocol)
    return _records(source, keys, detail, progress)


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _open(source: Source) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    try:
        return open(source, "rb")
    except OSError as error:
        raise Unreadable(str(error.strerror).lower()) from error


def _records(
    source: Source, keys: list[_keys.Key], detail: Detail, progress: Progress | None
) -> Iterator[Record]:
    try:
        from iwarp.capture._net.files import BOMB, CaptureFile
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "reading a capture needs scapy: pip install 'iwarp[capture]'", name=error.name
        ) from None

    with _open(source) as file:
        capture = CaptureFile(file, progress)
        analyser = Analyser(detail=detail, keys=keys, prompt=capture.live)
        yield from analyser.read(capture.frames())
    if capture.problem:
        text = f"the file {capture.problem}; what it holds up to here has been read"
        yield (Rule.LIMIT if capture.problem is BOMB else Rule.CUT_OFF).finding(text, analyser.last)
