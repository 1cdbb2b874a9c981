"""A server that runs a handler for each connection, in a task of its own."""

import asyncio
import inspect
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self, Unpack

import iwarp._log as log
from iwarp._addresses import Address, show
from iwarp._arguments import seconds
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
    unmark_cut,
)
from iwarp._endpoint.options import Options
from iwarp._endpoint.queues.events import Event
from iwarp._endpoint.runtime.loop import now
from iwarp._errors import Error
from iwarp.aio._connection import Connection
from iwarp.aio._listener import Listener, Request, listen
from iwarp.aio._wait import Opening

Handler = Callable[[Connection], Awaitable[object]]
OnEvent = Callable[[Event], object]


class _Gate:
    """Shows each event to the `on_event` handler, which may answer a request itself."""

    start: Callable[..., Awaitable[None]]  # the server's, before the loop has had its next turn

    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = on_event

    async def __call__(self, event: Event) -> None:
        try:
            if inspect.isawaitable(result := self._on_event(event)):
                await result
        finally:
            if event.request and (conn := accepted_by(event.request)):
                await self.start(event.request, conn)
        if event.request and let_in(event.request):
            await self.start(event.request)


class _Handling(asyncio.Task[None]):
    """A handler's task. Others than its server can cancel it, as `asyncio.run` does at its end."""

    conn: Connection

    def cancel(self, msg: object = None) -> bool:
        if not (self.done() or self.cancelling()):
            mark_cut(self.conn)
        return super().cancel(msg)

    def uncancel(self) -> int:
        """It has got over that, as after an `asyncio.timeout` of its own."""
        if not (left := super().uncancel()):
            unmark_cut(self.conn)
        return left


class Server:
    """A listener that runs a handler for each client. `serve` makes one."""

    def __init__(self, listener: Listener, handler: Handler, gate: _Gate | None) -> None:
        self._listener, self._handler = listener, handler
        self._serving: set[_Handling] = set()
        self._closers: set[object] = set()  # the handlers that are themselves in `close`
        self._closed, self._warnings = asyncio.Event(), log.RateLimiter()
        self._stopped = False  # the handlers' time is over
        self._accepting = None if gate else asyncio.create_task(self._accept())
        if gate:
            gate.start = self._start

    @property
    def address(self) -> Address:
        """The host and port that the server listens on."""
        return self._listener.address

    async def _accept(self) -> None:
        with suppress(Error):  # the one client of a connected socket has failed, which is logged
            async for request in self._listener:
                await self._start(request)

    async def _start(self, request: Request, conn: Connection | None = None) -> None:
        try:
            if self._listener.closed and not conn:
                await request.reject()
                return
            mark_served(conn := conn or await request.accept())
        except (Error, OSError, ValueError) as error:
            self._warnings.warning("%s: not served: %s", show(request.peer), error)
            return
        self._serving.add(task := _Handling(self._serve(conn)))
        task.conn = conn
        task.add_done_callback(self._serving.discard)
        task.add_done_callback(lambda task: conn.disconnect())  # if it is cancelled before it runs
        if self._stopped:
            task.cancel()

    async def _serve(self, conn: Connection) -> None:
        try:
            async with conn:
                await self._handler(conn)
        except Exception as error:
            log_failure(error, conn, self._warnings)

    async def serve_forever(self) -> None:
        """Waits until the server is closed. If the wait is cancelled, it closes the server."""
        check_not_inherited(self._listener)
        try:
            await self._closed.wait()
        except asyncio.CancelledError:
            await self.close()
            raise

    async def close(self, timeout: float | None = 0) -> None:
        """Stops listening, and gives the running handlers `timeout` seconds to finish.

        It then cancels the others, and closes their connections. None is no limit. A client whose
        handler was in the middle of answering gets all that was sent, and then an error.
        """
        timeout = None if timeout is None else seconds("timeout", timeout)
        if is_inherited(self._listener):
            return
        caller = asyncio.current_task()
        if caller in self._serving:
            self._closers.add(caller)
        try:
            await self._listener.close()
            if self._accepting:
                await asyncio.wait([self._accepting])
            await asyncio.sleep(0)  # a task that is cancelled before it begins closes nothing
            try:
                if timeout != 0 and (others := self._serving - self._closers):
                    await asyncio.wait(others, timeout=timeout)
                self._stopped = True
                await self._cancel_when_settled()
            finally:
                self._stopped = True
                for task in (others := self._serving - self._closers):
                    if not task.cancelling():
                        task.cancel()
            if others:
                await asyncio.wait(others)
        finally:
            self._closers.discard(caller)
            self._closed.set()

    async def _cancel_when_settled(self) -> None:
        deadline = now() + SETTLING
        while now() < deadline:
            running = [t for t in self._serving - self._closers if not t.cancelling()]
            settled = [task for task in running if not is_answering(task.conn)]
            for task in settled:
                task.cancel()
            if len(settled) == len(running):
                return
            await asyncio.sleep(SETTLING_POLL)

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
    max_buffered: int = MAX_BUFFERED,
    **options: Unpack[Options],
) -> Opening[Server]:
    """Listens, and runs `await handler(conn)` for each client, closing `conn` when that returns.

    Await it, or give it to `async with`. See `iwarp.serve`.
    """
    if not callable(handler):
        raise TypeError("handler must be a coroutine function")
    if (on_event := options.pop("on_event", None)) is not None and not callable(on_event):
        raise TypeError("on_event must be callable")

    async def serving() -> Server:
        options["on_event"] = gate = _Gate(on_event) if on_event else None
        limits = {"max_connections": max_connections, "max_buffered": max_buffered}
        listener = await listen(host, port, sock=sock, backlog=backlog, **limits, **options)
        return Server(listener, handler, gate)

    return Opening(serving())
