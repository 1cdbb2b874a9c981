"""When TCP held up one direction of a connection, for the stages that explain a stall.

`exchange.stream(sender).delays` describes the octets that `sender` sends. A delay is recorded
before any FPDU that it held up is handed on, so the time to ask is when a late message arrives,
or when the connection finishes.
"""

from typing import Literal, NamedTuple

from iwarp.capture._records import Stamp

MAX_DELAYS = 64  # the latest are kept

Cause = Literal["retransmission", "zero-window"]


class Delay(NamedTuple):
    """A time in which the sender's octets could not reach the application at the other end.

    A retransmission begins with the sender's last new octets, or with the first that had to wait
    behind the lost ones, and it ends with the packet that repeats them. A zero window begins with
    the receiver's packet that closes the window, and it ends with the one that opens it.
    """

    cause: Cause
    began: Stamp
    ended: Stamp | None  # None while the window is still closed

    def overlap(self, start: float, stop: float) -> float:
        """How many seconds of it lie between those two times. It is negative if it lies outside."""
        return min(stop, self.ended.time if self.ended else stop) - max(start, self.began.time)


class Delays:
    __slots__ = ("_closed", "_past", "retransmissions", "zero_windows")

    def __init__(self) -> None:
        self._past: list[Delay] = []
        self._closed: Delay | None = None
        self.retransmissions = self.zero_windows = 0  # in the whole connection

    def during(self, start: float, stop: float) -> list[Delay]:
        """The delays that touch the span between those two times, the longest overlap first."""
        known = [*self._past, self._closed] if self._closed else self._past
        found = [each for each in known if each.overlap(start, stop) >= 0]
        return sorted(found, key=lambda each: -each.overlap(start, stop))

    def retransmitted(self, began: Stamp, now: Stamp) -> None:
        self.retransmissions += 1
        if self._past and self._past[-1][:2] == ("retransmission", began):
            self._past.pop()  # the same wait goes on
        self._keep(Delay("retransmission", began, now))

    def window_closed(self, now: Stamp) -> None:
        self.zero_windows += 1
        self._closed = Delay("zero-window", now, None)

    def window_opened(self, now: Stamp) -> None:
        if self._closed:
            self._keep(self._closed._replace(ended=now))
            self._closed = None

    def _keep(self, delay: Delay) -> None:
        self._past.append(delay)
        del self._past[:-MAX_DELAYS]
