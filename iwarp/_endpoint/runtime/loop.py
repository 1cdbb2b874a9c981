"""What the shared code needs from a front end.

A call that may wait is a generator. It yields a condition and a deadline, and is resumed when
the one holds or the other has passed. It always runs under its owner's lock. To cancel it, the
front end closes it, so its `finally` clauses leave the connection consistent.
"""

import selectors
import socket
import time
from collections.abc import Callable, Generator
from math import inf
from typing import Protocol, TypeAlias, TypeVar

from iwarp._arguments import seconds
from iwarp._sockets import Resolution

T = TypeVar("T")
Condition: TypeAlias = Callable[[], object]
Steps: TypeAlias = Generator[tuple[Condition, float], None, T]

READABLE, WRITABLE = selectors.EVENT_READ, selectors.EVENT_WRITE

now = time.monotonic


def deadline_after(timeout: float | None) -> float:
    return inf if timeout is None else now() + seconds("timeout", timeout)


class Ready:
    """A condition for which a socket must be watched too. Whoever runs the steps does that."""

    __slots__ = ("events", "is_met", "otherwise", "sock")

    def __init__(self, sock: socket.socket, events: int, otherwise: Condition) -> None:
        self.sock, self.events, self.otherwise = sock, events, otherwise
        self.is_met = False

    def __call__(self) -> object:
        return self.is_met or self.otherwise()


class Timer(Protocol):
    def cancel(self) -> None: ...


class HandlerSource(Protocol):
    """Items for a handler."""

    def next_call(self) -> Callable[[], object] | None:
        """The handler's next call, once its last has returned; or None, which ends the turn."""


class EventLoop(Protocol):
    """An event loop: asyncio's, or the service thread. Its clock is `now`."""

    def watch(self, sock: socket.socket, events: int, callback: Callable[[int], None]) -> None:
        """Calls back whenever any of `events` is ready. With none, forgets the socket."""

    @property
    def is_running(self) -> bool: ...
    @property
    def is_closed(self) -> bool: ...

    def has_progress_thread(self) -> bool:
        """Whether the C engine's own thread is there to serve this loop's connections."""

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Any thread may call this at any moment, even in a finalizer."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer: ...

    def resolve(self, host: str, port: int, callback: Callable[[Resolution], None]) -> None: ...

    def dispatch(self, source: HandlerSource) -> None:
        """Soon makes the calls one after another, where they cannot hold up the loop."""

    def current_handler(self) -> HandlerSource | None:
        """Whose handler the caller is in."""
