"""A waiting caller drives its own socket, which saves a thread switch on each message.

The socket goes back to the service thread lazily, once no caller has waited on it for a while:
handing it over after each call would cost more than the message does.
"""

from iwarp._blocking.waker import Waker
from iwarp._endpoint.link import Link
from iwarp._endpoint.runtime import READABLE

_LEASE = 0.002  # an unused socket goes back after one to two of these


class Driver:
    """Of the threads that wait on one connection, one leads: it polls and pumps for them all."""

    __slots__ = (
        "_checking",
        "_followers",
        "_leader",
        "_link",
        "_polled",
        "_seen",
        "_uses",
        "armed",
    )

    def __init__(self, link: Link) -> None:
        self._link = link
        self._leader: Waker | None = None
        self._followers: dict[Waker, None] = {}
        self._polled = 0
        self._uses = self._seen = 0
        self._checking = False
        # The driver waits on the link too, to wake the leader if it polls for the wrong thing.
        self.armed = False
        link.monitor.waiters[self] = self._is_stale

    def _is_stale(self) -> bool:
        return self._link.interest != self._polled

    def wake(self) -> None:
        if self._leader:
            self._leader.wake()

    def drive(self, waker: Waker, timeout: float) -> None:
        """Sleeps once, and pumps if the socket woke us. Call `leave` when the wait is over."""
        link, fd, events = self._link, -1, 0
        with link.monitor.lock:
            # A leader in our own thread has been interrupted by a signal, and we are the handler.
            vacant = self._leader is None or self._leader.thread == waker.thread
            if vacant and link.sock and waker.can_poll:
                self._leader = waker
                link.borrow(True)
            if self._leader is not waker:
                self._followers[waker] = None
            elif link.sock:
                fd, events = link.sock.fileno(), link.interest
                self._polled, self.armed = events, True
        ready = waker.sleep(timeout, fd, events)
        if self._leader is waker:
            self.armed = False
            self._uses += 1
            if ready:
                with link.monitor.lock:
                    link.pump(ready)

    def leave(self, waker: Waker) -> None:
        with self._link.monitor.lock:
            if self._followers:
                self._followers.pop(waker, None)
            if self._leader is waker:
                self._leader, self.armed = None, False
                if not self._checking:
                    self._check_later()
            if self._followers and not self._leader:
                next(iter(self._followers)).wake()

    def poke(self, *, keep: bool) -> None:
        """Takes in what has come, for a caller that polls and so keeps the GIL from others."""
        link = self._link
        if link.monitor.held_here():
            return
        with link.monitor.lock:
            if keep:
                self._uses += 1
                if not self._checking:
                    link.borrow(True)
                    self._check_later()
            link.pump(READABLE)

    def _check_later(self) -> None:
        self._checking, self._seen = True, self._uses
        self._link.runtime.call_later(_LEASE, self._check)

    def _check(self) -> None:
        if self._uses != self._seen:
            self._check_later()
            return
        with self._link.monitor.lock:
            self._checking = False  # a leader in a long wait costs nothing, and `leave` resumes it
            if not self._leader:
                self._link.borrow(False)
