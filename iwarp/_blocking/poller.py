"""A waiting caller polls its own socket, which saves a thread switch on each message.

The socket goes back to the service thread lazily, once no caller has waited on it for a while:
handing it over after each call would cost more than the message does.
"""

from iwarp._blocking.waker import Waker
from iwarp._endpoint.runtime.loop import READABLE, now
from iwarp._endpoint.transport.transport import Transport

_LEASE = 0.002  # an unused socket goes back after one to two of these


class CallerPoller:
    """Of the threads that wait on one connection, one leads: it polls for them all."""

    __slots__ = (
        "_busy_poll",
        "_checking",
        "_followers",
        "_leader",
        "_polled",
        "_seen",
        "_transport",
        "_uses",
        "armed",
    )

    def __init__(self, transport: Transport, busy_poll: float) -> None:
        self._transport, self._busy_poll = transport, busy_poll
        self._leader: Waker | None = None
        self._followers: dict[Waker, None] = {}
        self._polled = 0
        self._uses = self._seen = 0
        self._checking = False
        # It waits on the transport for its leader, who may be polling for the wrong events.
        self.armed = False
        transport.waitq.waiters[self] = self._must_wake

    def _must_wake(self) -> bool:
        return self._transport.interest != self._polled

    def wake(self) -> None:
        if self._leader:
            self._leader.wake()
            self.armed = False

    def sleep(self, waker: Waker, timeout: float) -> None:
        """Sleeps once, and makes progress if the socket woke us.

        Call `leave` when the wait is over.
        """
        transport = self._transport
        with transport.waitq.lock:
            fd, events = self._join(waker)
            in_c = self._leader is waker and transport.fast.lent
        if in_c:
            transport.fast.native.wait(waker.fileno(), now() + timeout)
            waker.armed = False
            with transport.waitq.lock:
                transport.progress()
            return
        ready = waker.sleep(timeout, fd, events, self._busy_poll)
        if self._leader is waker:
            self.armed = False
            if ready:
                with transport.waitq.lock:
                    transport.progress(ready)

    def _join(self, waker: Waker) -> tuple[int, int]:
        """Leads if nobody does, or else follows. Returns the descriptor and events to poll."""
        transport = self._transport
        if (leader := self._leader) and leader is not waker and leader.thread == waker.thread:
            # It has been interrupted by a signal, and we are the handler.
            self._followers[leader] = None
            self._leader = None
        if not self._leader and transport.sock and waker.can_poll:
            self._leader = waker
        if self._leader is not waker:
            self._followers[waker] = None
            return -1, 0
        if transport.fast.lent:  # which has a lease of its own, and wakes the leader itself
            return -1, 0
        if not transport.polled_by_caller:
            transport.set_polled_by_caller(True)
        self._uses += 1
        self._polled, self.armed = transport.interest, True
        return (transport.sock.fileno(), transport.interest) if transport.sock else (-1, 0)

    def leave(self, waker: Waker) -> None:
        with self._transport.waitq.lock:
            if self._leader is waker:
                if self._transport.polled_by_caller and not self._checking:
                    self._check_later()
                self._leader = None  # last, so that an interrupted call can be repeated
                self.armed = False
            if followers := self._followers:
                followers.pop(waker, None)
                if followers and not self._leader:
                    next(iter(followers)).wake()

    def poll_once(self, *, keep: bool) -> None:
        """Takes in what has come, for a caller that polls and so keeps the GIL from others."""
        transport = self._transport
        if transport.waitq.is_reentrant_call():
            return
        with transport.waitq.lock:
            if keep and transport.fast.lent:
                transport.fast.native.wait(-1, 0)
            elif keep:
                self._uses += 1
                if not self._checking:
                    self._check_later()
                    transport.set_polled_by_caller(True)
            transport.progress(READABLE)

    def wait_briefly(self, deadline: float) -> None:
        """A quicker way to wait than `sleep`, for what is about to come."""
        transport = self._transport
        if transport.fast.lent and not transport.waitq.is_reentrant_call():
            transport.fast.native.wait(-1, deadline)
            with transport.waitq.lock:
                transport.progress()

    @property
    def can_hand_back(self) -> bool:
        return self._transport.fast.lent

    def hand_back(self) -> None:
        """Ends the fast path's lease now, since the caller has turned to other connections."""
        if self._transport.fast.lent:
            self._transport.fast.native.wait(-1, -1)

    def _check_later(self) -> None:
        self._seen = self._uses
        self._transport.loop.call_later(_LEASE, self._check)
        self._checking = True

    def _check(self) -> None:
        if self._uses != self._seen:
            self._check_later()
            return
        with self._transport.waitq.lock:
            self._checking = False  # a leader in a long wait costs nothing, and `leave` resumes it
            if not self._leader:
                self._transport.set_polled_by_caller(False)
