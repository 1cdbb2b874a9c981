"""How TCP fared in one direction of a connection, counted as Wireshark counts it."""

from collections.abc import Callable
from typing import NamedTuple

from iwarp.capture._records import Stamp

QUIET = 0.01  # seconds without new octets, after which it is asked whether any were owed
# Seconds within which a packet is taken for a mirror's copy, or for one that was overtaken.
AT_ONCE = 0.003


class Silence(NamedTuple):
    """A time with no packet in either direction."""

    seconds: float
    ended: Stamp


class Health:
    __slots__ = (
        "delivered",
        "first_loss",
        "last_loss",
        "losses",
        "on_resume",
        "retransmissions",
        "segments",
        "silence",
        "unsent",
        "until",
        "zero_windows",
    )

    def __init__(self) -> None:
        self.segments = 0  # those with data, a SYN or a FIN
        self.retransmissions = 0
        self.losses = 0  # retransmissions of data that had not been acknowledged
        self.first_loss = self.last_loss = Stamp(0, 0.0)
        self.zero_windows = 0  # packets
        self.silence = Silence(0.0, Stamp(0, 0.0))  # the longest that this direction ended
        # Is called before the first octets, FIN or RST that follow a quiet time. It gets the
        # packet since which TCP would have let the sender go on, and the packet at hand.
        self.on_resume: Callable[[Stamp, Stamp], None] | None = None
        # These are set when the connection finishes.
        self.unsent = Stamp(0, 0.0)  # since when TCP would have let the sender go on
        self.until = 0.0  # the last time at which the capture would have shown it doing so
        self.delivered = True  # the peer has acknowledged all of its data

    def lost(self, stamp: Stamp) -> None:
        if not self.losses:
            self.first_loss = stamp
        self.losses += 1
        self.last_loss = stamp


class Repeats:
    """Tells a retransmission from a segment that was overtaken, and from a mirror port's copy.

    It follows Wireshark, except that Wireshark counts the copies. Positions are those of `Half`.
    """

    __slots__ = ("_latest", "_mirrored", "front", "front_time", "round_trip")

    def __init__(self) -> None:
        self.front: int | None = None  # the position after the furthest octet that has been seen
        self.front_time = 0.0
        self.round_trip: float | None = None  # of the handshake
        self._latest = 0, 0, 0.0  # the start, end and time of the last repeated segment
        self._mirrored = False

    def advance(self, end: int, time: float) -> None:
        if self.front is None or end > self.front:
            self.front, self.front_time = end, time

    def is_retransmission(
        self, start: int, end: int, time: float, *, acknowledged: bool, duplicate_acks: int
    ) -> bool:
        """Takes a segment that begins behind the front."""
        age = time - self.front_time
        earlier, self._latest = self._latest, (start, end, time)
        if earlier[:2] == (start, end) and time - earlier[2] < AT_ONCE:
            return False
        if end == self.front and age < AT_ONCE and not (acknowledged or duplicate_acks):
            self._mirrored = True
            return False
        if self._mirrored and age < AT_ONCE:
            return duplicate_acks > 4  # each of them is there twice
        if acknowledged or duplicate_acks >= 2 or end == self.front:  # RFC 5681 section 3.2
            return True
        return age >= (self.round_trip or AT_ONCE)
