"""What held up one direction of a connection, for the stages that explain a stall.

`exchange.stream(sender).delays` describes the octets that `sender` sends. A delay is recorded
before any FPDU that it held up is handed on, so the time to ask is when a late message arrives,
or when the connection finishes.
"""

from typing import Literal, NamedTuple

from iwarp.capture._records import Stamp, elapsed

MAX_DELAYS = 64  # the latest are kept
NOTABLE, LONG = 0.1, 1.0  # seconds of waiting that are worth a note, and a warning

Cause = Literal["retransmission", "zero-window", "read-response"]


class Delay(NamedTuple):
    """A time in which the sender's octets could not reach the application at the other end.

    A retransmission begins with the sender's last new octets, or with the first that had to wait
    behind the lost ones, and it ends with the packet that repeats them. A zero window begins with
    the receiver's packet that closes the window, and it ends with the one that opens it. In a
    late Read Response, TCP was willing, and the sender owed the response and sent nothing.
    """

    cause: Cause
    began: Stamp
    ended: Stamp | None  # None while the window is still closed

    def overlap(self, start: float, stop: float) -> float:
        """How many seconds of it lie between those two times. It is negative if it lies outside."""
        return min(stop, self.ended.time if self.ended else stop) - max(start, self.began.time)


class Delays:
    __slots__ = ("_closed", "_counted", "_past", "changes", "retransmitting")

    def __init__(self) -> None:
        self._past: list[Delay] = []
        self._closed: Delay | None = None
        self.changes = 0  # grows with each delay
        self.retransmitting = 0.0  # the seconds of all such delays
        self._counted = 0.0  # until when those have been added up

    def during(self, start: float, stop: float) -> list[Delay]:
        """The delays that touch the span between those two times, the longest overlap first."""
        known = [*self._past, self._closed] if self._closed else self._past
        found = [each for each in known if each.overlap(start, stop) >= 0]
        return sorted(found, key=lambda each: -each.overlap(start, stop))

    def retransmitted(self, began: Stamp, now: Stamp) -> None:
        self.retransmitting += elapsed(max(began.time, self._counted), now.time)
        self._counted = now.time
        if self._past and self._past[-1][:2] == ("retransmission", began):
            self._past.pop()  # the same wait goes on
        self._keep(Delay("retransmission", began, now))

    def window_closed(self, now: Stamp) -> None:
        if not self._closed:
            self.changes += 1
            self._closed = Delay("zero-window", now, None)

    def window_opened(self, now: Stamp) -> None:
        if self._closed:
            self._keep(self._closed._replace(ended=now))
            self._closed = None

    def answered_late(self, began: Stamp, now: Stamp) -> None:
        self._keep(Delay("read-response", began, now))

    def _keep(self, delay: Delay) -> None:
        self.changes += 1
        self._past.append(delay)
        del self._past[:-MAX_DELAYS]
