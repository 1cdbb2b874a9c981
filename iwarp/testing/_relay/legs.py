"""A relayed connection's two sockets, and the loop that moves octets between them."""

import errno
import os
import selectors
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from time import monotonic

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._pcap.writer import Recording
from iwarp.testing._relay.conversation import OTHER, Conversation
from iwarp.testing._relay.faults import Side

LIMIT = 256 * 1024  # with this much held for one side, the other side is not read

_READ_SIZE = 64 * 1024
_RESET_TIMEOUT = 1.0  # for a side to take more of what came before a reset
_TICK, _SHORT_TICK = 0.2, 0.002  # a socket has no event for some things, which are polled
_UNDER_WAY = 0, errno.EINPROGRESS, errno.EWOULDBLOCK


@dataclass(frozen=True)
class Route:
    """What all of a relay's connections share."""

    target: Address
    resolved: Sequence[sockets.AddressInfo]
    timeout: float
    pcap: Recording | None
    stop: socket.socket  # readable once the relay closes


class _Leg:
    def __init__(self, side: Side, sock: socket.socket, conversation: Conversation) -> None:
        sockets.prepare(sock)
        self.side, self.sock = side, sock
        self.incoming = conversation.of[side]
        self.outbox = conversation.of[OTHER[side]].outbox
        self.record = memoryview(b"")  # the rest of what is being written
        self.reading = self.writing = True
        self.was_reset = False
        self.watched = 0  # the events that the selector has for it

    @property
    def has_room(self) -> bool:
        return self.incoming.outbox.size + len(self.incoming.pending) < LIMIT


