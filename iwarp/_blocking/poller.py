"""A waiting caller serves its own socket, which saves a thread switch on each message."""

from iwarp._blocking.waker import Waker
from iwarp._endpoint.runtime.loop import now
from iwarp._endpoint.transport.transport import Transport


class CallerPoller:
    """Of the threads that wait on one connection, one leads: it serves the socket for them all."""

    __slots__ = ("_followers", "_leader", "_transport")

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._leader: Waker | None = None
        self._followers: dict[Waker, None] = {}

    def sleep(self, waker: Waker, deadline: float) -> None:
        """Sleeps once. Call `leave` when the wait is over."""
        transport = self._transport
        with transport.waitq.lock:
            leads = self._join(waker)
        if leads:
            transport.engine.wait(waker, deadline)
            waker.armed = False
            transport.attend()
        else:
            waker.sleep(deadline - now())

    def _join(self, waker: Waker) -> bool:
        transport, leader = self._transport, self._leader
        if leader and leader is not waker and leader.thread == waker.thread:
            # It has been interrupted by a signal, and we are the handler.
            self._followers[leader] = None
            self._leader = None
        if not (transport.stream and transport.sock and waker.can_poll):
            self._followers[waker] = None
            return False
        self._leader = self._leader or waker
        if self._leader is not waker:
            self._followers[waker] = None
        return self._leader is waker

    def leave(self, waker: Waker) -> None:
        """If it is interrupted, it can be called again."""
        with self._transport.waitq.lock:
            if self._leader is waker:
                self._leader = None
            if followers := self._followers:
                followers.pop(waker, None)
                if followers and not self._leader:
                    next(iter(followers)).wake()

    def recover(self) -> None:
        """A leader that has been interrupted may have left news that others are waiting for."""
        self._transport.loop.call_soon(self._transport.attend)
