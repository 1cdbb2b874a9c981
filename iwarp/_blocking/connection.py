"""The blocking Connection."""

import socket
from collections.abc import Iterator
from math import inf
from typing import Self, TypeVar, Unpack, overload

from iwarp._arguments import Buffer, Buffers, octets
from iwarp._blocking.completion_queue import CompletionQueue
from iwarp._blocking.handlers import check_handler
from iwarp._blocking.poller import CallerPoller
from iwarp._blocking.service import Service, service
from iwarp._blocking.wait import may_close, run
from iwarp._blocking.waker import can_poll
from iwarp._endpoint.cm.request import BaseRequest
from iwarp._endpoint.connection import BaseConnection, discarded_on_failure
from iwarp._endpoint.engine.results import Message
from iwarp._endpoint.options import Options, Settings, SetupOptions
from iwarp._endpoint.runtime.loop import deadline_after
from iwarp._endpoint.runtime.wait_queue import interrupted
from iwarp._errors import Closed, Error
from iwarp._pins import unpin, unpins
from iwarp.ddp import RemoteBuffer
from iwarp.rdmap import CmpSwap, FetchAdd, Immediate, Read, Send, Write
from iwarp.rdmap._headers import ALL_ONES
from iwarp.rdmap._work import Flush, SendWork

W = TypeVar("W", bound=SendWork)


