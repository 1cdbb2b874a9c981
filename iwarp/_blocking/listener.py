"""The blocking Listener and its requests."""

import socket
from collections.abc import Iterator
from typing import Any, Self, Unpack

import iwarp._sockets as sockets
from iwarp._arguments import Buffer
from iwarp._blocking.connection import Connection
from iwarp._blocking.handlers import check_handler
from iwarp._blocking.service import service
from iwarp._blocking.wait import may_close, run
from iwarp._endpoint.cm.listener import BACKLOG, MAX_CONNECTIONS, BaseListener, ListenerSettings
from iwarp._endpoint.cm.request import BaseRequest
from iwarp._endpoint.connection import discarded_on_failure
from iwarp._endpoint.options import Options
from iwarp._errors import Closed


class Request(BaseRequest):
    """A client's request to connect. One with no answer within the `timeout` is rejected."""

    def accept(self, **options: Unpack[Options]) -> Connection:
        """Accepts, with these options over the listener's. It does not wait for the peer."""
        merged: dict[str, Any] = {**self._pending.settings.given, **options}
        with self._pending.answering(), discarded_on_failure(Connection(**merged)) as conn:
            return conn.accept(self)

    def reject(
        self, private_data: Buffer = b"", *, ird: int | None = None, ord: int | None = None
    ) -> None:
        """Refuses. `ird` and `ord` can tell the peer what would have been needed."""
        self._pending.reject(private_data, ird, ord)


class Listener(BaseListener[Request]):
    """Made by `iwarp.listen`. It reads its clients' requests in the background."""

    _request_type = Request

    def next_request(self, timeout: float | None = None) -> Request:
        return run(self._waitq, self._next_request(timeout))

    def close(self) -> None:
        """Stops listening, and rejects the requests not yet taken. Connections stay open."""
        if may_close(self._waitq, self.close):
            run(self._waitq, self._close())

    def __iter__(self) -> Iterator[Request]:
        """Yields requests until the listener is closed."""
        try:
            while True:
                yield self.next_request()
        except Closed:
            return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def listen(
    host: str | None = None,
    port: int | None = None,
    *,
    sock: socket.socket | None = None,
    backlog: int = BACKLOG,
    max_connections: int = MAX_CONNECTIONS,
    **options: Unpack[Options],
) -> Listener:
    """Listens on `host` (127.0.0.1 by default) and `port` (any free one by default).

    Or takes over `sock`: a listening socket, or a connected one, which gives one request.
    """
    check_handler(options.get("on_event"))
    settings = ListenerSettings(backlog, max_connections, options)
    target = sockets.listen_target(host, port, sock)
    if isinstance(target, tuple):
        target = sockets.listening(target, sockets.numeric(*target) or sockets.look_up(*target))
    return Listener(service(), settings, target)
