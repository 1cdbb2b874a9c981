"""A listener's requests, from their arrival until the application takes them."""

import copy
import socket
from collections.abc import Awaitable, Mapping
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

from iwarp._addresses import Address, show
from iwarp._arguments import integer
from iwarp._endpoint import log, sockets
from iwarp._endpoint.arrivals import Arrival, Arrivals
from iwarp._endpoint.channel import HANDLER_GRACE
from iwarp._endpoint.events import Event, EventKind, Mailbox
from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.options import Settings
from iwarp._endpoint.rejected import Rejects
from iwarp._endpoint.request import BaseRequest, Clientele
from iwarp._endpoint.runtime import Runtime, Steps, deadline_after, now
from iwarp._errors import Closed, Error, QueueFull, Timeout
from iwarp.mpa._negotiation import make_request

R = TypeVar("R", bound=BaseRequest)

BACKLOG, MAX_CONNECTIONS = 1024, 16384


class BaseListener(Generic[R]):
    _request_type: type[R]

    def __init__(
        self, runtime: Runtime, backlog: int, max_connections: int, options: Mapping[str, Any]
    ) -> None:
        self._runtime, self._monitor, self._settings = runtime, Monitor(), Settings(options)
        make_request(self._settings.offer)  # private data that is too long is an error at the call
        self._backlog = integer("backlog", backlog, 1, 1 << 24)
        self._max_connections = integer("max_connections", max_connections, 1, 1 << 62)
        self._clientele = Clientele(
            set(), warnings := log.Ration(), Rejects(runtime, self._monitor)
        )
        self._arrivals = Arrivals(
            runtime,
            self._monitor,
            self._settings,
            self._backlog,
            warnings,
            self._arrived,
            self._failed,
        )
        self._untaken: dict[R, None] = {}  # oldest first
        self._taken: set[BaseRequest] = set()  # and not yet answered
        self._handling: set[object] = set()  # the mailboxes whose REQUEST is with the handler
        self._unhandled = 0  # REQUEST events that wait for the handler, even if they have timed out
        self._single = self._closed = False
        self._end: Error | None = None  # why no more requests will come

    def _open(self, sock: socket.socket) -> None:
        """Takes a listening socket, or a connected one, which gives one request."""
        self._single = not sockets.is_listening(sock)
        self._address = sockets.short(sock.getsockname())
        with self._monitor.lock:
            if self._single:
                self._arrivals.add(sock, sockets.peer_of(sock))
            else:
                self._arrivals.listen(sock)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {show(self._address)}>"

    @property
    def address(self) -> Address:
        """The host and port that it is bound to."""
        return self._address

    @property
    def closed(self) -> bool:
        return self._closed

    def _arrived(self, arrival: Arrival) -> None:
        request = self._request_type(
            self._runtime, self._monitor, self._settings, arrival, self._clientele, self._answered
        )
        if self._single:
            self._end = Closed("the listener's socket has given its one request")
        if max(len(self._untaken), self._unhandled) >= self._backlog:
            request._turn_away(QueueFull(f"rejected, as {self._backlog} requests are waiting"))
            return
        if len(self._clientele.present) > (most := self._max_connections):
            request._turn_away(QueueFull(f"rejected, as max_connections is {most}"))
            return
        self._untaken[request] = None
        if self._settings.on_event:
            request._mailbox = mailbox = Mailbox(self._runtime, self._settings.on_event)
            mailbox.on_request = self._hand_over
            self._unhandled += 1
            data, ird, ord = request.private_data, request.ird, request.ord
            kind = EventKind.REQUEST
            mailbox.put(Event(kind=kind, request=request, private_data=data, ird=ird, ord=ord))
        self._monitor.changed()

    def _failed(self, error: Error) -> None:
        if self._single:
            self._end = error
            self._monitor.changed()

    def _answered(self, request: Any) -> None:
        self._untaken.pop(request, None)
        self._taken.discard(request)

    def _take(self, request: R) -> R:
        del self._untaken[request]
        self._taken.add(request)
        return request

    def _hand_over(self, event: Event) -> object:
        with self._monitor.lock:
            self._unhandled -= 1
            if event.request not in self._untaken:  # it timed out, or the listener closed
                return None
            self._handling.add(mailbox := self._take(event.request)._mailbox)
        assert self._settings.on_event
        with ExitStack() as guards:
            guards.callback(self._handled, mailbox)
            guards.enter_context(event.request._answering())
            result = self._settings.on_event(event)
            return _within(guards.pop_all(), result) if isinstance(result, Awaitable) else result

    def _handled(self, mailbox: object) -> None:
        with self._monitor.lock:
            self._handling.discard(mailbox)
            self._monitor.changed()

    def _next_request(self, timeout: float | None) -> Steps[R]:
        if self._settings.on_event:
            raise ValueError("this listener's requests go to its on_event handler")
        deadline = deadline_after(timeout)
        if not (self._untaken or self._end):
            yield (lambda: self._untaken or self._end), deadline
        if self._untaken:
            return self._take(next(iter(self._untaken)))
        raise copy.copy(self._end) if self._end else Timeout("no request came in time")

    def _close(self) -> Steps[None]:
        self._closed, self._end = True, Closed("the listener is closed")
        self._arrivals.close()
        failed = [request for request in self._taken if request._failed]
        unanswered: list[BaseRequest] = [*self._untaken, *failed]
        for request in unanswered:
            request._turn_away(Closed("the request was rejected, as its listener closed"))
        self._monitor.changed()
        own, rejects = {self._runtime.current_handler()}, self._clientele.rejects

        def settled() -> bool:
            return self._handling <= own and not rejects.lingering

        try:
            if not settled():
                yield settled, now() + HANDLER_GRACE
        finally:
            rejects.close()


async def _within(guards: ExitStack, handling: Awaitable[object]) -> None:
    with guards:
        await handling
