"""How TCP fared in one direction of a connection, counted as Wireshark counts it."""

from collections.abc import Callable
from typing import NamedTuple

from iwarp.capture._records import Stamp

QUIET = 0.01  # seconds without new octets, after which it is asked whether any were owed
# Seconds within which a packet is taken for a mirror's copy, or for one that was overtaken.
AT_ONCE = 0.003
_COPIED_WITHIN = 0.0005  # no timer of TCP's is as quick, so a repeat within it shows a mirror


class Silence(NamedTuple):
    """A time with no packet in either direction."""

    seconds: float
    ended: Stamp


class Health:
    __slots__ = (
        "delivered",
        "first_loss",
        "fresh",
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
        # packet at hand, and whether that only ends the stream.
        self.on_resume: Callable[[Stamp, bool], None] | None = None
        # These are set in both directions before that call, and when the connection finishes.
        self.fresh = Stamp(0, 0.0)  # of its last new octets
        self.unsent = Stamp(0, 0.0)  # since when TCP would have let the sender go on
        self.delivered = True  # the peer has acknowledged all of its data
        self.until = 0.0  # at the finish, the last time at which the capture would have shown more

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
        self._latest = (0, 0, -1), 0.0  # the last repeated segment, and its time
        self._mirrored = False

    def advance(self, end: int, time: float) -> None:
        if self.front is None or end > self.front:
            self.front, self.front_time = end, time

    def is_retransmission(
        self, start: int, end: int, time: float, serial: int, *, acknowledged: bool, asked: int
    ) -> bool:
        """Takes a segment that begins behind the front, and its place among the segments.

        `asked` counts the duplicate ACKs that have asked for it (RFC 5681 section 3.2).
        """
        age = time - self.front_time
        (earlier, when), self._latest = self._latest, ((start, end, serial), time)
        if earlier == (start, end, serial - 1) and time - when < AT_ONCE:
            return False
        follows_itself = end == self.front and earlier[2] != serial - 1
        if follows_itself and age < _COPIED_WITHIN and not acknowledged and asked < 2:
            self._mirrored = True
        if self._mirrored and age < AT_ONCE:
            return asked > 4  # each of them is there twice
        if acknowledged or asked >= 2 or end == self.front:
            return True
        return round(age, 6) >= round(self.round_trip or AT_ONCE, 6)
