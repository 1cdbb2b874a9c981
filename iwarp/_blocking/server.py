"""A server that accepts every request, and runs a handler for each connection on a thread."""

import inspect
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self, Unpack

import iwarp._log as log
from iwarp._addresses import Address, show
from iwarp._blocking.connection import Connection
from iwarp._blocking.handlers import check_handler
from iwarp._blocking.listener import Listener, Request, listen
from iwarp._endpoint.cm.listener import BACKLOG, MAX_CONNECTIONS, check_not_inherited, is_inherited
from iwarp._endpoint.connection import is_the_clients_doing
from iwarp._endpoint.options import Options
from iwarp._errors import Error
from iwarp._locks import RLock

Handler = Callable[[Connection], object]


class Server:
    """A listener that runs a handler for each client. `iwarp.serve` makes one."""

    def __init__(self, listener: Listener, handler: Handler, options: Options) -> None:
        self._listener, self._handler, self._options = listener, handler, options
        self._lock = RLock()  # a signal handler may close the server
        self._serving: dict[threading.Thread, Connection] = {}
        self._closers: set[threading.Thread] = set()  # handlers that have called `close`
        self._warnings = log.RateLimiter()
        self._closed = threading.Event()
        self._accepting = threading.Thread(target=self._accept, name="iwarp-accept", daemon=True)
        self._accepting.start()

    @property
    def address(self) -> Address:
        """The host and port that it listens on."""
        return self._listener.address

    def _accept(self) -> None:
        with suppress(Error):  # the one client of a connected socket has failed, which is logged
            for request in self._listener:
                try:
                    self._start(request)
                except (Error, OSError, RuntimeError, ValueError) as error:  # such as no threads
                    self._warnings.warning("%s: not served: %s", show(request.peer), error)

    def _start(self, request: Request) -> None:
        conn = request.accept(**self._options)
        thread = threading.Thread(target=self._serve, args=[conn], name="iwarp-serve", daemon=True)
        with self._lock:
            try:
                thread.start()
            except RuntimeError:
                conn.disconnect(abrupt=True)
                raise
            self._serving[thread] = conn

    def _serve(self, conn: Connection) -> None:
        try:
            with conn:
                self._handler(conn)
        except Exception as error:
            if not is_the_clients_doing(error, conn):
                log.faults.exception("the handler for %s failed", conn.peer and show(conn.peer))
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

    def close(self) -> None:
        """Stops listening, disconnects every client, and waits for the handlers to return.

        A handler learns of this when a call on its connection raises `Closed`.
        """
        if is_inherited(self._listener):
            return
        try:
            self._listener.close()
            self._accepting.join()
            with self._lock:
                self._closers |= {threading.current_thread()} & self._serving.keys()
                others = {t: conn for t, conn in self._serving.items() if t not in self._closers}
            for conn in others.values():
                conn.disconnect()
            for thread in others:
                while (
                    thread.is_alive() and not {thread, threading.current_thread()} <= self._closers
                ):
                    thread.join(0.05)  # two handlers that both close must not wait for each other
        finally:
            self._closed.set()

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
    **options: Unpack[Options],
) -> Server:
    """Listens, and calls `handler(conn)` on a new thread for each client.

    It returns at once. Each connection is closed when its handler returns or raises. The other
    arguments are those of `listen`, which is the call to use if you must choose among requests.
    """
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise TypeError("handler must be a plain function; for a coroutine, use iwarp.aio.serve")
    for_connections: Options = {"on_event": options.pop("on_event", None)}
    check_handler(for_connections["on_event"])
    listener = listen(
        host, port, sock=sock, backlog=backlog, max_connections=max_connections, **options
    )
    return Server(listener, handler, for_connections)
