"""The methods of a connection that never wait, and so are the same in both front ends."""

import socket
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from iwarp._addresses import Address, show
from iwarp._arguments import Buffer
from iwarp._endpoint import sockets
from iwarp._endpoint.completions import BaseCompletionQueue
from iwarp._endpoint.events import Mailbox
from iwarp._endpoint.lifecycle import Lifecycle
from iwarp._endpoint.monitor import interrupted
from iwarp._endpoint.options import Settings
from iwarp._endpoint.posting import Batch, Posting
from iwarp._endpoint.runtime import Runtime
from iwarp._errors import Error
from iwarp.ddp import MemoryRegion, ProtectionDomain
from iwarp.mpa import Negotiated
from iwarp.mpa._negotiation import make_request
from iwarp.rdmap import Receive
from iwarp.rdmap._counters import Counters
from iwarp.rdmap._work import SendWork

if TYPE_CHECKING:
    from iwarp._endpoint.request import BaseRequest


class BaseConnection(Posting):
    def __init__(self, runtime: Runtime, options: Mapping[str, Any]) -> None:
        self._life = Lifecycle(self, runtime, Settings(options), self._make_cq)
        self._link, self._monitor = self._life.link, self._life.link.monitor
        self._transfers = self._life.transfers

    @staticmethod
    def _make_cq(depth: int) -> BaseCompletionQueue:
        raise NotImplementedError

    def __repr__(self) -> str:
        peer = f" to {show(self._life.peer)}" if self._life.peer else ""
        return f"<{type(self).__name__}{peer}{', ended' if self.error else ''}>"

    @property
    def negotiated(self) -> Negotiated:
        """What the MPA Request and Reply agreed."""
        if negotiated := self._life.machine.negotiated:
            return negotiated
        raise ValueError("the connection was not established, so nothing is negotiated")

    @property
    def peer(self) -> Address | None:
        return self._life.peer

    @property
    def address(self) -> Address | None:
        """This end's host and port."""
        return self._life.local

    @property
    def pd(self) -> ProtectionDomain:
        return self._life.machine.pd

    @property
    def error(self) -> Error | None:
        """None while the connection is usable; then why it is not, which may be a `Closed`."""
        return self._life.machine.error

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._life.closed

    @property
    def counters(self) -> Counters:
        with self._monitor.lock:
            return self._life.machine.counters

    def register(
        self,
        buffer: Buffer,
        *,
        remote_read: bool = False,
        remote_write: bool = False,
        remote_atomic: bool = False,
        offset: int = 0,
    ) -> MemoryRegion:
        """Opens `buffer` to this connection's peer alone, which finds its start at `offset`.

        The peer may also invalidate the region. To share memory, use `ProtectionDomain.register`.
        """
        return self._life.machine.register(
            buffer,
            remote_read=remote_read,
            remote_write=remote_write,
            remote_atomic=remote_atomic,
            offset=offset,
        )

    def window(
        self,
        region: MemoryRegion,
        start: int,
        length: int,
        *,
        remote_read: bool = False,
        remote_write: bool = False,
        remote_atomic: bool = False,
    ) -> MemoryRegion:
        """Opens part of a region to this connection's peer alone, which may also invalidate it."""
        return self._life.machine.window(
            region,
            start,
            length,
            remote_read=remote_read,
            remote_write=remote_write,
            remote_atomic=remote_atomic,
        )

    def batch(self) -> Batch:
        """For `with conn.batch() as batch:`, whose work shares system calls and TCP segments."""
        return Batch(self._submit)

    def disconnect(self, *, abrupt: bool = False) -> None:
        """Begins an orderly end, and does not wait for it. If `abrupt`, resets TCP at once."""
        if self._monitor.held_here():
            self._link.runtime.call_later(0, lambda: self.disconnect(abrupt=abrupt))
            return
        with self._monitor.lock:
            self._life.disconnect(abrupt=abrupt)

    def _submit(self, sends: Sequence[SendWork], receives: Sequence[Receive]) -> None:
        if self._monitor.held_here():
            raise interrupted()
        with self._monitor.lock:
            self._life.queues().submit(sends, receives)

    def _own_cq(self) -> Any:
        with self._monitor.lock:
            self._life.queues()
            return self._life.cq()

    @property
    def _mailbox(self) -> Mailbox | None:
        return self._life.mailbox

    def _connect(
        self,
        host: str | None,
        port: int | None,
        sock: socket.socket | None,
        options: Mapping[str, Any],
    ) -> None:
        target = sockets.checked_target(host, port, sock, lowest_port=1)
        settings = self._life.settings.for_set_up(options, None)
        make_request(settings.offer)  # private data that is too long is an error at the call
        with self._monitor.lock:
            self._life.connect(target, settings)

    def _accept(self, request: "BaseRequest", options: Mapping[str, Any]) -> None:
        with request._answering():
            settings = self._life.settings.for_set_up(options, request._settings)
            with self._monitor.lock:
                self._life.check_unused()
                self._life.accept(request._claim_for_accept(settings, self._link.runtime), settings)
