"""Connection management by events, for those who pass `on_event`."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Generic

from iwarp._endpoint.runtime.front_ends import ConnectionT, RequestT
from iwarp._endpoint.runtime.handler_queue import HandlerQueue
from iwarp._endpoint.runtime.loop import EventLoop
from iwarp._errors import Closed, Error, Rejected, Unreachable


class EventKind(StrEnum):
    """The kinds of `Event`."""

    REQUEST = "request"
    ESTABLISHED = "established"
    REJECTED = "rejected"
    UNREACHABLE = "unreachable"
    RECEIVE_WANTED = "receive_wanted"
    ERROR = "error"
    DISCONNECTED = "disconnected"


@dataclass(frozen=True, slots=True, kw_only=True)
class Event(Generic[ConnectionT, RequestT]):
    """A step in a connection's life, as the `on_event` handler is told of it.

    A REQUEST event has a `request` to answer, and every other kind has a `connection`.
    `private_data`, `ird` and `ord` are what the peer sent during set-up. `error` says why a
    connection failed or ended.
    """

    kind: EventKind
    connection: ConnectionT | None = None
    request: RequestT | None = None  # in a REQUEST event, which has no connection yet
    private_data: bytes = b""
    ird: int | None = None
    ord: int | None = None
    error: Error | None = None


class EventChannel(HandlerQueue):
    """One connection's events. On the passive side it begins with the listener's REQUEST."""

    def __init__(self, loop: EventLoop, handler: Callable[[Event], object]) -> None:
        super().__init__(loop)
        self.handler = self.on_request = handler
        self._events: deque[Event] = deque()

    def put(self, event: Event) -> None:
        with self.waitq.lock:
            self._events.append(event)
            self._dispatch()

    def _take_call(self) -> Callable[[], object] | None:
        if not self._events:
            return None
        event = self._events.popleft()
        return partial(self.on_request if event.kind is EventKind.REQUEST else self.handler, event)


def ending(connection: object, error: Error, *, established: bool) -> list[Event]:
    """A connection that was established always ends in DISCONNECTED, and no other does."""
    if established:
        kinds = [EventKind.DISCONNECTED]
        if not isinstance(error, Closed):
            kinds.insert(0, EventKind.ERROR)
        return [Event(kind=kind, connection=connection, error=error) for kind in kinds]
    if isinstance(error, Rejected):
        return [
            Event(
                kind=EventKind.REJECTED,
                connection=connection,
                private_data=error.private_data,
                ird=error.ird,
                ord=error.ord,
                error=error,
            )
        ]
    kind = EventKind.UNREACHABLE if isinstance(error, Unreachable) else EventKind.ERROR
    return [Event(kind=kind, connection=connection, error=error)]
