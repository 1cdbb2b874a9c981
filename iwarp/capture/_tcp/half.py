"""One direction of a TCP connection: what is due, what is held, and what was sent again."""

from typing import Generic, NamedTuple, TypeVar

from iwarp.capture._mpa.stream import Stream
from iwarp.capture._records import Stamp
from iwarp.capture._tcp.delays import NOTABLE
from iwarp.capture._tcp.header import FIN, MASK, MAX_WINDOW, NEAR, RST, SYN, distance
from iwarp.capture._tcp.health import AT_ONCE, QUIET, Repeats
from iwarp.capture._tcp.window import Batch

F = TypeVar("F")


class Held(NamedTuple):
    position: int
    packet: int
    time: float
    ack: int | None
    flags: int
    payload: bytes
    missing: int


class Half(Generic[F]):
    """One direction of `flow`. A position is a sequence number that does not wrap."""

    __slots__ = (
        "ack",
        "acked_at",
        "batch",
        "duplicate_acks",
        "duplicated",
        "ended",
        "flow",
        "flowing",
        "fresh",
        "health",
        "held",
        "next",
        "open",
        "origin",
        "overtaken",
        "peer",
        "repeats",
        "settled",
        "stray",
        "stream",
        "window",
        "windowed",
    )
    peer: "Half[F]"

    def __init__(self, flow: F, stream: Stream, batch: Batch) -> None:
        self.flow, self.stream, self.batch = flow, stream, batch
        self.origin: int | None = None  # the position of the first octet, once that is settled
        self.next = -1  # the position that is due
        self.ack: int | None = None  # the last that it sent
        self.settled = -1  # the last that had nothing to wait for
        self.flowing = False  # it has begun, and has neither ended nor been overtaken
        self.held: list[Held] = []  # a heap
        self.stray: int | None = None  # the position of the last segment beyond any window
        self.ended = 0  # FIN, RST or both
        self.overtaken = False  # its octets are no longer waited for, until more of them come
        self.window = 0  # the last that it advertised
        self.windowed = False  # it has advertised a window
        self.open = False  # the last that it advertised after its SYN was not zero
        self.fresh = Stamp(0, 0.0)  # of its last new octets
        self.health, self.repeats = stream.health, Repeats()
        self.acked_at = 0, 0.0  # the packet and time of its last bare ACK of new octets
        self.duplicated, self.duplicate_acks = -1, 0  # the last number that it repeated, how often

    def position(self, seq: int) -> int:
        base = self.next if self.origin is not None else self.held[0].position if self.held else seq
        return base + distance(seq, base)

    def begin(self, position: int, *, at_syn: bool) -> None:
        self.origin = self.next = position
        self.stream.from_start = at_syn

    def owes(self, ack: int | None) -> bool:
        """Whether the peer has acknowledged octets that have not been delivered."""
        if ack is None or self.ended or self.overtaken:
            return False
        return self.origin is None or 0 < distance(ack, self.next) < NEAR

    def advertise(self, window: int, flags: int, stamp: Stamp) -> None:
        """Tools that make up TCP headers may leave every window 0, so then none counts."""
        self.window = window
        self.windowed |= bool(window)
        if flags & (SYN | FIN | RST):
            return
        self.open, delays = bool(window), self.peer.stream.delays
        if window:
            delays.window_opened(stamp)
        elif self.windowed or self.peer.windowed:
            self.health.zero_windows += 1
            delays.window_closed(stamp)

    def take_bare_ack(self, ack: int, window: int, packet: int, time: float) -> None:
        if ack != self.ack:
            self.ack, self.acked_at = ack, (packet, time)
        elif window == self.window:  # else it only updates the window
            self.duplicate_acks = self.duplicate_acks + 1 if ack == self.duplicated else 1
            self.duplicated = ack
        self.window = window

    def count(self, seq: int, length: int, flags: int, stamp: Stamp) -> None:
        """Takes a segment that may be a retransmission. A SYN or a FIN is a part of `length`."""
        repeats, peer, start = self.repeats, self.peer, self.position(seq)
        if self.origin is not None:
            if abs(start - self.next) > MAX_WINDOW:
                return
            repeats.advance(self.next, self.fresh.time)
        end, is_data = start + length, not flags & (SYN | FIN)
        self.health.segments += 1
        # A keep-alive repeats the last octet, and so does the data that follows a window probe.
        if repeats.front is not None and start < repeats.front - is_data:
            acknowledged = peer.ack is not None and 0 <= distance(peer.ack, end) < NEAR
            asked = peer.duplicate_acks if seq == peer.ack == peer.duplicated else 0
            if repeats.is_retransmission(
                start, end, stamp.time, self.health.segments, acknowledged=acknowledged, asked=asked
            ):
                self.health.retransmissions += 1
                # Without more evidence, the capture may only have its packets out of order.
                seen = self.origin is not None and start < self.next
                overdue = stamp.time - repeats.front_time >= NOTABLE
                if is_data and not acknowledged and (seen or asked or overdue):
                    self.health.lost(stamp)
        repeats.advance(end, stamp.time)

    def update_health(self) -> None:
        health, peer = self.health, self.peer
        health.fresh = self.fresh
        # Until its last octets were acknowledged, TCP may have held back the next.
        health.unsent = max(self.fresh, Stamp(*peer.acked_at))
        health.delivered = peer.ack is not None and distance(peer.ack, self.next) >= 0

    def resume(self, stamp: Stamp, *, ending: bool = False) -> None:
        if on_resume := self.health.on_resume:
            self.batch.flush()
            self.update_health()
            self.peer.update_health()
            on_resume(stamp, ending)

    def conclude(self, until: float) -> None:
        self.update_health()
        self.health.until = until

    def note_if_repeated(self, position: int, size: int, stamp: Stamp) -> None:
        """The loss came after the capture point if the octets were seen, and before it if not."""
        end, ack = position + size, self.peer.ack
        if self.origin is None or position > self.next:
            return
        if position < self.next:
            arrived = ack is not None and 0 <= distance(ack, end) < NEAR
            if size == 1 or arrived:  # a keep-alive, a window probe or a needless copy
                return
            began = self.fresh
            asked_for = ack == position & MASK and end < self.next  # RFC 5681 section 3.2
        elif self.held and self.held[0].position > position:
            began, asked_for = Stamp(self.held[0].packet, self.held[0].time), False
        else:
            return
        if asked_for or stamp.time - began.time > AT_ONCE:
            self.stream.delays.retransmitted(began, stamp)

    def deliver(self, held: Held) -> None:
        stream, stamp = self.stream, Stamp(held.packet, held.time)
        seen, size = self.next - held.position, len(held.payload) + held.missing
        if seen < size and not self.ended & FIN:
            self.overtaken, self.flowing = False, not self.ended
            if stamp.time - self.fresh.time > QUIET:
                self.resume(stamp)
            if payload := held.payload[seen:]:
                stream.data(payload, stamp)
            if held.missing:
                stream.gap(size - seen - len(payload), stamp, snapped=True)
            self.next, self.fresh = held.position + size, max(self.fresh, stamp)
        # A FIN that lies behind what has been delivered is not of this connection.
        if flags := held.flags & ~self.ended & (RST if seen > size else FIN | RST):
            if stamp.time - self.fresh.time > QUIET:
                self.resume(stamp, ending=True)
            self.ended, self.flowing = self.ended | flags, False
            self.next += flags == FIN
            stream.end(stamp, reset=bool(flags & RST))