class Connection(BaseConnection):
    """One RDMA connection. Any number of threads may use it at once.

    You usually get one from `iwarp.connect` or `Request.accept`. Make one yourself if you must
    register memory or post receives before the handshake, and then call its `connect` or `accept`.

    Every `timeout` is in seconds, and a call that runs out of time raises `Timeout`. Close the
    connection when you are done, or use it in a `with` block.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._make(Settings(options))

    def _loop_for(self, settings: Settings) -> Service:
        check_handler(settings.on_event)
        return service()

    def _make(self, settings: Settings) -> None:
        super()._make(settings)
        self._poller = self._transport.poller = CallerPoller(self._transport)

    @property
    def cq(self) -> CompletionQueue["Connection"]:
        """The completion queue on which posted work is reported.

        It is the option `cq` if that was given, and otherwise a queue of the connection's own.
        """
        cq: CompletionQueue = self._cq or self._own_cq(CompletionQueue)
        return cq

    def connect(
        self,
        host: str | None = None,
        port: int | None = None,
        *,
        sock: socket.socket | None = None,
        wait: bool = True,
        **options: Unpack[SetupOptions],
    ) -> Self:
        """Connects to a listening peer, and returns this connection.

        Give a host and a port, or a connected socket as `sock`. With `wait=False`, the call returns
        at once, and the `on_event` handler learns how the set-up ended.
        """
        steps = self._connect(host, port, sock, options, here=wait and can_poll())
        if wait:
            try:
                run(self._waitq, steps)
            except BaseException:
                self.disconnect(abrupt=True)
                self._finish(0)
                raise
        return self

    def accept(self, request: BaseRequest, **options: Unpack[SetupOptions]) -> Self:
        """Accepts a listener's request with this connection, and returns this connection."""
        self._accept(request, options)
        return self

    def _perform(self, work: W, timeout: float | None) -> W:
        deadline = inf if timeout is None else deadline_after(timeout)
        if self._waitq.is_reentrant_call():
            raise interrupted()
        try:
            self._transport.verbs.perform(work, deadline)
            if not work.done:
                run(self._waitq, self._calls.finish(work, deadline), self._poller)
        except BaseException:
            self._calls.abandon(work)
            raise
        if work.error:
            raise self._calls.failure(work.error)
        return work

    @unpins
    def send(
        self,
        data: Buffers,
        *,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends `data` as one message, and returns when `data` may be reused.

        `data` is a buffer, or a list of buffers to join. `solicited` marks the message as one that
        should wake the peer. `invalidate` names a region of the peer's, which the peer then
        withdraws as the message arrives.
        """
        self._perform(Send(data, solicited=solicited, invalidate=invalidate), timeout)

    @unpins
    def send_immediate(
        self, data: Buffer, *, solicited: bool = False, timeout: float | None = None
    ) -> None:
        """Sends exactly 8 octets as Immediate Data (RFC 7306).

        The peer receives them as the `immediate` of a message or a completion.
        """
        self._perform(Immediate(data, solicited=solicited), timeout)

    def _receive(self, taken: list[Message], timeout: float | None, *view: memoryview) -> None:
        deadline = inf if timeout is None else deadline_after(timeout)
        if self._waitq.is_reentrant_call():
            raise interrupted()
        if not self._calls.returned:
            self._transport.verbs.take(taken, deadline, *view)
        if not taken:
            run(self._waitq, self._calls.receive(taken, deadline, *view), self._poller)

    def recv(self, timeout: float | None = None) -> Message:
        """Waits for the peer's next message, and returns it.

        Once the connection has ended and its last message has been taken, this raises the error
        that ended it. After an orderly close, that error is `Closed`.
        """
        taken: list[Message] = []
        try:
            self._receive(taken, timeout)
            return taken[0]
        except BaseException:
            self._calls.put_back(taken)
            raise

    def recv_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Waits for the next message, puts it at the start of `buffer`, and returns its length.

        If the message does not fit, this raises `ValueError` and keeps the message for a later
        call.
        """
        taken: list[Message] = []
        view = None
        try:
            view = octets(buffer, writable=True)
            self._receive(taken, timeout, view)
            return self._calls.fill(taken[0], view)
        except BaseException as error:
            self._calls.put_back(taken, view)
            del buffer, view
            unpin(error)
            raise

    @unpins
    def write(self, data: Buffers, remote: RemoteBuffer, *, timeout: float | None = None) -> None:
        """Writes `data` to the start of `remote`, which is memory of the peer's.

        The call returns when `data` may be reused, which can be before the data has arrived. The
        peer's program is not told of a Write, so follow it with a Send if it must know.
        """
        self._perform(Write(data, remote), timeout)

    @overload
    def read(
        self, remote: RemoteBuffer, into: None = None, *, timeout: float | None = None
    ) -> bytes: ...
    @overload
    def read(self, remote: RemoteBuffer, into: Buffers, *, timeout: float | None = None) -> int: ...
    @unpins
    def read(
        self, remote: RemoteBuffer, into: Buffers | None = None, *, timeout: float | None = None
    ) -> bytes | int:
        """Reads all of `remote`, which is memory of the peer's, and returns the octets.

        With `into`, which is a buffer or a list of buffers, the octets go there and the call
        returns how many there were. If ORD Reads are already outstanding, this Read waits its turn.
        """
        work = self._perform(Read(remote, into=into), timeout)
        return work.data if into is None else work.length

    def flush(self, timeout: float | None = None) -> None:
        """Waits until the peer has placed every earlier Write and Send.

        It does so with an empty Read, so the connection's ORD must be 1 or more.
        """
        self._perform(Flush(), timeout)

    def fetch_add(
        self, remote: RemoteBuffer, value: int, *, mask: int = 0, timeout: float | None = None
    ) -> int:
        """Atomically adds `value` to the first 64 bits of `remote`, and returns their old value.

        A bit that is set in `mask` passes no carry on, which divides the 64 bits into separate
        counters (RFC 7306 section 5.1.1).
        """
        work = FetchAdd(remote, value, mask=mask)
        return self._perform(work, timeout).original

    def cmp_swap(
        self,
        remote: RemoteBuffer,
        compare: int,
        swap: int,
        *,
        compare_mask: int = ALL_ONES,
        swap_mask: int = ALL_ONES,
        timeout: float | None = None,
    ) -> int:
        """Atomically stores `swap` in the first 64 bits of `remote`, if they equal `compare`.

        It returns their old value either way. Only the bits in `compare_mask` are compared, and
        only those in `swap_mask` are stored.
        """
        work = CmpSwap(remote, compare, swap, compare_mask=compare_mask, swap_mask=swap_mask)
        return self._perform(work, timeout).original

    def close(self, timeout: float | None = None) -> None:
        """Delivers what was sent, and then closes the connection.

        It raises an error only if something may not have reached the peer and no earlier call has
        reported that. With no `timeout`, it waits for as long as the peer makes progress.
        """
        if not may_close(self._waitq, lambda: self._finish(timeout)):
            return
        try:
            run(self._waitq, self._qp.close(timeout), self._poller)
        finally:
            if self.closed and (channel := self._qp.channel):
                run(channel.waitq, channel.seal(drain=True))

    def _finish(self, timeout: float | None) -> None:
        """Closes while another exception is on its way, which matters more than ours."""
        try:
            self.close(timeout)
        except Error:
            pass

    def __iter__(self) -> Iterator[Message]:
        """Yields messages until an orderly close."""
        try:
            while True:
                yield self.recv()
        except Closed:
            return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._finish(self._close_timeout_after(error))


def connect(
    host: str | None = None,
    port: int | None = None,
    *,
    sock: socket.socket | None = None,
    wait: bool = True,
    **options: Unpack[Options],
) -> Connection:
    """Connects to an iWARP peer, and returns the `Connection`.

    Give a host and a port, or hand over a connected socket as `sock`. It raises `Unreachable` if no
    peer answers, and `Rejected` if the peer refuses. With `wait=False`, it returns at once, and the
    `on_event` handler learns how the set-up ended.
    """
    with discarded_on_failure(Connection(**options)) as conn:
        return conn.connect(host, port, sock=sock, wait=wait)
