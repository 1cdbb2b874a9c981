"""The asyncio Connection. Each method is documented in the blocking one."""

import asyncio
import socket
from math import inf
from typing import Self, TypeVar, Unpack, overload

from iwarp._arguments import Buffer, Buffers, octets, seconds
from iwarp._endpoint.cm.request import BaseRequest
from iwarp._endpoint.connection import BaseConnection, discarded_on_failure
from iwarp._endpoint.options import Options, SetupOptions
from iwarp._endpoint.queue_pair import QUICK_CLOSE_TIMEOUT, close_timeout_for
from iwarp._endpoint.queues.inbox import Message
from iwarp._endpoint.runtime.loop import deadline_after
from iwarp._errors import Closed, Error
from iwarp.aio._completion_queue import CompletionQueue
from iwarp.aio._loop import AsyncioLoop
from iwarp.aio._wait import Opening, must_yield, run, run_fairly, wait
from iwarp.ddp import RemoteBuffer
from iwarp.rdmap import CmpSwap, FetchAdd, Immediate, Read, Send, Write
from iwarp.rdmap._entries import Entry, send_entry, write_entry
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
        if seconds("busy_poll", options.get("busy_poll", 0)):
            raise ValueError("busy_poll is for the blocking front end: it would hold up the loop")
        super().__init__(AsyncioLoop(), options)

    @staticmethod
    def _make_cq(depth: int) -> CompletionQueue:
        return CompletionQueue(depth=depth)

    @property
    def cq(self) -> CompletionQueue:
        """The completion queue on which posted work is reported."""
        cq: CompletionQueue = self._cq or self._own_cq()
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
        self._connect(host, port, sock, options)
        if wait:
            try:
                await run(self._waitq, self._qp.until_established())
            except BaseException:
                await self._finish(QUICK_CLOSE_TIMEOUT)
                raise
        return self

    async def accept(self, request: BaseRequest, **options: Unpack[SetupOptions]) -> Self:
        """Accepts a listener's request with this connection, and returns this connection."""
        self._accept(request, options)
        return self

    async def _perform(self, work: W, timeout: float | None) -> W:
        return await run_fairly(self._waitq, self._calls.perform(work, timeout))

    async def _call(self, entry: Entry | None, timeout: float | None) -> bool:
        """Has the fast path do a Send or Write. Returns False if it will not."""
        if entry is None:
            return False
        expected, deadline = entry[0], inf if timeout is None else deadline_after(timeout)
        try:
            if must_yield():
                await asyncio.sleep(0)
            result, entry = self._fast.native.call(entry, 0), None
            if result is False:
                await run(self._waitq, self._calls.resume(expected, deadline))
            return result is not None
        except BaseException:
            del entry  # or the traceback would keep the buffer pinned
            with self._waitq.lock:
                self._calls.abandon(expected)
            raise

    async def send(
        self,
        data: Buffers,
        *,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends `data` as one message, and returns when `data` may be reused."""
        if not (
            self._fast.lent
            and await self._call(send_entry([], 0, data, solicited, invalidate), timeout)
        ):
            await self._perform(Send(data, solicited=solicited, invalidate=invalidate), timeout)

    async def send_immediate(
        self, data: Buffer, *, solicited: bool = False, timeout: float | None = None
    ) -> None:
        """Sends exactly 8 octets as Immediate Data (RFC 7306)."""
        await self._perform(Immediate(data, solicited=solicited), timeout)

    async def recv(self, timeout: float | None = None) -> Message:
        """Waits for the peer's next message, and returns it."""
        fast, deadline = self._fast, inf if timeout is None else deadline_after(timeout)
        if must_yield():
            await asyncio.sleep(0)
        if fast.lent and self._calls.has_inbox:  # the usual case, in fewer steps
            if not (entry := self._calls.take()):
                await wait(self._waitq, self._calls.has_news, deadline)
            if entry := entry or self._calls.take():
                return fast.message(entry)
        return await run(self._waitq, self._calls.recv(deadline))

    async def recv_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Puts the next message at the start of `buffer`, and returns its length."""
        with octets(buffer, writable=True) as view:
            return await run_fairly(
                self._waitq, self._calls.recv_into(view, deadline_after(timeout))
            )

    async def write(
        self, data: Buffers, remote: RemoteBuffer, *, timeout: float | None = None
    ) -> None:
        """Writes `data` to the start of `remote`, and returns when `data` may be reused."""
        if not (self._fast.lent and await self._call(write_entry([], 0, data, remote), timeout)):
            await self._perform(Write(data, remote), timeout)

    @overload
    async def read(
        self, remote: RemoteBuffer, into: None = None, *, timeout: float | None = None
    ) -> bytes: ...
    @overload
    async def read(
        self, remote: RemoteBuffer, into: Buffers, *, timeout: float | None = None
    ) -> int: ...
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
            if self.closed and (channel := self._channel):
                await run(channel.waitq, channel.seal(drain=True))

    async def _finish(self, timeout: float | None) -> None:
        try:
            await self.close(timeout)
        except Error:
            pass

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.recv()
        except Closed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            await self.close()
        elif kind is not GeneratorExit:
            await self._finish(close_timeout_for(kind))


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
