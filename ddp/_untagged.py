"""Reassembly on one untagged queue, with the checks of RFC 5041 section 7.1.

TCP delivers in order, and a sender must send its messages in order (section 5.3). So the only
legal MSN is the next one, and the only legal MO is where the last segment ended: a gap would
pass old memory off as part of a message.
"""

from iwarp._causes import Cause, Violation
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
            detail = f"the peer's {self._name} has MSN {msn}, and {self.msn.due} is due"
            raise Violation(Cause.INVALID_MSN, detail)

    def check_fit(self, sink: Sink, offset: int, length: int) -> None:
        if offset != sink.length:
            detail = f"a segment of the peer's {self._name} has MO {offset}, not {sink.length}"
            raise Violation(Cause.INVALID_MO, detail)
        if offset + length > sink.capacity:
            detail = f"the peer's {self._name} is longer than the {sink.capacity} octets allowed"
            raise Violation(Cause.TOO_LONG, detail)

    def place(self, sink: Sink, run: Run, last: int) -> None:
        sink.place(run)
        self.sink = sink
        if last:
            self.finish()

    def finish(self) -> None:
        self.sink = None
        self.msn.take()
