"""One TCP connection, put back in order.

Each direction is ordered by its sequence numbers. The two are ordered against each other by
their acknowledgments: a segment waits for the octets that its sender had already received. So an
answer never comes before its question, however the capture has shuffled them.
"""

import heapq
from typing import NamedTuple

from iwarp.capture._mpa.exchange import Exchange
from iwarp.capture._mpa.stream import Stream
from iwarp.capture._records import Stamp

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
MASK = 0xFFFFFFFF

MAX_HELD = 16 << 20
_OVERHEAD = 256  # what a held segment costs beside its payload
_WINDOW = 1 << 30  # the most that TCP allows (RFC 7323 section 2.3)
NEAR = 1 << 24  # a number further ahead than this belongs to some other connection

# Missing octets are waited for until this many packets and this many seconds have passed. Those
# that the receiver has acknowledged will not be sent again, so only the capture can be late.
_PATIENCE_PACKETS = 64
_PATIENCE_ACKNOWLEDGED, _PATIENCE_LOST = 1.0, 120.0
# Seconds within which a packet is taken for a mirror's copy, or for one that was overtaken.
_AT_ONCE = 0.003


def distance(seq: int, base: int) -> int:
    return (seq - base + (1 << 31) & MASK) - (1 << 31)


class _Held(NamedTuple):
    position: int
    packet: int
    time: float
    ack: int | None
    flags: int
    payload: bytes
    missing: int


class Half:
    """One direction. A position is a sequence number that does not wrap."""

    __slots__ = (
        "ack",
        "ended",
        "flow",
        "flowing",
        "fresh",
        "held",
        "next",
        "open",
        "origin",
        "overtaken",
        "peer",
        "settled",
        "stray",
        "stream",
    )
    peer: "Half"

    def __init__(self, flow: "Flow", stream: Stream) -> None:
        self.flow, self.stream = flow, stream
        self.origin: int | None = None  # the position of the first octet, once that is settled
        self.next = -1  # the position that is due
        self.ack: int | None = None  # the last that it sent
        self.settled = -1  # the last that had nothing to wait for
        self.flowing = False  # it has begun, and has neither ended nor been overtaken
        self.held: list[_Held] = []  # a heap
        self.stray: int | None = None  # the position of the last segment beyond any window
        self.ended = 0  # FIN, RST or both
        self.overtaken = False  # its octets are no longer waited for, until more of them come
        self.open = False  # it has advertised a window, and the last was not zero
        self.fresh = Stamp(0, 0.0)  # of its last new octets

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

    def advertise(self, window: int, stamp: Stamp) -> None:
        """Only a change counts, since tools that make up TCP headers may leave every window 0."""
        if self.open != bool(window):
            self.open, delays = bool(window), self.peer.stream.delays
            (delays.window_opened if window else delays.window_closed)(stamp)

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
        if asked_for or stamp.time - began.time > _AT_ONCE:
            self.stream.delays.retransmitted(began, stamp)

    def deliver(self, held: _Held) -> None:
        stream, stamp = self.stream, Stamp(held.packet, held.time)
        seen, size = self.next - held.position, len(held.payload) + held.missing
        if seen < size and not self.ended & FIN:
            self.overtaken, self.flowing = False, not self.ended
            if payload := held.payload[seen:]:
                stream.data(payload, stamp)
            if held.missing:
                stream.gap(size - seen - len(payload), stamp, snapped=True)
            self.next, self.fresh = held.position + size, max(self.fresh, stamp)
        # A FIN that lies behind what has been delivered is not of this connection.
        if flags := held.flags & ~self.ended & (RST if seen > size else FIN | RST):
            self.ended, self.flowing = self.ended | flags, False
            self.next += flags == FIN
            stream.end(stamp, reset=bool(flags & RST))


