"""A queue that is emptied either by its owner's calls or by a handler."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from iwarp._endpoint.runtime.loop import EventLoop, Steps, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue

T = TypeVar("T")

# How long a close waits for a handler. For ever would deadlock one that waits for the closer.
HANDLER_GRACE = 1.0


class HandlerQueue(Generic[T]):
    """A handler gets one item at a time, in order, and none after `seal`."""

    def __init__(self, loop: EventLoop, handler: Callable[[T], object] | None) -> None:
        self.loop, self.waitq, self.handler = loop, WaitQueue(), handler
        self.items: deque[T] = deque()
        self.sealed = False
        self._dispatched = False

    def put(self, item: T) -> None:
        with self.waitq.lock:
            self._add(item)
            self.waitq.notify()

    def _add(self, *items: T) -> None:
        self.items.extend(items)
        if items and self.handler and not (self._dispatched or self.sealed):
            self._dispatched = True
            self.loop.dispatch(self)

    def pop(self) -> T:
        return self.items.popleft()

    def _handler_for(self, item: T) -> Callable[[T], object] | None:
        return self.handler

    def next_call(self) -> Callable[[], object] | None:
        with self.waitq.lock:
            while self.items and not self.sealed:
                if handler := self._handler_for(item := self.pop()):
                    return partial(handler, item)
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
