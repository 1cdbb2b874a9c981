"""Every TCP connection in a capture, within bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterator

from iwarp.capture._mpa.exchange import Exchange
from iwarp.capture._net.paths import Segment
from iwarp.capture._observer import Observer
from iwarp.capture._records import Stamp
from iwarp.capture._tcp.extent import Extent, reverse
from iwarp.capture._tcp.flow import Flow
from iwarp.capture._tcp.half import Half
from iwarp.capture._tcp.header import ACK, FIN, MASK, RST, SYN
from iwarp.capture._tcp.health import QUIET
from iwarp.capture._tcp.window import Batch

MAX_FLOWS = 8192
MAX_BUFFERED = 32 << 20

_KINDS = FIN | SYN | RST | ACK
_new_tuple = tuple.__new__  # a named tuple's own constructor takes twice as long
_AFTER_RESET = 2.0  # seconds for which segments that were under way may still appear
_SWEEP_PACKETS, _SWEEP_OCTETS = 256, 4 << 20


class Reassembler:
    """Calls `observe` for each connection that proves to be iWARP, and feeds what that returns.

    `prompt` hands FPDUs on as soon as they are whole, which is slower than a batch at a time.
    """

    def __init__(self, observe: Callable[[Exchange], Observer], *, prompt: bool) -> None:
        self._observe = observe
        self._batch = Batch(prompt=prompt)
        self._halves: dict[bytes, Half[Flow]] = {}
        self._flows: dict[Flow, bytes] = {}  # oldest first
        self._next_sweep = self._unswept = 0
        self.impatient = False  # with no SYN, begin at once, though earlier segments may yet come
        self.evicted = 0  # iWARP connections that were dropped while open
        self.ports: Counter[int] = Counter()  # every connection, by the lower of its two

    def add(self, segment: Segment, packet: int, time: float) -> None:
        key, seq, ack, flags, window, payload, missing = segment
        if packet >= self._next_sweep:
            self._sweep(Stamp(packet, time))
        half = self._halves.get(key)
        if half is not None and flags & _KINDS == ACK and window and half.open and not missing:
            # The usual cases: a bare ACK, or the octets that are due, with nothing to wait for.
            flow = half.flow
            if not (flow.held or flow.finished):
                if time - flow.last_time > flow.silence:
                    flow.note_silence(half, Stamp(packet, time))
                flow.last_time = time
                if not payload:
                    if ack == half.ack:
                        half.take_bare_ack(ack, window, packet, time)
                    else:  # as that call would, which takes longer than all of this
                        half.ack, half.acked_at, half.window = ack, (packet, time), window
                    return
                due = half.next
                if (
                    seq == due & MASK
                    and half.flowing
                    and (ack == half.settled or not half.peer.owes(ack))
                ):
                    stamp = _new_tuple(Stamp, (packet, time))
                    if time - half.fresh.time > QUIET:
                        half.resume(stamp)
                    half.next = due + len(payload)
                    half.ack = half.settled = ack
                    half.fresh = stamp
                    half.window = window
                    half.health.segments += 1
                    half.stream.data(payload, stamp)
                    return
        if not half or half.flow.is_new(half, seq, flags, len(payload)):
            if not (payload or missing or flags & (SYN | FIN | RST)):
                return
            half = self._open(key, packet, time)
        if not half.flow.finished:
            stamp = Stamp(packet, time)
            if time - half.flow.last_time > half.flow.silence:
                half.flow.note_silence(half, stamp)
            half.flow.last_time = time
            if flags & _KINDS == ACK and not (payload or missing):
                half.take_bare_ack(ack, window, packet, time)
            half.advertise(window, flags, stamp)
            half.flow.add(half, seq, ack, flags, payload, missing, stamp)
            self._unswept += len(payload)
            if self._unswept > _SWEEP_OCTETS:
                self._next_sweep = 0

    def finish(self, now: float = 0.0) -> Iterator[None]:
        """Pauses after each connection, so that what they held does not all pile up at once."""
        self._batch.flush()
        for flow in self._flows:
            flow.finish(now)
            yield

    def _open(self, key: bytes, packet: int, time: float) -> Half[Flow]:
        if old := self._halves.get(key):
            self._forget(old.flow, packet)
        elif len(self._flows) >= MAX_FLOWS:
            self._evict(packet)
        extent = Extent(key, packet)
        exchange = Exchange(extent, self._observe, self._batch)
        flow = Flow(exchange, self._batch, time, impatient=self.impatient)
        self.ports[min(extent.ports)] += 1
        self._flows[flow] = key
        self._halves[reverse(key)], self._halves[key] = reversed(flow.halves)
        return flow.halves[0]

    def _forget(self, flow: Flow, packet: int) -> None:
        flow.finish()
        flow.exchange.extent.stop = packet
        key = self._flows.pop(flow)
        del self._halves[key]
        self._halves.pop(reverse(key), None)

    def _evict(self, packet: int) -> None:
        """Makes room for many: other traffic goes first, and of each kind the longest idle."""

        def worth(flow: Flow) -> tuple[bool, float]:
            return flow.exchange.is_iwarp and not flow.finished, flow.last_time

        self._batch.flush()
        ranked = sorted(self._flows, key=worth)
        for flow in ranked[: MAX_FLOWS // 8]:
            self.evicted += worth(flow)[0]
            self._forget(flow, packet)

    def _sweep(self, now: Stamp) -> None:
        self._next_sweep, self._unswept = now.packet + max(_SWEEP_PACKETS, len(self._flows)), 0
        sizes: dict[Flow, int] = {}
        for flow in self._flows:
            if flow.finished:
                continue
            flow.hurry(now)
            if now.time - flow.last_time > _AFTER_RESET and flow.reset:
                flow.finish()
            elif size := flow.held + flow.exchange.buffered:
                sizes[flow] = size
        excess = sum(sizes.values()) - MAX_BUFFERED
        for flow in sorted(sizes, key=sizes.__getitem__, reverse=True) if excess > 0 else ():
            flow.release()
            excess -= sizes[flow] - flow.exchange.buffered
            if excess > 0 and flow.exchange.buffered:
                excess -= flow.exchange.buffered
                for stream in flow.exchange.streams:
                    stream.shed()
            if excess <= 0:
                return
