"""The blocking Connection."""

import atexit
import socket
import weakref
from collections.abc import Iterator
from math import inf
from typing import Any, Self, TypeVar, Unpack, cast, overload

from iwarp._arguments import Buffer, Buffers, octets
from iwarp._blocking.completion_queue import CompletionQueue
from iwarp._blocking.handlers import check_handler
from iwarp._blocking.poller import CallerPoller
from iwarp._blocking.service import service
from iwarp._blocking.wait import may_close, run
from iwarp._endpoint.cm.request import BaseRequest
from iwarp._endpoint.connection import BaseConnection, discarded_on_failure
from iwarp._endpoint.options import Options, Settings, SetupOptions
from iwarp._endpoint.queue_pair import QUICK_CLOSE_TIMEOUT, close_timeout_for
from iwarp._endpoint.queues.inbox import Message
from iwarp._endpoint.runtime.loop import deadline_after, now
from iwarp._endpoint.runtime.wait_queue import interrupted
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import Closed, Error
from iwarp.ddp import RemoteBuffer
from iwarp.rdmap import CmpSwap, FetchAdd, Immediate, Read, Send, Write
from iwarp.rdmap._entries import COLLECTS, Entry, flush_entry, read_entry, send_entry, write_entry
from iwarp.rdmap._headers import ALL_ONES
from iwarp.rdmap._work import Flush, SendWork

W = TypeVar("W", bound=SendWork)