class Flow:
    __slots__ = ("exchange", "finished", "halves", "held", "last_time")

    def __init__(self, exchange: Exchange, *, impatient: bool) -> None:
        self.exchange = exchange
        one, other = self.halves = [Half(self, stream) for stream in exchange.streams]
        one.peer, other.peer = other, one
        one.overtaken = other.overtaken = impatient
        self.held = 0  # octets
        self.last_time = 0.0
        self.finished = False

    @property
    def reset(self) -> bool:
        return any(half.ended & RST for half in self.halves)

    def is_new(self, half: Half, seq: int, flags: int, size: int) -> bool:
        """Whether a segment is of a later connection between the same ports."""
        if not flags & SYN:
            over = size and self.finished and half.origin is not None
            return bool(over and not (half.origin or 0) <= half.position(seq) <= half.next)
        if half.origin is not None:
            over = (self.finished or self.reset) and not flags & ACK
            return over or half.position(seq + 1) != half.origin
        if half.held:
            return not 0 <= half.held[0].position - half.position(seq + 1) < NEAR
        return self.finished

    def add(
        self, half: Half, seq: int, ack: int, flags: int, payload: bytes, missing: int, stamp: Stamp
    ) -> None:
        if flags & ACK:
            half.ack = ack
        if flags & SYN:
            seq += 1
            self.exchange.opened(half.stream, active=not flags & ACK)
            if half.origin is None:
                half.begin(half.position(seq), at_syn=True)
        elif half.origin is None and half.overtaken and (payload or missing):
            half.begin(half.position(seq), at_syn=False)
        position = half.position(seq)
        ahead = 0 if half.origin is None else position - half.next
        if flags & RST:  # its payload is a diagnostic, and its number may be anything
            position, payload, missing = position if ahead < NEAR else half.next, b"", 0
        elif ahead < -_WINDOW:
            position += MASK + 1
        if payload or missing or flags & (FIN | RST):
            held = _Held(position, *stamp, ack if flags & ACK else None, flags, payload, missing)
            if abs(ahead) > _WINDOW and not flags & RST:
                self._take_stray(half, held)
            else:
                if payload or missing:
                    half.note_if_repeated(position, len(payload) + missing, stamp)
                self._hold(half, held)
        self._drain()
        self.hurry(stamp)
        if half.ended & half.peer.ended & FIN:
            self.finish()

    def _hold(self, half: Half, held: _Held) -> None:
        heapq.heappush(half.held, held)
        self.held += len(held.payload) + _OVERHEAD

    def _take_stray(self, half: Half, held: _Held) -> None:
        """One segment beyond any window is noise. Two mean that the capture dropped that much."""
        last, half.stray = half.stray, held.position
        if last is not None and 0 < held.position - last < NEAR:
            self._hold(half, held)
            self.release()

    def hurry(self, now: Stamp) -> None:
        """Gives up on what has been awaited for too long."""
        while self.held > MAX_HELD or (self.held and self._overdue(now)):
            self._force()

    def release(self) -> None:
        while self.held:
            self._force()

    def finish(self) -> None:
        if not self.finished:
            self.finished = True
            self.release()
            for half in self.halves:
                if half.owes(half.peer.ack):
                    half.stream.overtaken()
            self.exchange.finish()

    def _waiting(self) -> list[Half]:
        """The directions that hold something, the one whose turn came first leading."""
        one, other = self.halves
        if one.held and other.held:
            return [one, other] if one.held[0].packet < other.held[0].packet else [other, one]
        return [one] if one.held else [other] if other.held else []

    def _drain(self) -> None:
        while self.held:
            for half in self._waiting():
                head = half.held[0]
                due = half.origin is not None and head.position <= half.next
                if due and not half.peer.owes(head.ack):
                    self._pop(half)
                    break
            else:
                return

    def _pop(self, half: Half) -> None:
        held = heapq.heappop(half.held)
        self.held -= len(held.payload) + _OVERHEAD
        half.deliver(held)

    def _overdue(self, now: Stamp) -> bool:
        half = self._waiting()[0]
        head, ack = half.held[0], half.peer.ack
        lost = half.origin is not None and head.position > half.next
        lost = lost and (ack is None or distance(ack, half.next) <= 0)
        patience = _PATIENCE_LOST if lost else _PATIENCE_ACKNOWLEDGED
        return now.packet - head.packet > _PATIENCE_PACKETS and now.time - head.time > patience

    def _force(self) -> None:
        waiting = self._waiting()
        if unbegun := [half for half in waiting if half.origin is None]:
            for half in unbegun:
                half.begin(half.held[0].position, at_syn=False)
        elif holed := [half for half in waiting if half.held[0].position > half.next]:
            half, head = holed[0], holed[0].held[0]
            if not half.ended & FIN:
                stamp = Stamp(head.packet, head.time)
                half.stream.gap(head.position - half.next, stamp, snapped=False)
            half.next = head.position
        else:
            late = waiting[0].peer
            late.overtaken, late.flowing = True, False
            late.stream.overtaken()
        self._drain()
