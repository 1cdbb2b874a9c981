"""The methods of a connection that never wait, and so are the same in both front ends."""

import socket
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._arguments import Buffer, integer
from iwarp._endpoint.cm.request import BaseRequest, pending_of
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queue_pair import QUICK_CLOSE_TIMEOUT, QueuePair
from iwarp._endpoint.queues.cq import BaseCompletionQueue, own_queue
from iwarp._endpoint.runtime.loop import EventLoop, Steps
from iwarp._endpoint.runtime.wait_queue import interrupted
from iwarp._endpoint.verbs.posting import Batch, Posting
from iwarp._errors import Error, ProtocolError
from iwarp._pins import unpin
from iwarp.ddp._memory import MemoryRegion, ProtectionDomain, open_window, register, rights_of
from iwarp.ddp._remote import MAX_STAG
from iwarp.ddp._spans import FileSpan
from iwarp.mpa import Negotiated
from iwarp.mpa._negotiation import make_request
from iwarp.rdmap._connection import NOT_ESTABLISHED
from iwarp.rdmap._counters import Counters
from iwarp.rdmap._work import Receive, SendWork

C = TypeVar("C", bound="BaseConnection")

# A handler that has just answered needs a moment to return, or to wait again. A server that closes
# gives it so long, and looks so often.
SETTLING, SETTLING_POLL = 0.25, 0.002


class BaseConnection(Posting):
    _is_served = False  # a server runs a handler for it

    def _loop_for(self, settings: Settings) -> EventLoop:
        """Raises if the front end cannot work with these settings."""
        raise NotImplementedError

    def _make(self, settings: Settings) -> None:
        self._qp = qp = QueuePair(self, self._loop_for(settings), settings)
        self._transport, self._calls, self._waitq = qp.transport, qp.calls, qp.transport.waitq
        self._cq: Any = settings.cq  # or its own, once that has been asked for

    def __del__(self) -> None:
        if hasattr(self, "_cq") and not sys.is_finalizing() and self._qp.drop():
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=2, source=self)

    def __repr__(self) -> str:
        peer = f" to {show(self.peer)}" if self.peer else ""
        return f"<{type(self).__name__}{peer}{', ended' if self.error else ''}>"

    @property
    def negotiated(self) -> Negotiated:
        """What the two sides agreed during set-up, and the peer's private data."""
        if negotiated := self._transport.negotiated:
            return negotiated
        raise ValueError("the connection was not established, so nothing is negotiated")

    @property
    def peer(self) -> Address | None:
        """The peer's host and port, or None before `connect` or `accept`."""
        return self._transport.peer

    @property
    def address(self) -> Address | None:
        """This end's host and port, or None before TCP is connected."""
        return self._transport.local

    @property
    def pd(self) -> ProtectionDomain:
        """The protection domain: the option `pd`, or else one that closes with the connection."""
        return self._qp.pd

    @property
    def error(self) -> Error | None:
        """The error that ended the connection, or None while it is usable.

        After an orderly close by either side, it is a `Closed`.
        """
        return self._transport.error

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
        buffer: Buffer | FileSpan,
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
        try:
            self._waitq.check_not_inherited()
            rights = rights_of(remote_read, remote_write, remote_atomic)
            return register(
                self._qp.pd, buffer, rights, offset, stag, self._transport.resources.buffers
            )
        except BaseException as error:
            del buffer
            unpin(error)
            raise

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
        rights = rights_of(remote_read, remote_write, remote_atomic)
        stream = self._transport.resources.buffers
        return open_window(self._qp.pd, region, start, length, rights, stream)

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

    def allow(self, *, remote_read: bool, remote_write: bool, remote_atomic: bool) -> None:
        """Limits what this connection's peer may do from now on, whatever a region would grant.

        A new connection allows all three.
        """
        transport = self._transport
        with self._waitq.lock:
            transport.resources.buffers.rights = rights_of(remote_read, remote_write, remote_atomic)
            if transport.stream:
                transport.engine.follow_rights()

    def batch(self) -> Batch:
        """Returns a `Batch`, in whose `with` block you can post many work requests at once.

        They share system calls and TCP segments, which is quicker than posting them one by one.
        """
        return Batch(self._submit)

    def disconnect(self, *, abrupt: bool = False) -> None:
        """Begins an orderly close, and returns without waiting for it.

        With `abrupt=True`, it resets the TCP connection at once, and all unfinished work is
        flushed.
        """
        if self._waitq.is_reentrant_call():
            self._transport.loop.call_soon(lambda: self.disconnect(abrupt=abrupt))
            return
        with self._waitq.lock:
            self._qp.disconnect(abrupt=abrupt)

    def terminate(self, layer: int, etype: int, code: int, *, reason: str = "as asked") -> None:
        """Ends the connection with a Terminate that has this cause, and flushes unfinished work.

        If a Send is waiting for a receive, the Terminate quotes its header. `reason` goes into the
        text of this side's `error`.
        """
        cause = (
            integer("layer", layer, 0, 15),
            integer("etype", etype, 0, 15),
            integer("code", code, 0, 255),
        )
        if self._waitq.is_reentrant_call():
            raise interrupted()
        with self._waitq.lock:
            if self._transport.stream:
                self._transport.terminate(cause, reason)
            elif not self.error:
                raise ValueError(NOT_ESTABLISHED)

    def resume(self) -> None:
        """Lets a connection with `receives="paced"` go on with the peer's messages."""
        if self._waitq.is_reentrant_call():
            raise interrupted()
        with self._waitq.lock:
            self._transport.resume()

    def _post(self, work: SendWork, id: Any, signalled: bool, fence: bool) -> None:
        work.context, work.signalled, work.fence = id, signalled, fence
        if self._waitq.is_reentrant_call():
            raise interrupted()
        self._transport.verbs.post((work,))

    def _post_receive(self, receive: Receive) -> None:
        self._submit((), (receive,))

    def _submit(self, sends: Sequence[SendWork], receives: Sequence[Receive]) -> None:
        if self._waitq.is_reentrant_call():
            raise interrupted()
        self._qp.post(sends, receives)

    def _own_cq(self, kind: type[BaseCompletionQueue]) -> Any:
        with self._waitq.lock:
            self._cq = self._cq or own_queue(kind, self._qp.own_channel(), self)
            return self._cq

    def _is_failure(self, error: BaseException) -> bool:
        """Whether a handler that ends with this has failed, and was not just told to stop."""
        return bool(error.code) if isinstance(error, SystemExit) else isinstance(error, Exception)

    def _close_timeout_after(self, error: BaseException) -> float | None:
        """For the close that ends a `with` block: Ctrl-C or a cancellation cannot wait."""
        if self._is_served and self._is_failure(error):
            # An orderly close would have the client take what it got for the whole.
            self._qp.failure = f"the handler raised {type(error).__name__}"
        return None if isinstance(error, Exception | SystemExit) else QUICK_CLOSE_TIMEOUT

    def _connect(
        self,
        host: str | None,
        port: int | None,
        sock: socket.socket | None,
        options: Mapping[str, Any],
        *,
        here: bool,
    ) -> Steps[None]:
        target = sockets.checked_target(host, port, sock, lowest_port=1)
        settings = self._qp.settings.for_set_up(options, None)
        if settings.follows_peer:
            raise ValueError(
                f"{settings.follows_peer[0]}='peer' is for a responder, which speaks second"
            )
        if settings.offer.private_data:
            make_request(settings.offer)  # too much of it is an error at the call
        with self._waitq.lock:
            return self._qp.connect(self, target, settings, here=here)

    def _accept(self, request: BaseRequest, options: Mapping[str, Any]) -> None:
        pending = pending_of(request)
        with pending.answering():
            settings = self._qp.settings.for_set_up(options, pending.settings)
            with self._waitq.lock:
                self._qp.check_unused()
                accepted = pending.claim_for_accept(self, settings, self._transport.loop)
                self._qp.accept(self, accepted, settings)


