"""A queue that is emptied either by its owner's calls or by a handler."""

from collections.abc import Callable

from iwarp._endpoint.runtime.loop import EventLoop, Steps, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue

# How long a close waits for a handler. For ever would deadlock one that waits for the closer.
HANDLER_GRACE = 1.0


class HandlerQueue:
    """A handler gets one item at a time, in order, and none after `seal`."""

    def __init__(self, loop: EventLoop) -> None:
        self.loop, self.waitq = loop, WaitQueue()
        self.sealed = self._dispatched = False

    def _take_call(self) -> Callable[[], object] | None:
        """Takes the oldest item, and returns its handler's call; or None if there is no item."""
        raise NotImplementedError

    def _dispatch(self) -> None:
        if not (self._dispatched or self.sealed):
            self._dispatched = True
            self.loop.dispatch(self)

    def next_call(self) -> Callable[[], object] | None:
        with self.waitq.lock:
            if not self.sealed and (call := self._take_call()):
                return call
            self._dispatched = False
            self.waitq.notify()
            return None

    def seal(self, *, drain: bool) -> Steps[None]:
        """Waits for a running handler, unless called from it; with `drain`, for all the items."""
        try:
            self.sealed = self.sealed or not drain
            self.waitq.notify()
            if self._dispatched and self.loop.current_handler() is not self:
                yield (lambda: not self._dispatched), now() + HANDLER_GRACE
        finally:
            self.sealed = True
