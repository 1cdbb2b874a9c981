"""The octets of one direction that have not yet been read, and the packets that brought them."""

from bisect import bisect_right
from typing import Protocol

from iwarp.capture._observer import Sighting
from iwarp.capture._records import Stamp

_STAMP_COST = 160


class _Flushable(Protocol):
    def flush(self) -> None: ...


class Batch:
    """Lets consecutive segments of one direction pile up, so that C checks them in one call.

    Only one direction at a time may do so, which keeps everything in the capture's order.
    """

    __slots__ = ("holder", "seen", "size")

    def __init__(self, *, prompt: bool) -> None:
        self.size = 0 if prompt else 256 * 1024
        self.holder: _Flushable | None = None
        self.seen = Sighting()  # one for all connections, so that none holds on to its last FPDU

    def flush(self) -> None:
        holder, self.holder = self.holder, None
        if holder:
            holder.flush()


class Window:
    """`offset` is that of `data[0]`, counted from where the capture takes up the stream."""

    __slots__ = ("data", "ends", "offset", "stamps")

    def __init__(self) -> None:
        self.data = bytearray()
        self.offset = 0
        self.stamps: list[Stamp] = []
        self.ends: list[int] = []  # the offset at which each of those packets ends

    @property
    def cost(self) -> int:
        return len(self.data) + _STAMP_COST * len(self.stamps)

    def stamp(self, index: int) -> Stamp:
        """The packet that holds `data[index]`, or else the last."""
        return self.stamps[bisect_right(self.ends, self.offset + index, 0, len(self.ends) - 1)]

    def drop(self, count: int) -> None:
        count = min(count, len(self.data))
        del self.data[:count]
        self.offset += count
        passed = bisect_right(self.ends, self.offset)
        del self.stamps[:passed], self.ends[:passed]
