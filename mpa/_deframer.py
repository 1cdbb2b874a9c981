"""Incoming FPDUs: found in the stream, checked, and handed up a run at a time."""

from collections.abc import Iterator

from iwarp._arguments import Octets
from iwarp._causes import Cause, Violation
from iwarp.accel._backend import crc32c, gather, place, scan
from iwarp.accel._python import BAD_CRC, fpdu_size


class BadFpdu(Violation):
    """An FPDU failed MPA's checks. `wire` is all of it."""

    def __init__(self, fault: int, wire: bytes) -> None:
        if fault == BAD_CRC:
            stored, computed = int.from_bytes(wire[-4:], "little"), crc32c(wire[:-4])
            detail = f"an FPDU carries the CRC {stored:#010x}, but its octets give {computed:#010x}"
            super().__init__(Cause.BAD_CRC, detail)
        else:
            super().__init__(Cause.BAD_MARKER, "a marker does not point to the start of its FPDU")
        self.wire = wire


class Run:
    """Sound FPDUs that hold contiguous segments of one DDP message, still in the caller's buffer.

    `header` is the first segment's, with the last one's L flag, so a run can be judged as if it
    were one large segment. `length` counts its payload, and `count` its FPDUs.
    """

    __slots__ = ("_data", "_phase", "_start", "count", "header", "length", "stop")

    def __init__(
        self,
        data: Octets,
        start: int,
        phase: int | None,
        scanned: tuple[int, int, bytes, int, int],
    ) -> None:
        self._data, self._start, self._phase = data, start, phase
        _, self.stop, self.header, self.length, self.count = scanned

    @property
    def wire_size(self) -> int:
        return self.stop - self._start

    def payload(self) -> bytes:
        return gather(self._data, self._start, self.stop, self._phase, self.length)

    def place(self, out: memoryview, skip: int = 0) -> int:
        """Copies the payload, less `skip` octets, until `out` is full. Returns how many."""
        return place(self._data, self._start, self.stop, self._phase, out, skip)

    def segments(self) -> Iterator["Run"]:
        """The same FPDUs, each as a run of its own."""
        start, phase = self._start, self._phase
        while start < self.stop:
            stop = start + wanted(self._data[start : start + 6], phase)
            scanned = scan(self._data, start, stop, phase, False)
            assert scanned
            yield Run(self._data, start, phase, scanned)
            start, phase = stop, None if phase is None else (phase + stop - start) % 512


def wanted(head: Octets, phase: int | None) -> int:
    """The size of the FPDU that begins with `head`, or as much as it takes to tell that."""
    known = 6 if phase == 0 else 2  # a marker may come before the length field
    return known if len(head) < known else fpdu_size(int.from_bytes(head[known - 2 : known]), phase)


class Deframer:
    """Works in place on what it is fed, and keeps only an unfinished FPDU."""

    __slots__ = ("_crc", "phase", "unfinished")

    def __init__(self, *, crc: bool, markers: bool) -> None:
        self._crc = crc
        self.phase = 0 if markers else None
        self.unfinished = bytearray()

    def feed(self, data: Octets) -> Iterator[Run]:
        """Yields the runs that `data` completes. Each is valid until the next is asked for."""
        start = 0
        if partial := self.unfinished:
            while missing := wanted(partial, self.phase) - len(partial):
                if start == len(data):
                    return
                piece = data[start : start + missing]
                partial += piece
                start += len(piece)
            self.unfinished = bytearray()
            yield from self.feed(partial)
        while start < len(data):
            scanned = scan(data, start, len(data), self.phase, self._crc)
            if scanned is None:
                self.unfinished += data[start:]
                return
            run = Run(data, start, self.phase, scanned)
            if scanned[0]:
                raise BadFpdu(scanned[0], bytes(data[start : run.stop]))
            if self.phase is not None:
                self.phase = (self.phase + run.stop - start) % 512
            start = run.stop
            yield run
