"""The asyncio Listener and its requests. Each method is documented in the blocking ones."""

import socket
from collections.abc import Coroutine
from typing import Any, Self, Unpack

import iwarp._sockets as sockets
from iwarp._arguments import Buffer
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
from iwarp.aio._connection import Connection
from iwarp.aio._loop import AsyncioLoop, look_up
from iwarp.aio._wait import Opening, run, run_fairly


class Request(BaseRequest):
    """A client's request to connect, which you accept or reject. See `iwarp.Request`."""

    def accept(self, **options: Unpack[Options]) -> Opening[Connection]:
        """Accepts the request, and gives the `Connection`. Await it, or use it in `async with`."""

        async def accepting() -> Connection:
            return accept_anew(Connection, self, options)

        return Opening(accepting())

    def reject(
        self,
        private_data: Buffer = b"",
        *,
        ird: int | None = None,
        ord: int | None = None,
        large_reply: bool = False,
    ) -> Coroutine[Any, Any, None]:
        """Refuses the request. The client gets `private_data`, which can say why. Await it."""

        async def rejecting() -> None:
            self._pending.reject(private_data, ird, ord, large_reply)

        self._pending.is_unwanted = True  # a server must not accept it for want of an `await`
        return rejecting()


class Listener(BaseListener[Request]):
    """A listening port, which `listen` makes. See `iwarp.Listener`."""

    _request_type = Request

    async def next_request(self, timeout: float | None = None) -> Request:
        """Waits for a client's request, and returns it."""
        return await run_fairly(self._waitq, self._requests.next_request(timeout))

    async def close(self) -> None:
        """Stops listening, and rejects the requests not yet taken. Connections stay open."""
        if not self._waitq.inherited:
            await run(self._waitq, self._requests.close())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Request:
        try:
            return await self.next_request()
        except Closed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def listen(
    host: str | None = None,
    port: int | None = None,
    *,
    sock: socket.socket | None = None,
    backlog: int = BACKLOG,
    max_connections: int = MAX_CONNECTIONS,
    max_buffered: int = MAX_BUFFERED,
    **options: Unpack[Options],
) -> Opening[Listener]:
    """Listens for clients, as `iwarp.listen` does. Await it, or use it in `async with`."""

    async def listening() -> Listener:
        loop, settings = (
            AsyncioLoop(),
            ListenerSettings(backlog, max_connections, max_buffered, options),
        )
        target = sockets.listen_target(host, port, sock)
        if isinstance(target, tuple):
            target = sockets.listening(target, sockets.numeric(*target) or await look_up(*target))
        return Listener(loop, settings, target)

    return Opening(listening())
