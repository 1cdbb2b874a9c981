"""A queue that is emptied either by its owner's calls or by a handler."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.runtime import Runtime, Steps, now

T = TypeVar("T")

# How long a close waits for a handler. For ever would deadlock one that waits for the closer.
HANDLER_GRACE = 1.0


class Channel(Generic[T]):
    """A handler gets one item at a time, in order, and none after `seal`."""

    def __init__(self, runtime: Runtime, handler: Callable[[T], object] | None) -> None:
        self.runtime, self.monitor, self.handler = runtime, Monitor(), handler
        self.items: deque[T] = deque()
        self.sealed = False
        self._dispatched = False

    def put(self, item: T) -> None:
        with self.monitor.lock:
            self._add(item)
            self.monitor.changed()

    def _add(self, item: T) -> None:
        self.items.append(item)
        if self.handler and not (self._dispatched or self.sealed):
            self._dispatched = True
            self.runtime.dispatch(self)

    def pop(self) -> T:
        return self.items.popleft()

    def _handler_for(self, item: T) -> Callable[[T], object] | None:
        return self.handler

    def next_call(self) -> Callable[[], object] | None:
        with self.monitor.lock:
            while self.items and not self.sealed:
                if handler := self._handler_for(item := self.pop()):
                    return partial(handler, item)
            self._dispatched = False
            self.monitor.changed()
            return None

    def seal(self, *, drain: bool) -> Steps[None]:
        """Waits for a running handler, unless called from it; with `drain`, for all the items."""
        try:
            self.sealed = self.sealed or not drain
            self.monitor.changed()
            if self._dispatched and self.runtime.current_handler() is not self:
                yield (lambda: not self._dispatched), now() + HANDLER_GRACE
        finally:
            self.sealed = True
