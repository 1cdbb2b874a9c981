"""--write: the packets of the chosen connections, as they were captured.

Whether a connection is chosen may not be known until its end, so the inputs are read a second
time. A pipe is copied to a temporary file for that.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple, Self, cast

from iwarp._cli import destinations
from iwarp._cli.dissect.filters import Candidate, Filter
from iwarp._cli.output import complain
from iwarp._outputs import CAPTURE, Output
from iwarp.capture._net.census import count
from iwarp.capture._net.esp import Decryptor
from iwarp.capture._net.files import merge as _merge
from iwarp.capture._net.files import writing as _writing
from iwarp.capture._net.keys import Key
from iwarp.capture._net.links import Frame
from iwarp.capture._net.packets import Unwrapper
from iwarp.capture._tcp.extent import Extent, reverse


class _Part(NamedTuple):
    """One capture, and what was chosen from it."""

    sources: list[_merge.Input]
    packets: int  # the file may have grown since
    chosen: list[Candidate]
    span: tuple[float, float]


class _Tee:
    def __init__(self, stream: IO[bytes], copy: IO[bytes]) -> None:
        self._read, self.copy = getattr(stream, "read1", stream.read), copy
        self.name = getattr(stream, "name", None)

    def read(self, size: int) -> bytes:
        self.copy.write(data := self._read(size))
        return cast(bytes, data)


class Excerpt:
    """It replaces no file that has anything in it: `--write *.pcap` is too easy a slip."""

    def __init__(self, path: str, keys: list[Key]) -> None:
        self._path, self._keys = path, keys
        self._output = Output(path, CAPTURE, private=True)
        self._parts: list[_Part] = []
        self._stack = ExitStack()
        self._packets = 0

    def __enter__(self) -> Self:
        if self._path == "-":
            raise ValueError("--write needs the name of a file, since the report goes to stdout")
        self._check()
        return self

    def _check(self) -> None:
        if os.path.exists(self._path) and (
            os.path.getsize(self._path) or not os.path.isfile(self._path)
        ):
            raise ValueError(f"--write replaces no file, and {self._path} exists already")
        destinations.check(self._output)

    def repeatable(self, source: _merge.Input) -> _merge.Input:
        """What to read in place of `source`, so that it can be read again."""
        if not _merge.is_stream(source):
            return source
        stream = self._stack.enter_context(_merge.opened(source))
        copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return cast(IO[bytes], _Tee(stream, copy))

    def add(self, sources: list[_merge.Input], packets: int, filter: Filter) -> None:
        """Takes a capture that the filter has just been applied to."""
        if filter.kept:
            self._parts.append(_Part(sources, packets, filter.kept, filter.span))

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            if self._parts and not failure:
                self._save()

    def _save(self) -> None:
        self._check()  # again, since reading may have taken long
        is_new = not os.path.lexists(self._path)
        try:
            self._write()
        except BaseException:  # leave no part of a capture behind
            with suppress(OSError):
                if is_new:
                    os.unlink(self._path)
                else:
                    os.truncate(self._path, 0)
            raise
        connections = count(sum(len(part.chosen) for part in self._parts), "connection")
        complain(f"wrote {count(self._packets, 'packet')} of {connections} to {self._path}")

    def _write(self) -> None:
        form = _writing.as_pcapng if self._path.lower().endswith(".pcapng") else _writing.as_pcap
        try:
            destinations.write(self._output, form(self._frames()))
        except _writing.MixedLinks:
            destinations.write(self._output, _writing.as_pcapng(self._frames()))

    def _frames(self) -> Iterator[Frame]:
        self._packets = 0
        for part in self._parts:
            with ExitStack() as stack:
                frames = _merge.Files([_again(each) for each in part.sources]).open(stack)
                for frame in _chosen(frames, part, Unwrapper(Decryptor(self._keys))):
                    self._packets += 1
                    yield frame


def _again(source: _merge.Input) -> _merge.Input:
    if not isinstance(tee := cast(object, source), _Tee):
        return source
    tee.copy.seek(0)
    return tee.copy


def _chosen(frames: Iterator[Frame], part: _Part, unwrapper: Unwrapper) -> Iterator[Frame]:
    """The handshakes are kept whatever their time, since they say how to read the rest."""
    wanted: dict[bytes, list[tuple[Extent, int]]] = {}  # the latest first
    pairs = [(extent, each.handshake) for each in part.chosen for extent in each.extents]
    for extent, handshake in sorted(pairs, key=lambda pair: -pair[0].first):
        wanted[reverse(extent.key)] = both_ways = wanted.setdefault(extent.key, [])
        both_ways.append((extent, handshake))
    since, until = part.span
    queries = {packet for extent, _ in pairs for packet in extent.queries}
    for packet, frame in zip(range(1, part.packets + 1), frames, strict=False):
        unwrapper.fragments.frames = [frame]
        segment = unwrapper.segment(*frame[:3], frame[4])
        extents = wanted.get(segment[0]) if segment else None
        while extents and packet >= (extents[-1][0].stop or packet + 1):
            extents.pop()
        if packet in queries:
            yield from unwrapper.fragments.frames
        elif extents:
            extent, handshake = extents[-1]
            if packet >= extent.first and (packet <= handshake or since <= frame[3] <= until):
                yield from unwrapper.fragments.frames
