"""The library call."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, cast

from iwarp._arguments import integer
from iwarp.capture._analyser import Analyser
from iwarp.capture._detail import PROTOCOLS, Detail
from iwarp.capture._net import keys as _keys
from iwarp.capture._net.files.merge import Files, Input, Progress
from iwarp.capture._records import Event, Record
from iwarp.capture._tcp.extent import Extent


def dissect(
    source: Input | Iterable[Input],
    *,
    esp_keys: str | Iterable[str] = (),
    max_payload: int = 0,
    progress: Progress | None = None,
    commands: bool = False,
    protocol: str | None = None,
) -> Iterator[Record]:
    """Reads a capture, and yields a record for each thing that happens in it.

    `source` is a path or a binary file. A list of them is read as one capture, in time order.
    A connection's `Connection` record comes after all of its other records. `Unreadable` is raised
    if a file is missing or is no capture.

    `esp_keys` are texts such as "0x1001:aes-gcm:KEY", or the contents of key files. Each message
    keeps up to `max_payload` octets of its payload. `progress` is called with the number of octets
    read so far and the total size, which is None for a pipe.

    With `commands`, the storage protocol above RDMAP is decoded too, and a `Command` is yielded for
    each of its commands. `protocol` is "nvme", "rpc", "smbd" or "iser". It names that protocol for
    every connection, in place of the one that is recognised.
    """
    sources = _sources(source)
    texts = [esp_keys] if isinstance(esp_keys, str) else esp_keys
    keys = [key for text in texts for key in _keys.parse(text)]
    if protocol not in (None, *PROTOCOLS):
        raise ValueError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
    detail = Detail(integer("max_payload", max_payload, 0, 1 << 62), commands, protocol)
    return cast(Iterator[Record], Dissection(sources, keys, detail, progress).records())


def _sources(source: Any) -> list[Input]:
    def is_one(each: object) -> bool:
        return isinstance(each, str | os.PathLike) or hasattr(each, "read")

    several = isinstance(source, Iterable) and not isinstance(source, bytes | bytearray)
    sources = list(source) if several and not is_one(source) else [source]
    for each in sources:
        if isinstance(each, io.TextIOBase) or not is_one(each):
            raise TypeError(f"source must be a path or a binary file, not {type(each).__name__}")
    if not sources:
        raise ValueError("source must name at least one file")
    return sources


class Dissection:
    """One reading of a capture. The command line asks it for more than the records."""

    def __init__(
        self,
        sources: Sequence[Input],
        keys: list[_keys.Key],
        detail: Detail,
        progress: Progress | None,
        ids: int = 0,
    ) -> None:
        """`ids` counts the connections of earlier captures."""
        self._files = Files(sources, progress)
        self.analyser = Analyser(detail=detail, keys=keys, ids=ids)

    def records(
        self,
        *,
        on_start: Callable[[float], object] | None = None,
        on_connection: Callable[[int, Extent], object] | None = None,
    ) -> Iterator[Event]:
        """`on_start` is given the time of the first packet, and `on_connection` the number and
        the packets of each TCP connection that is iWARP. Both come before the records concerned.
        """
        files, analyser = self._files, self.analyser
        with ExitStack() as stack:
            frames = files.open(stack)
            if on_start and files.start is not None:
                on_start(files.start)
            analyser.on_connection = on_connection
            yield from analyser.read(frames, prompt=files.live)
        for rule, text in files.faults():
            yield rule.finding(text, analyser.last)
