"""Where the payload of a Send or a Read Response goes.

A sink fills from its start with no gaps, so `length` is both what has arrived and where the next
run belongs. Whoever calls `place` has checked that against `capacity`.
"""

from iwarp._arguments import Buffers, octets
from iwarp.mpa._deframer import Run


class Sink:
    """This one drops what it is given."""

    __slots__ = ("capacity", "length")

    def __init__(self, capacity: int, length: int = 0) -> None:
        self.capacity = capacity
        self.length = length

    def place(self, run: Run) -> None:
        self.length += run.length

    def release(self) -> None:
        """Lets go of the application's buffers, and drops whatever else arrives."""


class Scatter(Sink):
    """Fills the application's buffers in turn."""

    __slots__ = ("_views", "whole")  # version 1 of the pickles sets the second

    def __init__(self, buffers: Buffers) -> None:
        each = buffers if isinstance(buffers, list | tuple) else [buffers]
        self._views = [octets(buffer, writable=True) for buffer in reversed(each)]
        super().__init__(sum(map(len, self._views)))

    def place(self, run: Run) -> None:
        views, done = self._views, 0
        while views and done < run.length:
            placed = run.place(views[-1], done)
            done += placed
            if placed == len(views[-1]):
                views.pop()
            else:
                views[-1] = views[-1][placed:]
        self.length += run.length

    def release(self) -> None:
        self._views.clear()


class Collector(Sink):
    """Keeps the payload itself, taking memory only as octets arrive.

    While it is lent a buffer that is large enough, it keeps them there instead.
    """

    __slots__ = ("_lent", "_pieces")

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._pieces: list[bytes | bytearray] = []
        self._lent: memoryview | None = None

    def place(self, run: Run) -> None:
        if self._lent is not None and self.length + run.length > len(self._lent):
            self.reclaim()
        pieces = self._pieces
        if self._lent is not None:
            run.place(self._lent[self.length :])
        elif not pieces or run.length >= 1024:
            pieces.append(run.payload())
        elif isinstance(pieces[-1], bytearray):  # a list entry for each tiny segment would cost
            pieces[-1] += run.payload()  # many times the memory that the peer is allowed
        else:
            pieces.append(bytearray(run.payload()))
        self.length += run.length

    def data(self) -> bytes:
        self.reclaim()
        return b"".join(self._pieces)

    def lend(self, buffer: memoryview) -> None:
        """Moves the payload so far into `buffer`, if it fits, and goes on there."""
        if self._lent is not buffer and self.length <= len(buffer):
            self.reclaim()
            done = 0
            for piece in self._pieces:
                buffer[done : done + len(piece)] = piece
                done += len(piece)
            self._pieces, self._lent = [], buffer

    def reclaim(self) -> None:
        """Copies the payload back out of a lent buffer, which is not touched again."""
        if self._lent is not None:
            self._pieces, self._lent = [bytes(self._lent[: self.length])], None
