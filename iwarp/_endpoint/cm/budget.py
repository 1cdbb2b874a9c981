"""The memory that a listener's connections share, for Sends that are unfinished or unread.

While it is spent, an engine that holds some of it stops reading. That alone could deadlock, with
all of it in messages that can never come whole. So one connection at a time may overdraw, until
its message is whole; and peers that have stopped inside a message are ended, to make room.
"""

import threading

import iwarp._sockets as sockets
from iwarp._endpoint.engine.queues import Budget
from iwarp._endpoint.runtime.loop import EventLoop, now
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import ConnectionLost
from iwarp.rdmap._headers import Opcode

STOPPED = 5.0  # a peer that has sent nothing for so long inside a message has stopped
LONGEST_OVERDRAFT = 60.0  # or one peer could hold all others up by sending slowly
_INTERVAL, _SEARCH_INTERVAL = 0.01, 0.5


class SharedBudget:
    def __init__(self, loop: EventLoop, limit: int) -> None:
        self.budget, self._loop, self._limit = Budget(limit), loop, limit
        self._lock = threading.Lock()  # for the next five; the rest is the event loop's alone
        self._members: set[Transport] = set()
        self._starved: set[Transport] = set()
        self._is_checking = False
        self._overdrawn: tuple[Transport, int] | None = None  # who, and in which Send
        self._waiting_since = 0.0  # when others began to wait for that one
        self._last_heard: dict[Transport, tuple[int, float]] = {}
        self._next_search = 0.0

    def join(self, member: Transport) -> None:
        with self._lock:
            self._members.add(member)

    def leave(self, member: Transport) -> None:
        with self._lock:
            self._members.discard(member)
            if self._overdrawn and self._overdrawn[0] is member:
                self._overdrawn = None

    def on_starved(self, member: Transport) -> None:
        with self._lock:
            self._starved.add(member)
            if not self._is_checking:
                self._loop.call_later(_INTERVAL, self._check)
                self._is_checking, self._waiting_since = True, now()

    def _check(self) -> None:
        with self._lock:
            waiting = self._starved & self._members
            self._starved = {each for each in waiting if each.engine.starved}
            starved, self._is_checking = list(self._starved), bool(self._starved)
        for member in waiting.difference(starved):
            member.attend()  # any call on its engine may have seen the room, and told nobody
        if not starved:
            self._last_heard.clear()
            return
        self._loop.call_later(_INTERVAL, self._check)
        if self.budget.left > 0:
            for member in starved:
                member.on_ready(0)
            return
        self._lend(starved)
        if now() >= self._next_search:
            self._next_search = now() + _SEARCH_INTERVAL
            self._end_the_stopped()

    def _lend(self, starved: list[Transport]) -> None:
        if overdrawn := self._overdrawn:
            member, sends = overdrawn
            if member.engine.arriving and _sends_received(member) == sends:
                if now() - self._waiting_since > LONGEST_OVERDRAFT:
                    self._end(member, f"has kept others waiting for {LONGEST_OVERDRAFT:g} s")
                return
        # A Send that is then left unread adds to the debt, so past a point, only those go on
        # that a `recv` is waiting for.
        debt = -self.budget.left
        stuck = [each for each in starved if not each.engine.unread]
        wanted = [each for each in stuck if each.receivers]
        if able := wanted or [each for each in stuck if debt < each.resources.max_message]:
            member = max(able, key=lambda each: each.engine.arriving)
            loan = member, _sends_received(member)
            with self._lock:
                self._overdrawn, self._waiting_since = loan, now()
            member.engine.overdraw()
            member.attend()

    def _end_the_stopped(self) -> None:
        with self._lock:
            inside = [each for each in self._members if each.engine.arriving]
        before, self._last_heard = self._last_heard, {}
        moment = now()  # one for all, or a smaller one's time could run out just before a larger's
        for member in sorted(inside, key=lambda each: each.engine.arriving, reverse=True):
            if member.engine.paused and _has_input(member):  # the silence is our own doing
                continue
            octets = member.engine.counters(sent=False).octets
            heard, since = before.get(member, (None, 0.0))
            if heard != octets:
                since = moment
            self._last_heard[member] = octets, since
            if moment - since >= STOPPED and self.budget.left <= 0:
                self._end(member, f"has sent nothing for {STOPPED:g} s")

    def _end(self, member: Transport, why: str) -> None:
        text = (
            f"the peer {why} in the middle of a Send,"
            f" and the listener's max_buffered of {self._limit} octets is used up"
        )
        with member.waitq.lock:
            member.fail(ConnectionLost(text))


def _has_input(member: Transport) -> bool:
    with member.waitq.lock:
        return bool(member.sock and sockets.has_input(member.sock))


def _sends_received(member: Transport) -> int:
    return sum(member.engine.counters(sent=False).messages[Opcode.SEND : Opcode.TERMINATE])
