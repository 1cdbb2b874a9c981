"""A relayed connection's two sockets, and the loop that moves octets between them."""

import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._mapper_query import SILENCE
from iwarp.mpa._startup import REPLY_KEY
from iwarp.testing._relay import dialer
from iwarp.testing._relay.conversation import OTHER, Conversation
from iwarp.testing._relay.dialer import Route, Stopped
from iwarp.testing._relay.faults import Side

LIMIT = 256 * 1024  # with this much held for one side, the other side is not read

_READ_SIZE = 64 * 1024
_RESET_TIMEOUT = 1.0  # for a side to take more of what came before a reset
_TICK, _SHORT_TICK = 0.2, 0.002  # a socket has no event for some things, which are polled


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
        # Until the responder is seen to speak MPA: its address, all that it was sent, and when.
        self._named: Any = None
        self._request, self._silent_at = b"", inf

    def run(
        self, sock: socket.socket, peer: Address, responder: socket.socket | None = None
    ) -> None:
        """Relays until both sides have ended. What is still open on the way out is reset."""
        try:
            if responder:
                self._named = self._route.target
                self._add("responder", responder, self._route.target)
            self._add("initiator", sock, peer)
            with suppress(Stopped), selectors.DefaultSelector() as self._selector:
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
        if monotonic() >= self._silent_at:
            self._move(is_silent=True)
        for leg in self._open_legs():
            self._write(leg)
        now, wait = monotonic(), self._watch()
        if not self._open_legs():
            return False
        if (deadline := self._deadline()) <= now:
            return False
        wait = min(wait, deadline - now, self._silent_at - now)
        for key, events in self._selector.select(None if wait == inf else min(wait, 3600)):
            if not key.data:
                return False
            if events & selectors.EVENT_READ:
                self._read(key.data)
        return True

    def _connect(self) -> bool:
        try:
            sock, address = dialer.connect(self._route)
        except OSError as error:
            self._say_unreached(error)
            return False
        if sockets.short(address)[1] == self._route.target[1]:
            self._named = address
        self._add("responder", sock, sockets.short(address))
        return True

    def _say_unreached(self, error: OSError) -> None:
        why = sockets.reason(error)
        self._conversation.say("error", f"cannot connect to {show(self._route.target)}: {why}")

    def _move(self, *, is_silent: bool = False) -> bool:
        """What has the port gave no MPA Reply. Returns whether the port mapper knows another."""
        named, self._named, self._silent_at = self._named, None, inf
        leg = self._legs["responder"]
        if not (named and self._conversation.is_followed) or leg.outbox.end:
            return False
        silent = leg.sock if is_silent else None
        try:
            mapped = dialer.connect_mapped(self._route, leg.sock.family, named, silent=silent)
        except OSError as error:
            self._say_unreached(error)
            return False
        if not mapped:
            if silent and sockets.has_input(silent):  # which may yet be no Reply
                self._named = named
            return False
        unsent = self._request + leg.record
        self._close(leg, sockets.reset)
        self._add("responder", mapped[0], sockets.short(mapped[1]))
        self._legs["responder"].record = memoryview(unsent)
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
            data, was_reset = leg.sock.recv(_READ_SIZE), False
        except BlockingIOError:
            return
        except OSError:
            data, was_reset = b"", True
        if leg.side == "responder" and self._named:
            is_mpa = data and REPLY_KEY.startswith(data[: len(REPLY_KEY)])
            if not is_mpa and self._move():
                return
            self._named, self._silent_at = None, inf
        if was_reset:
            self._lose(leg)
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
                count = leg.sock.send(record, sockets.SEND_FLAGS)
                leg.record, self._progress = record[count:], monotonic()
                if leg.side == "responder" and self._named and self._conversation.is_followed:
                    self._request += record[:count]
                    self._silent_at = self._progress + SILENCE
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
