"""Reassembly on one untagged queue, with the checks of RFC 5041 section 7.1.

TCP delivers in order, and a sender must send its messages in order (section 5.3). So the only
legal MSN is the next one, and the only legal MO is where the last segment ended: a gap would
pass old memory off as part of a message.
"""

from iwarp._checks import Check
from iwarp.ddp._sinks import Sink
from iwarp.mpa._deframer import Run

MSN_MASK = 0xFFFFFFFF


class Msn:
    """Numbers one queue's messages in one direction: from 1, wrapping to 0 (section 4.3)."""

    __slots__ = ("due",)

    def __init__(self) -> None:
        self.due = 1

    def take(self) -> int:
        msn, self.due = self.due, self.due + 1 & MSN_MASK
        return msn


class UntaggedQueue:
    __slots__ = ("_name", "msn", "sink")

    def __init__(self, name: str) -> None:
        self._name = name  # of its messages
        self.msn = Msn()
        self.sink: Sink | None = None  # of the message that is arriving

    def check_msn(self, msn: int) -> None:
        if msn != self.msn.due:
            raise Check.MSN.failed(msn, self.msn.due, self._name)

    def check_fit(self, sink: Sink, offset: int, length: int) -> None:
        if offset != sink.length:
            raise Check.MO.failed(offset, sink.length, self._name)
        if offset + length > sink.capacity:
            raise Check.FIT.failed(due=sink.capacity, title=self._name)

    def place(self, sink: Sink, run: Run, last: int) -> None:
        sink.place(run)
        self.sink = sink
        if last:
            self.finish()

    def finish(self) -> None:
        self.sink = None
        self.msn.take()
