"""The blocking Connection."""

import atexit
import socket
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self, Unpack, cast, overload

from iwarp._arguments import Buffer, Buffers, octets, seconds
from iwarp._blocking.completion_queue import CompletionQueue
from iwarp._blocking.driver import Driver
from iwarp._blocking.handlers import check_handler
from iwarp._blocking.service import service
from iwarp._blocking.waiting import may_close, run
from iwarp._endpoint.connection import BaseConnection
from iwarp._endpoint.inbox import Message
from iwarp._endpoint.lifecycle import BRIEFLY, hurry
from iwarp._endpoint.options import Options, SetupOptions
from iwarp._endpoint.runtime import deadline_after, now
from iwarp._errors import Closed, Error
from iwarp.ddp import RemoteBuffer
from iwarp.rdmap import CmpSwap, FetchAdd, Immediate, Read, Send, Write
from iwarp.rdmap._headers import ALL_ONES
from iwarp.rdmap._work import Flush

if TYPE_CHECKING:
    from iwarp._blocking.listener import Request


class Connection(BaseConnection):
    """One RDMA connection. Any number of threads may use it at once.

    `iwarp.connect` and `Request.accept` make one. Make it yourself to register memory or post
    receives before the handshake, and then call its `connect` or `accept`.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        check_handler(options.get("on_event"))
        super().__init__(service(), options)
        self._driver = self._monitor.driver = Driver(self._link, self._life.settings.busy_poll)
        self._may_take, self._take = self._transfers.may_take, self._transfers.take
        _connections[id(self)] = self

    @staticmethod
    def _make_cq(depth: int) -> CompletionQueue:
        return CompletionQueue(depth=depth)

    @property
    def cq(self) -> CompletionQueue:
        """Where posted work completes: the option `cq`, or else a queue of the connection's own."""
        return cast(CompletionQueue, self._own_cq())

    def connect(
        self,
        host: str | None = None,
        port: int | None = None,
        *,
        sock: socket.socket | None = None,
        wait: bool = True,
        **options: Unpack[SetupOptions],
    ) -> Self:
        """Connects as the initiator. Without `wait`, returns at once, and events tell the rest."""
        self._connect(host, port, sock, options)
        if wait:
            try:
                run(self._monitor, self._life.until_established())
            except BaseException:
                self._finish(BRIEFLY)
                raise
        return self

    def accept(self, request: "Request", **options: Unpack[SetupOptions]) -> Self:
        """Accepts a request with this connection."""
        self._accept(request, options)
        return self

    def send(
        self,
        data: Buffers,
        *,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends one message, and returns when `data` may be reused."""
        if timeout is not None:
            seconds("timeout", timeout)
        if solicited or invalidate is not None or not self._link.send_at_once(data):
            work = Send(data, solicited=solicited, invalidate=invalidate)
            run(self._monitor, self._transfers.perform(work, timeout), self._driver)

    def send_immediate(
        self, data: Buffer, *, solicited: bool = False, timeout: float | None = None
    ) -> None:
        """Sends 8 octets of Immediate Data (RFC 7306)."""
        work = Immediate(data, solicited=solicited)
        run(self._monitor, self._transfers.perform(work, timeout), self._driver)

    def recv(self, timeout: float | None = None) -> Message:
        """The peer's next message. After the last one, raises what ended the connection."""
        return self._driver.when(self._may_take, self._take, deadline_after(timeout))

    def recv_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Puts the next message at the start of `buffer`, and returns its length."""
        transfers, deadline = self._transfers, deadline_after(timeout)
        with octets(buffer, writable=True) as view:
            may_take, take = transfers.may_take_into, transfers.take_into
            try:
                return self._driver.when(lambda: may_take(view), lambda: take(view), deadline)
            except BaseException:
                with self._monitor.lock:
                    transfers.take_back(view)
                raise

    def write(self, data: Buffers, remote: RemoteBuffer, *, timeout: float | None = None) -> None:
        """Writes `data` to the start of `remote`, and returns when `data` may be reused."""
        run(self._monitor, self._transfers.perform(Write(data, remote), timeout), self._driver)

    @overload
    def read(
        self, remote: RemoteBuffer, into: None = None, *, timeout: float | None = None
    ) -> bytes: ...
    @overload
    def read(self, remote: RemoteBuffer, into: Buffers, *, timeout: float | None = None) -> int: ...
    def read(
        self, remote: RemoteBuffer, into: Buffers | None = None, *, timeout: float | None = None
    ) -> bytes | int:
        """Reads all of `remote`. Returns the octets; or with `into`, fills that and counts them."""
        work = Read(remote, into=into)
        run(self._monitor, self._transfers.perform(work, timeout), self._driver)
        return work.data if into is None else work.length

    def flush(self, timeout: float | None = None) -> None:
        """Waits until the peer has placed every earlier Write and Send, by an empty Read."""
        run(self._monitor, self._transfers.perform(Flush(), timeout), self._driver)

    def fetch_add(
        self, remote: RemoteBuffer, value: int, *, mask: int = 0, timeout: float | None = None
    ) -> int:
        """Atomically adds to the 64 bits at the start of `remote`, and returns what they were."""
        work = FetchAdd(remote, value, mask=mask)
        return run(self._monitor, self._transfers.perform(work, timeout), self._driver).original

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
        """Atomically swaps the 64 bits at `remote` if they match, and returns what they were."""
        work = CmpSwap(remote, compare, swap, compare_mask=compare_mask, swap_mask=swap_mask)
        return run(self._monitor, self._transfers.perform(work, timeout), self._driver).original

    def close(self, timeout: float | None = None) -> None:
        """Delivers what was sent, then closes. Raises if that failed and no call has said so.

        With no `timeout`, it waits for as long as the peer makes progress.
        """
        if not may_close(self._monitor, lambda: self._finish(timeout)):
            return
        try:
            run(self._monitor, self._life.close(timeout), self._driver)
        finally:
            if self.closed and (mailbox := self._mailbox):
                run(mailbox.monitor, mailbox.seal(drain=True))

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
            self._finish(hurry(kind))


# Unlike a WeakSet, this can be copied while other threads add to it.
_connections: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()


@atexit.register
def _settle() -> None:
    """Gives an orderly close to those few connections that need one. The rest end as sockets do."""
    alive = filter(None, (reference() for reference in _connections.valuerefs()))
    unsettled = [each for each in alive if each._life.unsettled and not each._monitor.inherited]
    for conn in unsettled:
        conn.disconnect()
    deadline = now() + BRIEFLY
    for conn in unsettled:
        conn._finish(max(0, deadline - now()))


def connect(
    host: str | None = None,
    port: int | None = None,
    *,
    sock: socket.socket | None = None,
    wait: bool = True,
    **options: Unpack[Options],
) -> Connection:
    """Connects to an iWARP peer by host and port, or takes over the connected socket `sock`."""
    return Connection(**options).connect(host, port, sock=sock, wait=wait)
