"""A server that accepts every request and runs a handler for each connection."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self, Unpack

import iwarp._log as log
from iwarp._addresses import Address, show
from iwarp._endpoint.cm.listener import BACKLOG, MAX_CONNECTIONS, check_not_inherited, is_inherited
from iwarp._endpoint.connection import is_the_clients_doing
from iwarp._endpoint.options import Options
from iwarp._errors import Error
from iwarp.aio._connection import Connection
from iwarp.aio._listener import Listener, Request, listen
from iwarp.aio._wait import Opening

Handler = Callable[[Connection], Awaitable[object]]


class Server:
    """A listener that runs a handler for each client. `serve` makes one."""

    def __init__(self, listener: Listener, handler: Handler, options: Options) -> None:
        self._listener, self._handler, self._options = listener, handler, options
        self._serving: set[asyncio.Task[None]] = set()
        self._closers: set[object] = set()  # the handlers that are themselves in `close`
        self._closed = asyncio.Event()
        self._accepting = asyncio.create_task(self._accept())

    @property
    def address(self) -> Address:
        """The host and port that the server listens on."""
        return self._listener.address

    async def _accept(self) -> None:
        with suppress(Error):  # the one client of a connected socket has failed, which is logged
            async for request in self._listener:
                self._serving.add(task := asyncio.create_task(self._serve(request)))
                task.add_done_callback(self._serving.discard)

    async def _serve(self, request: Request) -> None:
        conn = None
        try:
            async with request.accept(**self._options) as conn:
                await self._handler(conn)
        except Exception as error:
            if not (conn and is_the_clients_doing(error, conn)):
                log.faults.exception("the handler for %s failed", show(request.peer))

    async def serve_forever(self) -> None:
        """Waits until the server is closed. If the wait is cancelled, it closes the server."""
        check_not_inherited(self._listener)
        try:
            await self._closed.wait()
        except asyncio.CancelledError:
            await self.close()
            raise

    async def close(self) -> None:
        """Stops listening, cancels the other handlers, and closes their connections."""
        if is_inherited(self._listener):
            return
        caller = asyncio.current_task()
        if caller in self._serving:
            self._closers.add(caller)
        try:
            await self._listener.close()
            await asyncio.wait([self._accepting])
            others = self._serving - self._closers
            for task in others:
                if not task.cancelling():
                    task.cancel()
            if others:
                await asyncio.wait(others)
        finally:
            self._closers.discard(caller)
            self._closed.set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def serve(
    handler: Handler,
    host: str | None = None,
    port: int | None = None,
    *,
    sock: socket.socket | None = None,
    backlog: int = BACKLOG,
    max_connections: int = MAX_CONNECTIONS,
    **options: Unpack[Options],
) -> Opening[Server]:
    """Listens, and runs `await handler(conn)` for each client, closing `conn` when that returns.

    Await it, or give it to `async with`. To choose among requests, use `listen`.
    """
    if not callable(handler):
        raise TypeError("handler must be a coroutine function")
    for_connections: Options = {"on_event": options.pop("on_event", None)}

    async def serving() -> Server:
        listener = await listen(
            host, port, sock=sock, backlog=backlog, max_connections=max_connections, **options
        )
        return Server(listener, handler, for_connections)

    return Opening(serving())
