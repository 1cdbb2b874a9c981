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
from iwarp.capture._tcp.delays import NOTABLE
from iwarp.capture._tcp.health import AT_ONCE, QUIET, Repeats, Silence
from iwarp.capture._tcp.window import Batch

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
        "acked_at",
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
            if abs(start - self.next) > _WINDOW:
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

    def _free_since(self) -> Stamp:
        """Until its last octets were acknowledged, TCP may have held back the next."""
        return max(self.fresh, Stamp(*self.peer.acked_at))

    def resume(self, stamp: Stamp) -> None:
        if on_resume := self.health.on_resume:
            self.flow.batch.flush()
            on_resume(self._free_since(), stamp)

    def conclude(self, until: float) -> None:
        health, ack = self.health, self.peer.ack
        health.unsent, health.until = self._free_since(), until
        health.delivered = ack is not None and distance(ack, self.next) >= 0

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

    def deliver(self, held: _Held) -> None:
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
                self.resume(stamp)
            self.ended, self.flowing = self.ended | flags, False
            self.next += flags == FIN
            stream.end(stamp, reset=bool(flags & RST))


class Flow:
    __slots__ = (
        "_syn_time",
        "batch",
        "exchange",
        "finished",
        "halves",
        "held",
        "last_time",
        "silence",
    )

    def __init__(self, exchange: Exchange, batch: Batch, time: float, *, impatient: bool) -> None:
        self.exchange, self.batch = exchange, batch
        one, other = self.halves = [Half(self, stream) for stream in exchange.streams]
        one.peer, other.peer = other, one
        one.overtaken = other.overtaken = impatient
        self.held = 0  # octets
        self.last_time = time
        self.silence = 0.0  # the longest, in seconds
        self._syn_time: float | None = None  # until the handshake is over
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
        length = len(payload) + missing + bool(flags & (SYN | FIN))
        self._time_handshake(half, flags, stamp.time)
        if flags & ACK:
            half.ack = ack
        if length and not flags & RST:
            half.count(seq, length, flags, stamp)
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

    def note_silence(self, half: Half, now: Stamp) -> None:
        """Takes a packet that comes after a longer silence than any before."""
        if not self.reset:
            self.silence = now.time - self.last_time
            half.health.silence = Silence(self.silence, now)

    def _time_handshake(self, half: Half, flags: int, time: float) -> None:
        if flags & (SYN | ACK) == SYN:
            self._syn_time = time
        elif self._syn_time is not None and not flags & SYN:
            half.repeats.round_trip = half.peer.repeats.round_trip = time - self._syn_time
            self._syn_time = None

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

    def finish(self, now: float = 0.0) -> None:
        """`now` is the time at which the capture ends, if that is why."""
        if not self.finished:
            self.finished = True
            self.release()
            ended = any(half.ended for half in self.halves)
            for half in self.halves:
                half.conclude(self.last_time if ended else max(self.last_time, now))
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
