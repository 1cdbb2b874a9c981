"""The methods of a connection that never wait, and so are the same in both front ends."""

import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._arguments import Buffer, integer
from iwarp._endpoint.cm.request import BaseRequest, pending_of
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queue_pair import QueuePair
from iwarp._endpoint.queues.cq import BaseCompletionQueue
from iwarp._endpoint.queues.events import EventChannel
from iwarp._endpoint.runtime.loop import EventLoop
from iwarp._endpoint.runtime.wait_queue import interrupted
from iwarp._endpoint.transport.transport import Transport
from iwarp._endpoint.verbs.posting import Batch, Posting
from iwarp._errors import Error, ProtocolError
from iwarp.ddp import MemoryRegion, ProtectionDomain
from iwarp.ddp._remote import MAX_STAG
from iwarp.mpa import Negotiated
from iwarp.mpa._negotiation import make_request
from iwarp.rdmap._counters import Counters
from iwarp.rdmap._entries import Entry
from iwarp.rdmap._work import SendWork

C = TypeVar("C", bound="BaseConnection")


class BaseConnection(Posting):
    def __init__(self, loop: EventLoop, options: Mapping[str, Any]) -> None:
        self._qp = QueuePair(self, loop, Settings(options), self._make_cq, self._make_poller)
        self._transport, self._waitq = self._qp.transport, self._qp.transport.waitq
        self._calls, self._fast = self._qp.calls, self._transport.fast
        self._cq: Any = None  # once it has been asked for

    @staticmethod
    def _make_cq(depth: int) -> BaseCompletionQueue:
        raise NotImplementedError

    @staticmethod
    def _make_poller(transport: Transport, settings: Settings) -> object:
        """What a caller needs to poll the socket itself, if the front end's callers do."""
        return None

    def __repr__(self) -> str:
        peer = f" to {show(self._qp.peer)}" if self._qp.peer else ""
        return f"<{type(self).__name__}{peer}{', ended' if self.error else ''}>"

    @property
    def negotiated(self) -> Negotiated:
        """What the two sides agreed during set-up, and the peer's private data."""
        if negotiated := self._qp.protocol.negotiated:
            return negotiated
        raise ValueError("the connection was not established, so nothing is negotiated")

    @property
    def peer(self) -> Address | None:
        """The peer's host and port, or None before `connect` or `accept`."""
        return self._qp.peer

    @property
    def address(self) -> Address | None:
        """This end's host and port, or None before TCP is connected."""
        return self._qp.local

    @property
    def pd(self) -> ProtectionDomain:
        """The protection domain: the option `pd`, or else one that closes with the connection."""
        return self._qp.protocol.pd

    @property
    def error(self) -> Error | None:
        """The error that ended the connection, or None while it is usable.

        After an orderly close by either side, it is a `Closed`.
        """
        return self._qp.protocol.error

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._qp.closed

    @property
    def counters(self) -> Counters:
        """A snapshot of how much the connection has sent and received."""
        with self._waitq.lock:
            return self._transport.counters

    def register(
        self,
        buffer: Buffer,
        *,
        remote_read: bool = False,
        remote_write: bool = False,
        remote_atomic: bool = False,
        offset: int = 0,
        stag: int | None = None,
    ) -> MemoryRegion:
        """Opens `buffer` to this connection's peer alone, and returns the region.

        The peer gets only the rights that you name, and addresses the buffer's first octet as
        `offset`. It may also invalidate the region. The STag is random unless you choose one with
        `stag`, for a peer that has it fixed. A chosen STag cannot be 0, and is easier for others to
        guess.

        To open memory to several connections, use `ProtectionDomain.register`.
        """
        self._waitq.check_not_inherited()
        return self._qp.protocol.register(
            buffer,
            remote_read=remote_read,
            remote_write=remote_write,
            remote_atomic=remote_atomic,
            offset=offset,
            stag=stag,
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
        """Opens `length` octets of `region`, from `start`, to this connection's peer alone.

        The window has an STag of its own, which the peer may invalidate, and no right that the
        region lacks.
        """
        self._waitq.check_not_inherited()
        return self._qp.protocol.window(
            region,
            start,
            length,
            remote_read=remote_read,
            remote_write=remote_write,
            remote_atomic=remote_atomic,
        )

    def deregister(self, *regions: MemoryRegion, invalidated: int | None = None) -> None:
        """Closes the regions that one request opened to the peer, once its response has come.

        Pass the `invalidated` of the response's message or completion. It may be None, or the STag
        of any of the regions. If it is another STag, the peer has ended a registration that is
        still needed: the regions are closed all the same, and `ProtocolError` is raised.
        """
        if invalidated is not None and type(invalidated) is not int:
            invalidated = integer("invalidated", invalidated, 0, MAX_STAG)
        is_expected = invalidated is None
        for region in regions:
            if not isinstance(region, MemoryRegion):
                raise TypeError(f"expected a MemoryRegion, not {type(region).__name__}")
        for region in regions:
            is_expected = is_expected or region.stag == invalidated
            region.close()
        if not is_expected:
            due = " or ".join(f"{region.stag:#010x}" for region in regions) or "none"
            raise ProtocolError(
                f"the peer's response invalidated STag {invalidated:#010x}, and {due} was expected"
            )

    def batch(self) -> Batch:
        """Returns a `Batch`, in whose `with` block you can post many work requests at once.

        They share system calls and TCP segments, which is quicker than posting them one by one.
        """
        return Batch(self._submit, self._fast)

    def disconnect(self, *, abrupt: bool = False) -> None:
        """Begins an orderly close, and returns without waiting for it.

        With `abrupt=True`, it resets the TCP connection at once, and all unfinished work is
        flushed.
        """
        if self._waitq.is_reentrant_call():
            self._transport.loop.call_later(0, lambda: self.disconnect(abrupt=abrupt))
            return
        with self._waitq.lock:
            self._qp.disconnect(abrupt=abrupt)

    def _submit(self, sends: Sequence[SendWork | Entry], receives: Sequence[Entry]) -> None:
        if self._waitq.is_reentrant_call():
            raise interrupted()
        with self._waitq.lock:
            self._qp.queues().submit(sends, receives)

    def _submit_entry(self, entry: Entry) -> None:
        if self._waitq.is_reentrant_call():
            raise interrupted()
        with self._waitq.lock:
            self._qp.queues().submit_entry(entry)

    def _own_cq(self) -> Any:
        with self._waitq.lock:
            self._qp.queues()
            self._cq = self._qp.cq()
            return self._cq

    @property
    def _channel(self) -> EventChannel | None:
        return self._qp.channel

    def _connect(
        self,
        host: str | None,
        port: int | None,
        sock: socket.socket | None,
        options: Mapping[str, Any],
    ) -> None:
        target = sockets.checked_target(host, port, sock, lowest_port=1)
        settings = self._qp.settings.for_set_up(options, None)
        if settings.follows_peer:
            raise ValueError(
                f"{settings.follows_peer[0]}='peer' is for a responder, which speaks second"
            )
        make_request(settings.offer)  # private data that is too long is an error at the call
        with self._waitq.lock:
            self._qp.connect(target, settings)

    def _accept(self, request: BaseRequest, options: Mapping[str, Any]) -> None:
        pending = pending_of(request)
        with pending.answering():
            settings = self._qp.settings.for_set_up(options, pending.settings)
            with self._waitq.lock:
                self._qp.check_unused()
                self._qp.accept(pending.claim_for_accept(settings, self._transport.loop), settings)


@contextmanager
def discarded_on_failure(connection: C) -> Iterator[C]:
    """For a connection that the caller has not been given, and so could never close.

    Its completion queues would otherwise keep it for good.
    """
    try:
        yield connection
    except BaseException:
        connection.disconnect(abrupt=True)
        raise


def is_the_clients_doing(error: Exception, connection: BaseConnection) -> bool:
    """Whether a server's handler has only passed on how its connection ended, which is logged."""
    reported = connection._transport.delivery.reported
    return isinstance(error, Error) and connection.error is not None and reported is not None
