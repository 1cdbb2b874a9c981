"""The asyncio Connection. Each method is documented in the blocking one."""

import asyncio
import socket
from math import inf
from typing import Self, TypeVar, Unpack, overload

from iwarp._arguments import Buffer, Buffers, octets
from iwarp._endpoint.cm.request import BaseRequest
from iwarp._endpoint.connection import BaseConnection, discarded_on_failure
from iwarp._endpoint.engine.results import Message
from iwarp._endpoint.options import Options, Settings, SetupOptions
from iwarp._endpoint.runtime.loop import deadline_after
from iwarp._endpoint.runtime.wait_queue import interrupted
from iwarp._endpoint.transport import exits
from iwarp._errors import Closed, Error
from iwarp._pins import unpin, unpins_async
from iwarp.aio._completion_queue import CompletionQueue
from iwarp.aio._loop import AsyncioLoop
from iwarp.aio._wait import Opening, must_yield, run, wait
from iwarp.ddp import RemoteBuffer
from iwarp.rdmap import CmpSwap, FetchAdd, Immediate, Read, Send, Write
from iwarp.rdmap._headers import ALL_ONES
from iwarp.rdmap._work import Flush, SendWork

W = TypeVar("W", bound=SendWork)


class Connection(BaseConnection):
    """One RDMA connection, for any number of tasks on the event loop that made it.

    Its methods are those of `iwarp.Connection`, which describes them in full. Cancelling a call
    leaves the connection usable. A cancelled `recv` loses no message. A cancelled `send` or `write`
    goes whole or not at all. No cancelled call touches its buffer again.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._make(Settings(options))

    def _loop_for(self, settings: Settings) -> AsyncioLoop:
        if settings.busy_poll:
            raise ValueError("busy_poll is for the blocking front end: it would hold up the loop")
        exits.sweep()
        return AsyncioLoop()

    @property
    def cq(self) -> CompletionQueue["Connection"]:
        """The completion queue on which posted work is reported."""
        cq: CompletionQueue = self._cq or self._own_cq(CompletionQueue)
        return cq

    async def connect(
        self,
        host: str | None = None,
        port: int | None = None,
        *,
        sock: socket.socket | None = None,
        wait: bool = True,
        **options: Unpack[SetupOptions],
    ) -> Self:
        """Connects to a listening peer, and returns this connection."""
        steps = self._connect(host, port, sock, options, here=False)
        if wait:
            try:
                await run(self._waitq, steps)
            except BaseException:
                self.disconnect(abrupt=True)
                await self._finish(0)
                raise
        return self

    async def accept(self, request: BaseRequest, **options: Unpack[SetupOptions]) -> Self:
        """Accepts a listener's request with this connection, and returns this connection."""
        self._accept(request, options)
        return self

    async def _perform(self, work: W, timeout: float | None) -> W:
        deadline = inf if timeout is None else deadline_after(timeout)
        if self._waitq.is_reentrant_call():
            raise interrupted()
        if must_yield():
            await asyncio.sleep(0)
        try:
            self._transport.verbs.perform(work, 0)
            if not work.done:
                await run(self._waitq, self._calls.finish(work, deadline))
        except BaseException:
            self._calls.abandon(work)
            raise
        if work.error:
            raise self._calls.failure(work.error)
        return work

    @unpins_async
    async def send(
        self,
        data: Buffers,
        *,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends `data` as one message, and returns when `data` may be reused."""
        await self._perform(Send(data, solicited=solicited, invalidate=invalidate), timeout)

    @unpins_async
    async def send_immediate(
        self, data: Buffer, *, solicited: bool = False, timeout: float | None = None
    ) -> None:
        """Sends exactly 8 octets as Immediate Data (RFC 7306)."""
        await self._perform(Immediate(data, solicited=solicited), timeout)

    async def _receive(
        self, taken: list[Message], timeout: float | None, *view: memoryview
    ) -> None:
        deadline = inf if timeout is None else deadline_after(timeout)
        if must_yield():
            await asyncio.sleep(0)
        transport, calls = self._transport, self._calls
        if not (view or calls.returned or self._waitq.is_reentrant_call()) and calls.has_inbox:
            try:  # the usual case, in fewer steps
                transport.receivers += 1
                await wait(self._waitq, calls.has_news, deadline)
            finally:
                transport.receivers -= 1
            if not calls.returned:
                transport.verbs.take(taken, 0)
        if not taken:
            await run(self._waitq, calls.receive(taken, deadline, *view))

    async def recv(self, timeout: float | None = None) -> Message:
        """Waits for the peer's next message, and returns it."""
        taken: list[Message] = []
        try:
            await self._receive(taken, timeout)
            return taken[0]
        except BaseException:
            self._calls.put_back(taken)
            raise

    async def recv_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Puts the next message at the start of `buffer`, and returns its length."""
        taken: list[Message] = []
        view = None
        try:
            view = octets(buffer, writable=True)
            await self._receive(taken, timeout, view)
            return self._calls.fill(taken[0], view)
        except BaseException as error:
            self._calls.put_back(taken, view)
            del buffer, view
            unpin(error)
            raise

    @unpins_async
    async def write(
        self, data: Buffers, remote: RemoteBuffer, *, timeout: float | None = None
    ) -> None:
        """Writes `data` to the start of `remote`, and returns when `data` may be reused."""
        await self._perform(Write(data, remote), timeout)

    @overload
    async def read(
        self, remote: RemoteBuffer, into: None = None, *, timeout: float | None = None
    ) -> bytes: ...
    @overload
    async def read(
        self, remote: RemoteBuffer, into: Buffers, *, timeout: float | None = None
    ) -> int: ...
    @unpins_async
    async def read(
        self, remote: RemoteBuffer, into: Buffers | None = None, *, timeout: float | None = None
    ) -> bytes | int:
        """Reads all of `remote`. It returns the octets, or with `into`, how many it put there."""
        work = await self._perform(Read(remote, into=into), timeout)
        return work.data if into is None else work.length

    async def flush(self, timeout: float | None = None) -> None:
        """Waits until the peer has placed every earlier Write and Send."""
        await self._perform(Flush(), timeout)

    async def fetch_add(
        self, remote: RemoteBuffer, value: int, *, mask: int = 0, timeout: float | None = None
    ) -> int:
        """Atomically adds to the first 64 bits of `remote`, and returns their old value."""
        return (await self._perform(FetchAdd(remote, value, mask=mask), timeout)).original

    async def cmp_swap(
        self,
        remote: RemoteBuffer,
        compare: int,
        swap: int,
        *,
        compare_mask: int = ALL_ONES,
        swap_mask: int = ALL_ONES,
        timeout: float | None = None,
    ) -> int:
        """Atomically swaps the first 64 bits of `remote` if they match, and returns their old
        value.
        """
        work = CmpSwap(remote, compare, swap, compare_mask=compare_mask, swap_mask=swap_mask)
        return (await self._perform(work, timeout)).original

    async def close(self, timeout: float | None = None) -> None:
        """Delivers what was sent, and then closes the connection.

        If the call is cancelled, the close goes on for as long as the event loop runs.
        """
        if self._waitq.inherited:  # a forked child's exit must not close what is its parent's
            return
        try:
            await run(self._waitq, self._qp.close(timeout))
        finally:
            if self.closed and (channel := self._qp.channel):
                await run(channel.waitq, channel.seal(drain=True))

    async def _finish(self, timeout: float | None) -> None:
        try:
            await self.close(timeout)
        except Error:
            pass

    def _is_failure(self, error: BaseException) -> bool:
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()):
            return not task.cancelling()  # it awaited something else that was cancelled
        return super()._is_failure(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.recv()
        except Closed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            await self.close()
        elif not isinstance(error, GeneratorExit):
            await self._finish(self._close_timeout_after(error))


def connect(
    host: str | None = None,
    port: int | None = None,
    *,
    sock: socket.socket | None = None,
    wait: bool = True,
    **options: Unpack[Options],
) -> Opening[Connection]:
    """Connects to an iWARP peer, as `iwarp.connect` does. Await it, or use it in `async with`."""

    async def connecting() -> Connection:
        with discarded_on_failure(Connection(**options)) as conn:
            return await conn.connect(host, port, sock=sock, wait=wait)

    return Opening(connecting())
