"""A listener's requests, from their arrival until the application takes them."""

import socket
import sys
import warnings
from collections.abc import Awaitable, Mapping
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._arguments import integer
from iwarp._endpoint.cm.acceptor import Acceptor, Arrival
from iwarp._endpoint.cm.budget import SharedBudget
from iwarp._endpoint.cm.rejects import LingeringRejects
from iwarp._endpoint.cm.request import BaseRequest, ListenerShared, PendingRequest, pending_of
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queues.events import Event, EventKind
from iwarp._endpoint.runtime.background import Background
from iwarp._endpoint.runtime.endings import to_raise
from iwarp._endpoint.runtime.handler_queue import HANDLER_GRACE
from iwarp._endpoint.runtime.loop import READABLE, EventLoop, Steps, deadline_after, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp._errors import Closed, Error, ListenError, QueueFull, Timeout
from iwarp._mapper_answers import PortMapper
from iwarp.mpa._negotiation import make_request

R = TypeVar("R", bound=BaseRequest)

BACKLOG, MAX_CONNECTIONS, MAX_BUFFERED = 1024, 16384, 512 << 20


class ListenerSettings:
    """The arguments of `listen`, which are checked before a port is bound."""

    def __init__(
        self, backlog: int, max_connections: int, max_buffered: int, options: Mapping[str, Any]
    ) -> None:
        self.connections = Settings(options)
        make_request(self.connections.offer)  # it refuses private data that is too long
        self.backlog = integer("backlog", backlog, 1, 1 << 24)
        self.max_connections = integer("max_connections", max_connections, 1, 1 << 62)
        self.max_buffered = integer("max_buffered", max_buffered, 1, 1 << 62)


