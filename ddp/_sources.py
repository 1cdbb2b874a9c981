"""Where the payload of an outgoing message comes from."""

from bisect import bisect_right
from itertools import accumulate

from iwarp._arguments import Buffers, Octets, octets
from iwarp.ddp._memory import StagEntry
from iwarp.ddp._tagged import fetch
from iwarp.mpa._framer import Framer

MAX_MESSAGE = (1 << 32) - 1  # RFC 5041 section 5.2


class Source:
    """One contiguous buffer."""

    __slots__ = ("data", "length")

    def __init__(self, data: Octets) -> None:
        self.data = data  # all of the message, or of a detached one the part that was left
        self.length = len(data)

    def frame(self, framer: Framer, header: bytes, start: int, stop: int) -> None:
        framer.add(header, self.data if stop - start == self.length else self._part(start, stop))

    def _part(self, start: int, stop: int) -> Octets:
        skipped = self.length - len(self.data)
        return memoryview(self.data)[start - skipped : stop - skipped]

    def detached(self, start: int) -> "Source":
        """A source with its own copy of the octets from `start` on."""
        copy = Source(bytes(self._part(start, self.length)))
        copy.length = self.length
        return copy


class Gather(Source):
    """Several buffers as one message."""

    __slots__ = ("_starts", "_views")

    def __init__(self, views: list[memoryview]) -> None:
        self._views = views
        *self._starts, self.length = accumulate(map(len, views), initial=0)
        self.data = views[0] if views else b""

    def frame(self, framer: Framer, header: bytes, start: int, stop: int) -> None:
        framer.add(header, self._part(start, stop))

    def _part(self, start: int, stop: int) -> Octets:
        parts, index = [], bisect_right(self._starts, start) - 1
        while start < stop:
            base = self._starts[index]
            parts.append(self._views[index][start - base : stop - base])
            start += len(parts[-1])
            index += 1
        return parts[0] if len(parts) == 1 else b"".join(parts)


class RegionSource(Source):
    """Registered memory that a peer is reading, and that may be withdrawn between records."""

    __slots__ = ("_base", "_entry")

    def __init__(self, entry: StagEntry, offset: int, length: int) -> None:
        self._entry, self._base, self.length = entry, offset - entry.offset, length

    def frame(self, framer: Framer, header: bytes, start: int, stop: int) -> None:
        with self._entry.lock:
            framer.add(header, fetch(self._entry, self._base + start, stop - start))


EMPTY = Source(b"")


def source_of(data: Buffers) -> Source:
    if type(data) is bytes:
        return Source(data)
    if isinstance(data, list | tuple):
        return Gather([octets(buffer) for buffer in data])
    return Source(octets(data))