class Legs:
    def __init__(self, conversation: Conversation, route: Route) -> None:
        self._conversation, self._route = conversation, route
        self._legs: dict[Side, _Leg] = {}
        self._progress = monotonic()  # when a side last took something

    def run(
        self, sock: socket.socket, peer: Address, responder: socket.socket | None = None
    ) -> None:
        """Relays until both sides have ended. What is still open on the way out is reset."""
        try:
            if responder:
                self._add("responder", responder, self._route.target)
            self._add("initiator", sock, peer)
            with selectors.DefaultSelector() as self._selector:
                self._selector.register(self._route.stop, selectors.EVENT_READ)
                while self._turn():
                    pass
            for leg in self._legs.values():
                if leg.was_reset and leg.reading:  # the other side took too little to get there
                    self._conversation.ended(leg.side, monotonic(), reset=True)
        finally:
            for each in (sock, *(leg.sock for leg in self._legs.values())):
                sockets.reset(each)

    def _add(self, side: Side, sock: socket.socket, peer: Address) -> None:
        if self._route.pcap:
            sock = self._route.pcap.tap(sock, peer, initiator=side == "responder")
        self._legs[side] = _Leg(side, sock, self._conversation)

    def _open_legs(self) -> list[_Leg]:
        return [leg for leg in self._legs.values() if leg.sock.fileno() >= 0]

    def _turn(self) -> bool:
        """Writes, waits and reads once. Returns whether there is more to do."""
        if "responder" not in self._legs:
            if self._conversation.needs_responder:
                return self._connect()
            if not self._legs["initiator"].reading:
                self._conversation.of["responder"].outbox.abandon()
        for leg in self._open_legs():
            self._write(leg)
        now, wait = monotonic(), self._watch()
        if not self._open_legs():
            return False
        if (deadline := self._deadline()) <= now:
            return False
        wait = min(wait, deadline - now)
        for key, events in self._selector.select(None if wait == inf else min(wait, 3600)):
            if not key.data:
                return False
            if events & selectors.EVENT_READ:
                self._read(key.data)
        return True

    def _connect(self) -> bool:
        why = ""
        for family, kind, protocol, _, address in self._route.resolved:
            try:
                with socket.socket(family, kind, protocol) as attempt:
                    if not self._reach(attempt, address):
                        return False
                    sock = socket.socket(fileno=attempt.detach())
            except OSError as error:
                why = why or sockets.reason(error)
            else:
                self._add("responder", sock, sockets.short(address))
                return True
        self._conversation.say("error", f"cannot connect to {show(self._route.target)}: {why}")
        return False

    def _reach(self, sock: socket.socket, address: Address) -> bool:
        """Connects, unless the relay is closed first."""
        sock.setblocking(False)
        if (code := sock.connect_ex(address)) in _UNDER_WAY:
            with selectors.DefaultSelector() as selector:
                selector.register(self._route.stop, selectors.EVENT_READ)
                selector.register(sock, selectors.EVENT_WRITE)
                ready = [key.fileobj for key, _ in selector.select(min(self._route.timeout, 1e6))]
            if self._route.stop in ready:
                return False
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if ready else errno.ETIMEDOUT
        if code:
            raise OSError(code, os.strerror(code))
        return True

    def _watch(self) -> float:
        """Tells the selector what to wait for, and returns how long it may wait."""
        now, wait = monotonic(), inf
        for leg in self._open_legs():
            is_read, outbox = leg.reading and leg.has_room, leg.outbox
            reads, writes = selectors.EVENT_READ * is_read, selectors.EVENT_WRITE * bool(leg.record)
            self._select(leg, reads | writes)
            if not is_read:
                wait = min(wait, _TICK)  # to notice a reset
            if leg.record:
                continue
            if outbox or outbox.paused_until > now:
                wait = min(wait, max(outbox.paused_until - now, 0))
            elif outbox.end == "reset" or (outbox.end and leg.writing):
                wait = min(wait, _SHORT_TICK)
        return wait

    def _select(self, leg: _Leg, events: int) -> None:
        if events != leg.watched:
            if leg.watched:
                self._selector.unregister(leg.sock)
            if events:
                self._selector.register(leg.sock, events, leg)
            leg.watched = events

    def _deadline(self) -> float:
        """Once the connection is being ended, a side that does nothing is not waited for."""
        legs, limit = self._legs.values(), inf
        if any(leg.was_reset or leg.outbox.end == "reset" for leg in legs):
            limit = _RESET_TIMEOUT
        elif self._conversation.is_cut_off:
            limit = self._route.timeout
        pauses = [leg.outbox.paused_until for leg in legs if not leg.outbox.is_stalled]
        return max(self._progress, *pauses, 0) + limit

    def _read(self, leg: _Leg) -> None:
        try:
            data = leg.sock.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            self._lose(leg)
            data = b""
        now = monotonic()
        if not (leg.incoming.outbox.end and data):  # what is only discarded is no progress
            self._progress = now
        if data:
            self._conversation.feed(leg.side, data, now)
        else:
            leg.reading = False
            self._conversation.ended(leg.side, now, reset=leg.was_reset)

    def _lose(self, leg: _Leg) -> None:
        """What the side sent before its reset is still read, and goes ahead of the reset."""
        self._progress = monotonic()
        leg.was_reset, leg.writing, leg.record = True, False, memoryview(b"")
        leg.outbox.abandon()
        if leg.incoming.outbox.is_stalled:
            leg.incoming.outbox.end = "reset"

    def _write(self, leg: _Leg) -> None:
        outbox = leg.outbox
        # A stall for good ends when its receiver gives up, or the connection would never end.
        if outbox.is_stalled and (outbox.end == "reset" or not leg.reading):
            outbox.abandon()
        try:
            if leg.writing and not (leg.reading and leg.has_room):
                leg.sock.send(b"", sockets.SEND_FLAGS)  # raises if the side has reset
            mss = sockets.emss(leg.sock) if outbox else 0
            while record := leg.record or memoryview(outbox.take(monotonic(), mss)):
                leg.record = record
                leg.record = record[leg.sock.send(record, sockets.SEND_FLAGS) :]
                self._progress = monotonic()
        except BlockingIOError:
            return
        except OSError:
            self._lose(leg)
            if not leg.reading:
                self._conversation.ended(leg.side, self._progress, reset=True)
        if not outbox and outbox.paused_until <= monotonic():
            self._pass_end(leg)

    def _pass_end(self, leg: _Leg) -> None:
        if leg.outbox.end == "reset" and not leg.was_reset:
            if not sockets.unacknowledged(leg.sock):  # which a reset would discard
                self._close(leg, sockets.reset)
            return
        if leg.outbox.end and leg.writing:
            leg.writing = False
            with suppress(OSError):  # the next read tells how it ended
                leg.sock.shutdown(socket.SHUT_WR)
        if not (leg.reading or leg.writing):
            self._close(leg, type(leg.sock).close)

    def _close(self, leg: _Leg, close: Callable[[socket.socket], None]) -> None:
        self._select(leg, 0)
        leg.reading = leg.writing = False
        close(leg.sock)
