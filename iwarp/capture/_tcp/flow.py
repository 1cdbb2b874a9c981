"""One TCP connection, put back in order.

Each direction is ordered by its sequence numbers. The two are ordered against each other by
their acknowledgments: a segment waits for the octets that its sender had already received. So an
answer never comes before its question, however the capture has shuffled them.
"""

import heapq

from iwarp.capture._mpa.exchange import Exchange
from iwarp.capture._records import Stamp
from iwarp.capture._tcp.half import Half, Held
from iwarp.capture._tcp.header import ACK, FIN, MASK, MAX_WINDOW, NEAR, RST, SYN, distance
from iwarp.capture._tcp.health import Silence
from iwarp.capture._tcp.window import Batch

MAX_HELD = 16 << 20
_OVERHEAD = 256  # what a held segment costs beside its payload

# Missing octets are waited for until this many packets and this many seconds have passed. Those
# that the receiver has acknowledged will not be sent again, so only the capture can be late.
_PATIENCE_PACKETS = 64
_PATIENCE_ACKNOWLEDGED, _PATIENCE_LOST = 1.0, 120.0

_Half = Half["Flow"]


class Flow:
    __slots__ = ("_syn_time", "exchange", "finished", "halves", "held", "last_time", "silence")

    def __init__(self, exchange: Exchange, batch: Batch, time: float, *, impatient: bool) -> None:
        self.exchange = exchange
        one, other = self.halves = [Half(self, stream, batch) for stream in exchange.streams]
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

    def is_new(self, half: _Half, seq: int, flags: int, size: int) -> bool:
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
        self,
        half: _Half,
        seq: int,
        ack: int,
        flags: int,
        payload: bytes,
        missing: int,
        stamp: Stamp,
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
        elif ahead < -MAX_WINDOW:
            position += MASK + 1
        if payload or missing or flags & (FIN | RST):
            held = Held(position, *stamp, ack if flags & ACK else None, flags, payload, missing)
            if abs(ahead) > MAX_WINDOW and not flags & RST:
                self._take_stray(half, held)
            else:
                if payload or missing:
                    half.note_if_repeated(position, len(payload) + missing, stamp)
                self._hold(half, held)
        self._drain()
        self.hurry(stamp)
        if half.ended & half.peer.ended & FIN:
            self.finish()

    def note_silence(self, half: _Half, now: Stamp) -> None:
        """Takes a packet that comes after a longer silence than any before."""
        if not self.reset:
            self.silence = now.time - self.last_time
            half.health.silence = Silence(self.silence, now)

    def _time_handshake(self, half: _Half, flags: int, time: float) -> None:
        if flags & (SYN | ACK) == SYN:
            self._syn_time = time
        elif self._syn_time is not None and not flags & SYN:
            half.repeats.round_trip = half.peer.repeats.round_trip = time - self._syn_time
            self._syn_time = None

    def _hold(self, half: _Half, held: Held) -> None:
        heapq.heappush(half.held, held)
        self.held += len(held.payload) + _OVERHEAD

    def _take_stray(self, half: _Half, held: Held) -> None:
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

    def _waiting(self) -> list[_Half]:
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

    def _pop(self, half: _Half) -> None:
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