def accept_anew(kind: type[C], request: BaseRequest, options: Mapping[str, Any]) -> C:
    """Accepts with a new connection, whose options default to the listener's."""
    pending = pending_of(request)
    with pending.answering():
        listeners = pending.settings
        is_fresh = options or listeners.has_resources  # one of which may have been closed since
        settings = Settings({**listeners.given, **options}) if is_fresh else listeners
        connection = kind.__new__(kind)
        connection._make(settings)
        with discarded_on_failure(connection):
            connection._accept(request, {})
            return connection


@contextmanager
def discarded_on_failure(connection: C) -> Iterator[C]:
    """For a connection that the caller has not been given, and so could never close."""
    try:
        yield connection
    except BaseException:
        connection.disconnect(abrupt=True)
        raise


def mark_served(connection: BaseConnection) -> None:
    connection._is_served = True


def is_answering(connection: BaseConnection) -> bool:
    """Whether its handler is at work, and not waiting for the client."""
    transport = connection._transport
    if transport.error or transport.receivers or not transport.stream:
        return False
    # With nothing of its own under way, a wait for a completion can only be for a receive.
    return bool(transport.engine.posted) or not any(each.is_awaited for each in transport.channels)


def mark_cut(connection: BaseConnection) -> None:
    """A server is about to close it. The client must not take part of an answer for the whole."""
    if is_answering(connection):
        connection._qp.failure = "the server closed before its handler had finished"


def unmark_cut(connection: BaseConnection) -> None:
    connection._qp.failure = None


def log_failure(error: Exception, connection: BaseConnection, limited: log.RateLimiter) -> None:
    """For what a server's handler, or the close after it, has raised."""
    peer = connection.peer and show(connection.peer)
    if isinstance(error, Error) and connection._qp.close_failed:  # any client can cause this
        limited.warning("%s: %s", peer, error)
    elif not _is_the_clients_doing(error, connection):
        log.faults.exception("the handler for %s failed", peer)


def _is_the_clients_doing(error: Exception, connection: BaseConnection) -> bool:
    """Whether a server's handler has only passed on how its connection ended, which is logged."""
    transport = connection._transport
    reported = (
        transport.delivery.reported
        or (transport.stream and transport.engine.told)
        or any(channel.has_raised_end for channel in transport.channels)
    )
    return isinstance(error, Error) and connection.error is not None and bool(reported)
