"""Connection management by events, for those who pass `on_event`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from iwarp._endpoint.runtime.handler_queue import HandlerQueue
from iwarp._errors import Closed, Error, Rejected, Unreachable


class EventKind(StrEnum):
    """The kinds of `Event`."""

    REQUEST = "request"
    ESTABLISHED = "established"
    REJECTED = "rejected"
    UNREACHABLE = "unreachable"
    ERROR = "error"
    DISCONNECTED = "disconnected"


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """A step in a connection's life, as the `on_event` handler is told of it.

    A REQUEST event has a `request` to answer, and every other kind has a `connection`.
    `private_data`, `ird` and `ord` are what the peer sent during set-up. `error` says why a
    connection failed or ended.
    """

    kind: EventKind
    connection: Any = None
    request: Any = None  # in a REQUEST event, which has no connection yet
    private_data: bytes = b""
    ird: int | None = None
    ord: int | None = None
    error: Error | None = None


class EventChannel(HandlerQueue[Event]):
    """One connection's events. On the passive side it begins with the listener's REQUEST."""

    on_request: Callable[[Event], object] | None = None

    def _handler_for(self, item: Event) -> Callable[[Event], object] | None:
        return self.on_request if item.kind is EventKind.REQUEST else self.handler


def ending(connection: object, error: Error, *, established: bool) -> list[Event]:
    """A connection that was established always ends in DISCONNECTED, and no other does."""
    if established:
        kinds = [EventKind.ERROR] * (not isinstance(error, Closed)) + [EventKind.DISCONNECTED]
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