class Requests(Generic[R]):
    """All of a listener but what the application holds, which it may therefore drop."""

    def __init__(
        self, loop: EventLoop, settings: ListenerSettings, sock: socket.socket, kind: type[R]
    ) -> None:
        """Takes a listening socket, or a connected one, which gives one request."""
        self._request_type = kind
        self._loop, self.waitq, self._settings = loop, WaitQueue(), settings.connections
        self._single = not sockets.is_listening(sock)
        self._mapper = self._start_mapper(sock) if self._settings.port_mapper else None
        if self._settings.pcap:
            self._settings.pcap.begin()
        self._backlog, self._max_connections = settings.backlog, settings.max_connections
        limiter, rejects = log.RateLimiter(), LingeringRejects(loop, self.waitq)
        budget = SharedBudget(loop, settings.max_buffered)
        self._shared = ListenerShared(set(), limiter, rejects, budget)
        self._acceptor = Acceptor(
            loop, self.waitq, self._settings, self._backlog, limiter, self._arrived, self._failed
        )
        self._untaken: dict[PendingRequest, None] = {}  # oldest first
        self._taken: set[PendingRequest] = set()  # and not yet answered
        self._handling: set[object] = set()  # the channels whose REQUEST is with the handler
        self._unhandled = 0  # REQUEST events that wait for the handler, even if they have timed out
        self.closed = False
        self._end: Error | None = None  # why no more requests will come
        self.address = sockets.short(sock.getsockname())
        with self.waitq.lock:
            if self._single:
                self._acceptor.add(sock, sockets.peer_of(sock))
            else:
                self._acceptor.listen(sock)

    def _start_mapper(self, sock: socket.socket) -> PortMapper:
        if self._single or sock.family not in (socket.AF_INET, socket.AF_INET6):
            raise ValueError("port_mapper needs a listening TCP socket")
        try:
            mapper = PortMapper(sock)
        except ListenError:
            sockets.stop_listening(sock)
            raise

        def answer(events: int) -> None:
            with self.waitq.lock:
                mapper.answer()

        self._loop.watch(mapper.sock, READABLE, answer)
        return mapper

    def _arrived(self, arrival: Arrival) -> None:
        request = PendingRequest(
            self._loop, self.waitq, self._settings, arrival, self._shared, self._answered
        )
        if self._single:
            self._end = Closed("the listener's socket has given its one request")
        if max(len(self._untaken), self._unhandled) >= self._backlog:
            request.auto_reject(QueueFull(f"rejected, as {self._backlog} requests are waiting"))
            return
        if len(self._shared.present) > (most := self._max_connections):
            request.auto_reject(QueueFull(f"rejected, as max_connections is {most}"))
            return
        self._untaken[request] = None
        if channel := request.channel:
            channel.on_request = self._hand_over
            self._unhandled += 1
            shown, kind = self._request_type(request), EventKind.REQUEST
            data, ird, ord = shown.private_data, shown.ird, shown.ord
            channel.put(Event(kind=kind, request=shown, private_data=data, ird=ird, ord=ord))
        self.waitq.notify()

    def _failed(self, error: Error) -> None:
        if self._single:
            self._end = error
            self.waitq.notify()

    def _answered(self, request: PendingRequest) -> None:
        self._untaken.pop(request, None)
        self._taken.discard(request)

    def _take(self, request: PendingRequest) -> PendingRequest:
        del self._untaken[request]
        self._taken.add(request)
        return request

    def _hand_over(self, event: Event) -> object:
        assert event.request
        request = pending_of(event.request)
        with self.waitq.lock:
            self._unhandled -= 1
            if request not in self._untaken:  # it timed out, or the listener closed
                return None
            self._handling.add(channel := self._take(request).channel)
        assert self._settings.on_event
        with ExitStack() as guards:
            guards.callback(self._handled, channel)
            guards.enter_context(request.answering())
            result = self._settings.on_event(event)
            return _within(guards.pop_all(), result) if isinstance(result, Awaitable) else result

    def _handled(self, channel: object) -> None:
        with self.waitq.lock:
            self._handling.discard(channel)
            self.waitq.notify()

    def next_request(self, timeout: float | None) -> Steps[R]:
        if self._settings.on_event:
            raise ValueError("this listener's requests go to its on_event handler")
        deadline = deadline_after(timeout)
        if not (self._untaken or self._end):
            yield (lambda: self._untaken or self._end), deadline
        if self._untaken:
            return self._request_type(self._take(next(iter(self._untaken))))
        raise to_raise(self._end) if self._end else Timeout("no request came in time")

    def close(self) -> Steps[None]:
        self.closed, self._end = True, Closed("the listener is closed")
        self._acceptor.close()
        if mapper := self._mapper:
            self._mapper = None
            self._loop.watch(mapper.sock, 0, lambda events: None)
            mapper.close()
        failed = [request for request in self._taken if request.failed]
        for request in [*self._untaken, *failed]:
            request.auto_reject(Closed("the request was rejected, as its listener closed"))
        self.waitq.notify()
        own, rejects = {self._loop.current_handler()}, self._shared.rejects

        def settled() -> bool:
            return self._handling <= own and not rejects.lingering

        try:
            if not settled():
                yield settled, now() + HANDLER_GRACE
        finally:
            rejects.close()

    def drop(self) -> bool:
        """Nobody holds the listener any more. Returns whether that closes it."""
        if self.closed or self._end or self._settings.on_event or self.waitq.inherited:
            return False
        if self._loop.is_closed:
            self._close_in_background()
        else:
            self._loop.call_soon(self._close_in_background)
        return True

    def _close_in_background(self) -> None:
        with self.waitq.lock:
            Background(self._loop, self.waitq, self.close()).step()


class BaseListener(Generic[R]):
    _request_type: type[R]

    def __init__(self, loop: EventLoop, settings: ListenerSettings, sock: socket.socket) -> None:
        self._requests = Requests(loop, settings, sock, self._request_type)
        self._waitq = self._requests.waitq

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {show(self.address)}>"

    def __del__(self) -> None:
        if hasattr(self, "_waitq") and not sys.is_finalizing() and self._requests.drop():
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=2, source=self)

    @property
    def address(self) -> Address:
        """The host and port that the listener is bound to."""
        return self._requests.address

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._requests.closed


def is_inherited(listener: BaseListener[R]) -> bool:
    return listener._waitq.inherited


def check_not_inherited(listener: BaseListener[R]) -> None:
    listener._waitq.check_not_inherited()


async def _within(guards: ExitStack, handling: Awaitable[object]) -> None:
    with guards:
        await handling
