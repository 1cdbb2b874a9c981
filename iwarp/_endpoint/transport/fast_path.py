"""The transport's side of the fast path: when the state is lent to C, and what C gives back."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import iwarp._sockets as sockets
from iwarp._endpoint.queues.inbox import Inbox, Message
from iwarp._endpoint.runtime.loop import EventLoop
from iwarp.accel._backend import FAST_PATH, native
from iwarp.rdmap import Receive
from iwarp.rdmap._entries import (
    ARRIVING,
    INVALIDATES,
    ORDERED,
    SOLICITS,
    UNDER_WAY,
    UNREAD,
    Entry,
    catch_up,
    entry_of,
    receive_of,
    work_of,
)
from iwarp.rdmap._handover import END_OF_STREAM, Handover, Terms
from iwarp.rdmap._stream import Stream
from iwarp.rdmap._work import SendWork

if TYPE_CHECKING:
    _Native = native.FastPath

ENABLED = FAST_PATH

BLOCKED, MISSED, _HAS_UNREAD, _EACH_QUIET = 1, 2, 4, 8  # the status that `progress` returns

# Lending and reclaiming cost as much as Python's work for a few FPDUs. So where the fast path has
# carried fewer than this, the next chances to lend are passed over: twice as many each time.
_WORTHWHILE, _MOST_SKIPPED = 16, 64


_new = tuple.__new__  # a NamedTuple's own constructor takes three times as long


class Leftovers(NamedTuple):
    """What the fast path met and left to Python."""

    unread: bytes
    eof: bool
    read_error: OSError | None
    send_error: OSError | None


def _error(code: int) -> OSError | None:
    return OSError(code, os.strerror(code)) if code > 0 else None


class FastPath:
    """Its methods need the connection's lock. Those of `native` do not."""

    __slots__ = (
        "_busy_poll",
        "_events",
        "_fd",
        "_handover",
        "_inbox",
        "_loop",
        "_protocol",
        "_receives",
        "_returned",
        "_since",
        "_skip",
        "_skipped",
        "fpdus",
        "has_unread",
        "lends",
        "lent",
        "native",
        "reads",
        "served",
        "wanted",
    )
    native: "_Native"  # these two from when it is first lent
    _handover: Handover

    def __init__(
        self,
        protocol: Stream,
        loop: EventLoop,
        inbox: Inbox | None,
        receives: object,
        busy_poll: float,
    ) -> None:
        self._protocol, self._loop, self._inbox, self._receives = protocol, loop, inbox, receives
        self._busy_poll = int(min(busy_poll, 1e9) * 1e6)
        # `on_events` also takes the entries of posted work, and counts of unsignalled work.
        self._events: Any = protocol.events
        self.lent = False
        self.reads = False  # it is lent, and ORD allows Reads
        self.served = False  # it is lent, and the progress thread watches the socket
        self.has_unread = False  # it had an unread Send when it was last asked
        self.lends = 0  # how often it has been lent
        self.wanted = 0  # how many callers wait in Python for a Send
        self.fpdus = 0  # how many it had sent and received when it was last reclaimed
        self._returned: list[Entry] = []  # they are kept until they are dealt with, for Ctrl-C
        self._since = self._skip = self._skipped = 0
        self._fd = -1

    def lend(
        self, sock: socket.socket, on_news: Callable[[], None], *, eagerly: bool = False
    ) -> None:
        """Lends the state if it can, and unless `eagerly`, if that is likely to pay."""
        # A subclass may want to see every octet, as the one for `pcap=` does.
        if not (ENABLED and sockets.LINUX and type(sock) is socket.socket):
            return
        if (report_fd := self._loop.report_fd) is None:
            return
        if self._skip and not eagerly:
            self._skip -= 1
            return
        inbox, handover = self._inbox, self._protocol.handover()
        if (
            not handover
            or (inbox and (inbox.full or inbox.is_filling_loan))
            or (fd := sock.fileno()) < 0
        ):
            return
        if (entries := handover.entries()) is None:
            self._skip = min(len(handover.queue.waiting), _MOST_SKIPPED)  # it was no quick look
            return
        if self._fd < 0:
            self.native = native.FastPath()
        self._fd, self._handover, self.lent = fd, handover, True
        self.served = report_fd >= 0
        self.lends += 1
        self._loop.delegate(fd, on_news)
        limits = (inbox.max_message, inbox.max_unread, inbox.held) if inbox else (0, 0, 0)
        state = handover.pack(Terms(report_fd, self._busy_poll, *limits, self.wanted))
        self._since, self.reads = handover.fpdus, bool(handover.queue.ord)
        self.native.lend(fd, self._receives, *state, entries)
        handover.forget()
        if inbox:
            inbox.forget_arriving()

    def entries(self, works: Sequence[SendWork | Entry], report: bool) -> list[Entry] | None:
        """New work as the fast path takes it, unless there is some that it does not."""
        entries = []
        for work in works:
            entry = entry_of(work, ORDERED * report) if isinstance(work, SendWork) else work
            if entry is None:
                return None
            entries.append(entry)
        return entries

    def progress(self, read: int, new: Sequence[Entry]) -> int:
        """Reads once if told to, sends what it can, and turns what is done into events."""
        returned, held = self._returned, self._inbox.held if self._inbox else 0
        status = self.native.progress(returned, read, new, held, self.wanted)
        self.has_unread = status & _HAS_UNREAD > 0
        if status >= _EACH_QUIET:
            self._events.append(status // _EACH_QUIET)
        if returned:
            self._collect()
        return status

    def _collect(self) -> None:
        """Passes on the entries that are done, and the unread Sends."""
        returned, events = self._returned, self._events
        while returned and len(entry := returned[0]) > 3 and entry[8] <= UNREAD:
            context, flags, opcode = entry[:3]
            if flags & UNDER_WAY and INVALIDATES[opcode]:
                self._protocol.invalidated(entry[5])
            if type(context) is tuple:
                del returned[0]
                events.append(entry)
                continue
            work = self._receive_of(entry) if flags & UNDER_WAY else work_of(entry)
            catch_up(work, entry)
            del returned[0]
            if self._inbox and isinstance(work, Receive):
                self._inbox.add(work)
            elif flags & (ORDERED | UNDER_WAY):
                events.append(work)

    def _receive_of(self, entry: Entry) -> Receive:
        return self._inbox.take(lending=False) if self._inbox else receive_of(entry)

    def message(self, entry: Entry) -> Message:
        """An unread Send that `native.take` has given. This needs no lock."""
        opcode, invalidated = entry[2], None
        if INVALIDATES[opcode]:
            self._protocol.invalidated(invalidated := entry[5])
        return _new(Message, (entry[3], SOLICITS[opcode], invalidated, None))

    def length(self, entry: Entry) -> int:
        """As `message`, for a Send that is in the caller's buffer."""
        if INVALIDATES[entry[2]]:
            self._protocol.invalidated(entry[5])
        length: int = entry[9]
        return length

    def end_loan(self, view: memoryview) -> None:
        if self._fd >= 0:
            self.native.take(-1, view)

    def update_counters(self) -> None:
        if self.lent:
            self._handover.count(self.native.numbers())

    def reclaim(self) -> Leftovers:
        """Gives the state back to the protocol. If it is interrupted, it can be called again."""
        returned, handover, unread, errors = self._returned, self._handover, b"", (0, 0)
        self.native.reclaim(returned)
        self._collect()
        if returned:
            *entries, (numbers, unread, unsent) = returned
            errors, arriving = handover.unpack(numbers), None
            if entries and entries[-1][8] == ARRIVING:
                catch_up(arriving := self._receive_of(entries[-1]), entries[-1])
            handover.restore(entries, arriving, unsent)
        self._loop.delegate(self._fd, None)
        self.lent = self.reads = self.served = self.has_unread = False
        returned.clear()
        carried = handover.fpdus - self._since
        self.fpdus += carried
        self._skip = self._skipped if carried < _WORTHWHILE else 0
        self._skipped = min(2 * self._skip or 1, _MOST_SKIPPED) if carried < _WORTHWHILE else 0
        return Leftovers(unread, errors[0] == END_OF_STREAM, *map(_error, errors))
