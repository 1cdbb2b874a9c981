"""A server that runs a handler for each connection, on a thread of its own."""

import inspect
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from typing import Self, Unpack

import iwarp._log as log
from iwarp._addresses import Address, show
from iwarp._blocking.connection import Connection
from iwarp._blocking.handlers import check_handler
from iwarp._blocking.listener import Listener, Request, listen
from iwarp._endpoint.cm.listener import (
    BACKLOG,
    MAX_BUFFERED,
    MAX_CONNECTIONS,
    check_not_inherited,
    is_inherited,
)
from iwarp._endpoint.cm.request import accepted_by, let_in
from iwarp._endpoint.connection import (
    SETTLING,
    SETTLING_POLL,
    is_answering,
    log_failure,
    mark_cut,
    mark_served,
)
from iwarp._endpoint.options import Options
from iwarp._endpoint.queues.events import Event
from iwarp._endpoint.runtime.loop import deadline_after, now
from iwarp._errors import Error
from iwarp._locks import RLock

Handler = Callable[[Connection], object]
OnEvent = Callable[[Event], object]


def _disconnect_when_settled(connections: Iterable[Connection]) -> None:
    deadline = now() + SETTLING
    for conn in connections:
        while (answering := is_answering(conn)) and now() < deadline:
            time.sleep(SETTLING_POLL)
        if not answering:
            conn.disconnect()


class Server:
    """A listener that runs a handler for each client. `iwarp.serve` makes one."""

    def __init__(
        self,
        start_listening: Callable[[OnEvent | None], Listener],
        handler: Handler,
        on_event: OnEvent | None,
    ) -> None:
        self._handler, self._on_event = handler, on_event
        self._lock = RLock()  # a signal handler may close the server
        self._serving: dict[threading.Thread, Connection] = {}
        self._closers: set[threading.Thread] = set()  # handlers that have called `close`
        self._warnings = log.RateLimiter()
        self._stopped, self._closed = False, threading.Event()
        self._listener = start_listening(self._pass_event_on if on_event else None)
        self._accepting = threading.Thread(target=self._accept, name="iwarp-accept", daemon=True)
        if not on_event:
            self._accepting.start()

    @property
    def address(self) -> Address:
        """The host and port that it listens on."""
        return self._listener.address

    def _accept(self) -> None:
        with suppress(Error):  # the one client of a connected socket has failed, which is logged
            for request in self._listener:
                self._start(request)

    def _pass_event_on(self, event: Event) -> None:
        """The handler may answer a request itself. If it raises instead, that is a refusal."""
        assert self._on_event
        try:
            self._on_event(event)
        finally:
            if event.request and (conn := accepted_by(event.request)):
                self._start(event.request, conn)
        if event.request and let_in(event.request):
            self._start(event.request)

    def _start(self, request: Request, conn: Connection | None = None) -> None:
        try:
            with self._lock:
                if self._stopped:
                    raise RuntimeError("the server is closed")
                mark_served(conn := conn or request.accept())
                thread = threading.Thread(target=self._serve, args=[conn], name="iwarp-serve")
                thread.daemon = True
                thread.start()
                self._serving[thread] = conn
        except (Error, OSError, RuntimeError, ValueError) as error:  # such as no threads
            self._warnings.warning("%s: not served: %s", show(request.peer), error)
            if conn:
                conn.disconnect(abrupt=True)
            elif let_in(request):
                with suppress(Error):
                    request.reject()

    def _serve(self, conn: Connection) -> None:
        try:
            with conn:
                self._handler(conn)
        except Exception as error:
            log_failure(error, conn, self._warnings)
        except SystemExit:
            pass  # as in any thread, it ends only the handler
        finally:
            with self._lock:
                del self._serving[threading.current_thread()]
                self._closers.discard(threading.current_thread())

    def serve_forever(self) -> None:
        """Waits until the server is closed. If Ctrl-C interrupts the wait, closes the server."""
        check_not_inherited(self._listener)
        try:
            self._closed.wait()
        except BaseException:
            self.close()
            raise

    def close(self, timeout: float | None = 0) -> None:
        """Stops listening, and gives the running handlers `timeout` seconds to finish.

        It then disconnects the remaining clients, and waits for their handlers to return. A handler
        learns of this when a call on its connection raises `Closed`. None is no limit. A client
        whose handler was in the middle of answering gets all that was sent, and then an error.
        """
        deadline = deadline_after(timeout)
        if is_inherited(self._listener):
            return
        try:
            self._listener.close()
            if not self._on_event:
                self._accepting.join()
            with self._lock:
                self._stopped = True
                self._closers |= {threading.current_thread()} & self._serving.keys()
                others = {t: conn for t, conn in self._serving.items() if t not in self._closers}
            try:
                self._join(others, deadline)
                _disconnect_when_settled(others.values())
            finally:
                for conn in others.values():
                    mark_cut(conn)
                    conn.disconnect()
            self._join(others, inf)
        finally:
            self._closed.set()

    def _join(self, threads: Iterable[threading.Thread], deadline: float) -> None:
        for thread in threads:
            while thread.is_alive() and now() < deadline:
                if {thread, threading.current_thread()} <= self._closers:
                    break  # two handlers that both close must not wait for each other
                thread.join(min(0.05, deadline - now()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve(
    handler: Handler,
    host: str | None = None,
    port: int | None = None,
    *,
    sock: socket.socket | None = None,
    backlog: int = BACKLOG,
    max_connections: int = MAX_CONNECTIONS,
    max_buffered: int = MAX_BUFFERED,
    **options: Unpack[Options],
) -> Server:
    """Listens, and calls `handler(conn)` on a new thread for each client.

    It returns at once. Each connection is closed when its handler returns. If the handler raises,
    the client gets all that was sent, and then an error.

    The other arguments are those of `listen`. An `on_event` handler sees each request first, and
    may reject it, or accept it with options of its own. One that it leaves alone is accepted.
    """
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise TypeError("handler must be a plain function; for a coroutine, use iwarp.aio.serve")
    check_handler(on_event := options.pop("on_event", None))

    def start_listening(passing_on: OnEvent | None) -> Listener:
        options["on_event"] = passing_on
        limits = {"max_connections": max_connections, "max_buffered": max_buffered}
        return listen(host, port, sock=sock, backlog=backlog, **limits, **options)

    return Server(start_listening, handler, on_event)