class Connection(BaseConnection):
    """One RDMA connection. Any number of threads may use it at once.

    You usually get one from `iwarp.connect` or `Request.accept`. Make one yourself if you must
    register memory or post receives before the handshake, and then call its `connect` or `accept`.

    Every `timeout` is in seconds, and a call that runs out of time raises `Timeout`. Close the
    connection when you are done, or use it in a `with` block: dropping it does not close it.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        check_handler(options.get("on_event"))
        super().__init__(service(), options)
        self._poller = cast(CallerPoller, self._qp.poller)
        _connections[id(self)] = self

    @staticmethod
    def _make_cq(depth: int) -> CompletionQueue:
        return CompletionQueue(depth=depth)

    @staticmethod
    def _make_poller(transport: Transport, settings: Settings) -> CallerPoller:
        return CallerPoller(transport, settings.busy_poll)

    @property
    def cq(self) -> CompletionQueue:
        """The completion queue on which posted work is reported.

        It is the option `cq` if that was given, and otherwise a queue of the connection's own.
        """
        cq: CompletionQueue = self._cq or self._own_cq()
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
        self._connect(host, port, sock, options)
        if wait:
            try:
                run(self._waitq, self._qp.until_established())
            except BaseException:
                self._finish(QUICK_CLOSE_TIMEOUT)
                raise
        return self

    def accept(self, request: BaseRequest, **options: Unpack[SetupOptions]) -> Self:
        """Accepts a listener's request with this connection, and returns this connection."""
        self._accept(request, options)
        return self

    def _perform(self, work: W, timeout: float | None) -> W:
        return run(self._waitq, self._calls.perform(work, timeout), self._poller)

    def _call(self, entry: Entry | None, timeout: float | None) -> Any:
        """Has the fast path do the work. Returns its length or its data, or None if it will not."""
        if entry is None or self._waitq.is_reentrant_call():
            return None
        expected, deadline = entry[0], inf if timeout is None else deadline_after(timeout)
        try:
            if (result := self._fast.native.call(entry, deadline)) is not False:
                return result
            collects, entry = entry[1] & COLLECTS, None
            work = run(self._waitq, self._calls.resume(expected, deadline), self._poller)
            return cast(Read, work).data if collects else work.length
        except BaseException:
            del entry  # or the traceback would keep the buffer pinned
            with self._waitq.lock:
                self._calls.abandon(expected)
            raise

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
        if (
            not self._fast.lent
            or self._call(send_entry([], 0, data, solicited, invalidate), timeout) is None
        ):
            self._perform(Send(data, solicited=solicited, invalidate=invalidate), timeout)

    def send_immediate(
        self, data: Buffer, *, solicited: bool = False, timeout: float | None = None
    ) -> None:
        """Sends exactly 8 octets as Immediate Data (RFC 7306).

        The peer receives them as the `immediate` of a message or a completion.
        """
        work = Immediate(data, solicited=solicited)
        self._perform(work, timeout)

    def recv(self, timeout: float | None = None) -> Message:
        """Waits for the peer's next message, and returns it.

        Once the connection has ended and its last message has been taken, this raises the error
        that ended it. After an orderly close, that error is `Closed`.
        """
        fast, deadline = self._fast, inf if timeout is None else deadline_after(timeout)
        if (
            fast.lent
            and not self._waitq.is_reentrant_call()
            and (entry := fast.native.take(deadline))
        ):
            return fast.message(entry)
        return run(self._waitq, self._calls.recv(deadline), self._poller)

    def recv_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Waits for the next message, puts it at the start of `buffer`, and returns its length.

        If the message does not fit, this raises `ValueError` and keeps the message for a later
        call.
        """
        self._waitq.check_not_inherited()  # before the fast path has pinned the buffer
        with octets(buffer, writable=True) as view:
            fast, deadline = self._fast, deadline_after(timeout)
            if self._waitq.is_reentrant_call():
                raise interrupted()
            try:
                if fast.lent and (entry := fast.native.take(deadline, view)):
                    return fast.length(entry)
                return run(self._waitq, self._calls.recv_into(view, deadline), self._poller)
            except BaseException:  # Ctrl-C may have come just as the buffer was being taken back
                with self._waitq.lock:
                    self._calls.take_back(view)
                raise

    def write(self, data: Buffers, remote: RemoteBuffer, *, timeout: float | None = None) -> None:
        """Writes `data` to the start of `remote`, which is memory of the peer's.

        The call returns when `data` may be reused, which can be before the data has arrived. The
        peer's program is not told of a Write, so follow it with a Send if it must know.
        """
        if not self._fast.lent or self._call(write_entry([], 0, data, remote), timeout) is None:
            self._perform(Write(data, remote), timeout)

    @overload
    def read(
        self, remote: RemoteBuffer, into: None = None, *, timeout: float | None = None
    ) -> bytes: ...
    @overload
    def read(self, remote: RemoteBuffer, into: Buffers, *, timeout: float | None = None) -> int: ...
    def read(
        self, remote: RemoteBuffer, into: Buffers | None = None, *, timeout: float | None = None
    ) -> bytes | int:
        """Reads all of `remote`, which is memory of the peer's, and returns the octets.

        With `into`, which is a buffer or a list of buffers, the octets go there and the call
        returns how many there were. If ORD Reads are already outstanding, this Read waits its turn.
        """
        if self._fast.reads:
            result: bytes | int | None = self._call(read_entry([], 0, remote, into), timeout)
            if result is not None:
                return result
        work = Read(remote, into=into)
        self._perform(work, timeout)
        return work.data if into is None else work.length

    def flush(self, timeout: float | None = None) -> None:
        """Waits until the peer has placed every earlier Write and Send.

        It does so with an empty Read, so the connection's ORD must be 1 or more.
        """
        if not self._fast.reads or self._call(flush_entry([]), timeout) is None:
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
            if self.closed and (channel := self._channel):
                run(channel.waitq, channel.seal(drain=True))

    @property
    def _needs_close(self) -> bool:
        if self._waitq.inherited:
            return False
        with self._waitq.lock:
            return self._qp.has_buffered_sends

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

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.close()
        else:
            self._finish(close_timeout_for(kind))


# Unlike a WeakSet, this can be copied while other threads add to it.
_connections: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()


@atexit.register
def _close_at_exit() -> None:
    """Gives an orderly close to those few connections that need one. The rest end as sockets do."""
    alive = filter(None, (reference() for reference in _connections.valuerefs()))
    unsent = [each for each in alive if each._needs_close]
    for conn in unsent:
        conn.disconnect()
    deadline = now() + QUICK_CLOSE_TIMEOUT
    for conn in unsent:
        conn._finish(max(0, deadline - now()))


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
