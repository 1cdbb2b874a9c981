"""A waiting caller drives its own socket, which saves a thread switch on each message.

The socket goes back to the service thread lazily, once no caller has waited on it for a while:
handing it over after each call would cost more than the message does.
"""

from collections.abc import Callable
from typing import TypeVar

from iwarp._blocking.waker import Waker, take_waker
from iwarp._endpoint.link import Link
from iwarp._endpoint.monitor import interrupted
from iwarp._endpoint.runtime import READABLE, Condition, now

T = TypeVar("T")

_LEASE = 0.002  # an unused socket goes back after one to two of these


class Driver:
    """Of the threads that wait on one connection, one leads: it polls and pumps for them all."""

    __slots__ = (
        "_awaited",
        "_busy_poll",
        "_checking",
        "_followers",
        "_leader",
        "_link",
        "_polled",
        "_seen",
        "_uses",
        "armed",
    )

    def __init__(self, link: Link, busy_poll: float) -> None:
        self._link, self._busy_poll = link, busy_poll
        self._leader: Waker | None = None
        self._followers: dict[Waker, None] = {}
        self._polled = 0
        self._uses = self._seen = 0
        self._checking = False
        # The driver waits on the link for its leader, who may also be polling for the wrong thing.
        self._awaited: Condition | None = None
        self.armed = False
        link.monitor.waiters[self] = self._must_wake

    def _must_wake(self) -> bool:
        return self._link.interest != self._polled or bool(self._awaited and self._awaited())

    def wake(self) -> None:
        if self._leader:
            self._leader.wake()
            self.armed = False

    def when(self, condition: Condition, then: Callable[[], T], deadline: float) -> T:
        """Waits on the connection for `condition` or the deadline, and calls `then` under its lock.

        From the socket's waking us to our return, every step adds to a message's latency.
        """
        link, monitor = self._link, self._link.monitor
        if monitor.held_here():
            raise interrupted()
        with monitor.lock:
            if condition():
                return then()
        waker, ready, slept = take_waker(), 0, False
        try:
            while True:
                with monitor.lock:
                    if slept and self._leader is waker:
                        self.armed = False
                        if ready:
                            link.pump(ready)
                    if condition() or (slept and now() >= deadline):
                        self._leave(waker)
                        return then()
                    fd, events = self._join(waker)
                    if self._leader is waker:
                        self._awaited = condition
                    else:
                        monitor.waiters[waker] = condition
                    waker.armed = slept = True
                ready = waker.sleep(deadline - now(), fd, events, self._busy_poll)
        except BaseException:
            self.leave(waker)
            raise
        finally:
            waker.in_use = False

    def drive(self, waker: Waker, timeout: float) -> None:
        """For a caller that waits on a queue: sleeps once, and pumps if the socket woke us.

        Call `leave` when the wait is over.
        """
        link = self._link
        with link.monitor.lock:
            fd, events = self._join(waker)
        ready = waker.sleep(timeout, fd, events, self._busy_poll)
        if self._leader is waker:
            self.armed = False
            if ready:
                with link.monitor.lock:
                    link.pump(ready)

    def _join(self, waker: Waker) -> tuple[int, int]:
        """Leads if nobody does, or else follows. Returns the descriptor and events to poll."""
        link = self._link
        if (leader := self._leader) and leader is not waker and leader.thread == waker.thread:
            # It has been interrupted by a signal, and we are the handler.
            self._followers[leader] = None
            if self._awaited:
                link.monitor.waiters[leader] = self._awaited
            self._leader = self._awaited = None
        if not self._leader and link.sock and waker.can_poll:
            self._leader = waker
            if not link.borrowed:
                link.borrow(True)
        if self._leader is not waker:
            self._followers[waker] = None
            return -1, 0
        self._uses += 1
        self._polled, self.armed = link.interest, True
        return (link.sock.fileno(), link.interest) if link.sock else (-1, 0)

    def leave(self, waker: Waker) -> None:
        with self._link.monitor.lock:
            self._leave(waker)

    def _leave(self, waker: Waker) -> None:
        if self._leader is waker:
            if not self._checking:
                self._check_later()
            self._leader = self._awaited = None  # last, so that an interrupted call can be repeated
            self.armed = False
        if followers := self._followers:
            followers.pop(waker, None)
            self._link.monitor.waiters.pop(waker, None)
            if followers and not self._leader:
                next(iter(followers)).wake()

    def poke(self, *, keep: bool) -> None:
        """Takes in what has come, for a caller that polls and so keeps the GIL from others."""
        link = self._link
        if link.monitor.held_here():
            return
        with link.monitor.lock:
            if keep:
                self._uses += 1
                if not self._checking:
                    self._check_later()
                    link.borrow(True)
            link.pump(READABLE)

    def _check_later(self) -> None:
        self._seen = self._uses
        self._link.runtime.call_later(_LEASE, self._check)
        self._checking = True

    def _check(self) -> None:
        if self._uses != self._seen:
            self._check_later()
            return
        with self._link.monitor.lock:
            self._checking = False  # a leader in a long wait costs nothing, and `leave` resumes it
            if not self._leader:
                self._link.borrow(False)
