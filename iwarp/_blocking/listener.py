"""The blocking Listener and its requests."""

import socket
from collections.abc import Iterator
from typing import Self, Unpack

import iwarp._sockets as sockets
from iwarp._arguments import Buffer
from iwarp._blocking.connection import Connection
from iwarp._blocking.handlers import check_handler
from iwarp._blocking.service import service
from iwarp._blocking.wait import may_close, run
from iwarp._endpoint.cm.listener import (
    BACKLOG,
    MAX_BUFFERED,
    MAX_CONNECTIONS,
    BaseListener,
    ListenerSettings,
)
from iwarp._endpoint.cm.request import BaseRequest
from iwarp._endpoint.connection import accept_anew
from iwarp._endpoint.options import Options
from iwarp._errors import Closed


class Request(BaseRequest):
    """A client's request to connect, which you accept or reject.

    A request that has no answer within the listener's `timeout` is rejected.
    """

    def accept(self, **options: Unpack[Options]) -> Connection:
        """Accepts the request, and returns the `Connection` without waiting for the client.

        Options given here take the place of the listener's.
        """
        return accept_anew(Connection, self, options)

    def reject(
        self,
        private_data: Buffer = b"",
        *,
        ird: int | None = None,
        ord: int | None = None,
        large_reply: bool = False,
    ) -> None:
        """Refuses the request. The client gets `private_data`, which can say why.

        `ird` and `ord` can tell the client which depths would have been accepted. `large_reply`
        is the option of that name.
        """
        self._pending.reject(private_data, ird, ord, large_reply)


class Listener(BaseListener[Request]):
    """A listening port, which `listen` makes. It reads clients' requests in the background."""

    _request_type = Request

    def next_request(self, timeout: float | None = None) -> Request:
        """Waits for a client's request, and returns it."""
        return run(self._waitq, self._requests.next_request(timeout))

    def close(self) -> None:
        """Stops listening, and rejects the requests not yet taken. Connections stay open."""
        if may_close(self._waitq, self.close):
            run(self._waitq, self._requests.close())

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
    max_buffered: int = MAX_BUFFERED,
    **options: Unpack[Options],
) -> Listener:
    """Listens for clients, and returns the `Listener`.

    The default host is 127.0.0.1, and the default port is any free one. You can instead hand over a
    socket as `sock`: a listening one, or a connected one, which gives one request.

    `backlog` limits the clients that are being set up, and `max_connections` limits all clients.
    `max_buffered` limits the octets of unfinished and unread Sends that they hold between them.
    The options are the defaults for the connections that you accept.
    """
    check_handler(options.get("on_event"))
    settings = ListenerSettings(backlog, max_connections, max_buffered, options)
    target, loop = sockets.listen_target(host, port, sock), service()
    if isinstance(target, tuple):
        target = sockets.listening(target, sockets.numeric(*target) or sockets.look_up(*target))
    return Listener(loop, settings, target)
