"""One connection from set-up to close, and where each of the state machine's events goes."""

import socket
from collections.abc import Callable
from math import inf
from typing import Any

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._endpoint.cm.connector import Connector
from iwarp._endpoint.cm.request import Accepted
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queues import events
from iwarp._endpoint.queues.cq import BaseCompletionQueue, completions_of
from iwarp._endpoint.queues.events import Event, EventChannel, EventKind
from iwarp._endpoint.queues.inbox import Inbox
from iwarp._endpoint.queues.rq import ReceiveQueue, receives_of
from iwarp._endpoint.runtime.endings import to_raise
from iwarp._endpoint.runtime.loop import EventLoop, Steps, deadline_after, now
from iwarp._endpoint.transport.fast_path import FastPath
from iwarp._endpoint.transport.linger import Linger
from iwarp._endpoint.transport.transport import Transport
from iwarp._endpoint.verbs.calls import Calls
from iwarp._endpoint.verbs.work_queues import WorkQueues
from iwarp._errors import Closed, Error, Unreachable
from iwarp._sockets import AddressInfo
from iwarp.rdmap import Ended, Established, FallBack, Receive
from iwarp.rdmap._events import Event as ProtocolEvent
from iwarp.rdmap._receiver import Receives
from iwarp.rdmap._stream import Stream
from iwarp.rdmap._work import SendWork

QUICK_CLOSE_TIMEOUT = 0.5  # for a close that is only to let a last message out, such as a Terminate


def close_timeout_for(exception: type[BaseException]) -> float | None:
    """The timeout of the close that ends a `with` block: Ctrl-C or a cancellation cannot wait."""
    return None if issubclass(exception, Exception | SystemExit) else QUICK_CLOSE_TIMEOUT


class _NoReceives:
    def take(self) -> None:
        return None


class QueuePair:
    """Every method needs the lock of `transport.waitq`."""

    def __init__(
        self,
        owner: object,
        loop: EventLoop,
        settings: Settings,
        make_cq: Callable[[int], BaseCompletionQueue],
        make_poller: Callable[[Transport, Settings], object],
    ) -> None:
        for cq in (settings.cq, settings.recv_cq, settings.srq and settings.srq.cq):
            if cq and completions_of(cq).loop != loop:
                raise ValueError("the completion queue belongs to another front end or event loop")
        self._owner, self.settings, self._make_cq = owner, settings, make_cq
        self._inbox: Inbox | None = None
        self._own_receives: ReceiveQueue | None = None
        receives: Receives = _NoReceives()
        if settings.srq:
            receives = receives_of(settings.srq)
        elif settings.receives == "posted":
            receives = self._own_receives = ReceiveQueue(settings.recv_depth, settings.recv_size)
        elif settings.receives == "auto":
            receives = self._inbox = Inbox(settings.max_message, settings.max_unread)
        self.protocol = Stream(pd=settings.pd, receives=receives, mulpdu=settings.mulpdu)
        posted = receives.posted if isinstance(receives, ReceiveQueue) else None
        fast = FastPath(self.protocol, loop, self._inbox, posted, settings.busy_poll)
        self.transport = Transport(self.protocol, loop, self._inbox, self, fast)
        self.poller = make_poller(self.transport, settings)
        self.calls = Calls(self.transport, self._inbox)
        self.channel: EventChannel | None = None
        self.peer: Address | None = None
        self.local: Address | None = None
        self._cq = settings.cq
        self._warnings: log.RateLimiter | None = None  # its listener's
        self._queues: WorkQueues | None = None  # made when first needed, as many never need them
        self._linger: Linger | None = None  # made when the end begins
        self._on_release: Callable[[], None] | None = None  # tells its listener
        self._connector: Connector | None = None
        self._connected_to: AddressInfo | None = None
        self._established = self._disconnected = self.closed = False
        if settings.receives == "posted":
            self.queues()

    def cq(self) -> BaseCompletionQueue:
        self._cq = self._cq or self._make_cq(self.settings.send_depth + self.settings.recv_depth)
        return self._cq

    def queues(self) -> WorkQueues:
        if not self._queues:
            cq = completions_of(self.cq())
            self._queues = WorkQueues(
                self._owner,
                self.transport,
                self.settings,
                self._own_receives,
                cq,
                self.poller,
            )
        return self._queues

    # Set-up

    def check_unused(self) -> None:
        if self.peer or self.protocol.error:
            raise ValueError("a Connection can connect or accept only once, and not after close()")

    def _begin(self, settings: Settings, peer: Address, channel: EventChannel | None) -> None:
        self.settings, self.peer = settings, peer
        if settings.pcap:
            settings.pcap.begin()
        if settings.on_event:
            self.channel = channel or EventChannel(self.transport.loop, None)
            self.channel.handler = settings.on_event

    def connect(self, target: Address | socket.socket, settings: Settings) -> None:
        self.check_unused()
        if isinstance(target, socket.socket):
            self._begin(settings, sockets.peer_of(target), None)
            self._initiate(target)
        else:
            self._begin(settings, target, None)
            self._start_connector()

    def _start_connector(self) -> None:
        assert self.peer
        self._connector = Connector(
            self.transport.loop, self.transport.waitq, self.settings, self._on_connected
        )
        self._connector.start(self.peer, self._connected_to)

    def _on_connected(self, result: tuple[socket.socket, AddressInfo] | Unreachable) -> None:
        self._connector = None
        if isinstance(result, Unreachable):
            if self._connected_to:
                result.args = (f"the peer hung up on MPA revision 2, and then {result}",)
            self.transport.abort(result)
            return
        sock, self._connected_to = result
        self.peer = sockets.short(self._connected_to[4])
        self._initiate(sock)

    def _initiate(self, sock: socket.socket) -> None:
        if self.settings.pcap and self.peer:
            sock = self.settings.pcap.tap(sock, self.peer, initiator=True)
        self._attach(sock, given=not self._connected_to)
        offer, timeout = self.settings.offer, self.settings.handshake_timeout
        self.protocol.initiate(offer, now(), timeout=timeout, may_retry=bool(self._connected_to))
        self.transport.progress()

    def _attach(self, sock: socket.socket, *, given: bool = False) -> None:
        self.transport.attach(sock, given=given)
        if self.settings.keepalive:
            sockets.keep_alive(sock, self.settings.keepalive)
        self.local = sockets.short(sock.getsockname())

    def accept(self, accepted: Accepted, settings: Settings) -> None:
        sock, peer, offer, received, channel, self._warnings, self._on_release = accepted
        self._begin(settings, peer, channel)
        if settings.pcap:
            sock = settings.pcap.tap(sock, peer, initiator=False, received=received)
        self._attach(sock)
        self.protocol.receive_data(received, now())
        timeout, send_first = settings.handshake_timeout, settings.send_first
        self.protocol.accept(offer, now(), timeout=timeout, send_first=send_first)
        self.transport.progress()

    def until_established(self) -> Steps[None]:
        try:
            yield (lambda: self._established or self.protocol.error), inf
        except GeneratorExit:
            self.disconnect(abrupt=True)
            raise
        if not self._established:
            assert self.protocol.error
            self.transport.delivery.report(self.protocol.error)
            raise to_raise(self.protocol.error)

    # Events

    def on_events(self) -> None:
        pending: Any = self.protocol.events
        while pending:
            if isinstance(event := pending.popleft(), tuple):
                (self._queues or self.queues()).done(event)
            elif isinstance(event, int):
                (self._queues or self.queues()).done_unsignalled(event)
            elif isinstance(event, SendWork):
                (self._queues or self.queues()).sent(event)
            else:
                self._on_event(event)
        if self._queues:
            self._queues.publish()

    def _on_event(self, event: ProtocolEvent) -> None:
        if isinstance(event, Receive):
            if not self._inbox:
                self.queues().received(event)
            elif not self._disconnected:
                self._inbox.add(event)
        elif isinstance(event, Established):
            self._on_established(event)
        elif isinstance(event, FallBack):
            self._log(log.WARNING, "%s; trying again with MPA revision 1", event.reason)
            self.transport.release(sockets.reset)
            self._start_connector()
        elif isinstance(event, Ended):
            self._on_ended(event.error)

    def _on_established(self, event: Established) -> None:
        self._established, negotiated = True, event.negotiated
        if negotiated.fell_back:
            self._log(log.WARNING, "fell back to MPA revision %d", negotiated.revision)
        self._log(log.INFO, "established: %s", negotiated)
        if self.channel:
            data, ird, ord = negotiated.private_data, negotiated.peer_ird, negotiated.peer_ord
            kind, owner = EventKind.ESTABLISHED, self._owner
            self.channel.put(
                Event(kind=kind, connection=owner, private_data=data, ird=ird, ord=ord)
            )

    def _on_ended(self, error: Error) -> None:
        orderly = isinstance(error, Closed)
        self._log(log.INFO if orderly else log.WARNING, "ended: %s", error)
        if carried := self.transport.fast.fpdus:
            counters = self.protocol.counters
            fpdus = counters.fpdus_sent + counters.fpdus_received
            self._log(log.DEBUG, "the fast path carried %d of %d FPDUs", carried, fpdus)
        if self._connector:
            self._connector.cancel()
            self._connector = None
        if self._queues:
            self._queues.flush()
        if self.closed:
            self._release_memory()
        # Whoever gives up during set-up knows that they did.
        if self.channel and (self._established or not self._disconnected):
            self.transport.delivery.report(error)
            for event in events.ending(self._owner, error, established=self._established):
                self.channel.put(event)

    def _log(self, level: int, text: str, *values: object) -> None:
        if log.connections.isEnabledFor(level):
            peer = show(self.peer) if self.peer else "no peer"
            if self._warnings and level == log.WARNING:
                self._warnings.warning(f"%s: {text}", peer, *values)
            else:
                log.connections.log(level, f"%s: {text}", peer, *values)

    # The end

    def on_ending(self, writing: bool) -> None:
        self._lingering().advance(writing)

    def on_release(self) -> None:
        if self._on_release:
            self._on_release()
        if self._linger:
            self._linger.stop()

    def _lingering(self) -> Linger:
        self._linger = self._linger or Linger(self.transport)
        return self._linger

    @property
    def has_buffered_sends(self) -> bool:
        """Whether an exit with no close could lose what a call has reported as sent."""
        return self.protocol.waking_peer or self.transport.delivery.has_buffered_send

    def disconnect(self, *, abrupt: bool) -> None:
        self._disconnected = True
        if abrupt:
            self.transport.abort(Closed("the connection was disconnected abruptly"))
        else:
            self.transport.close()

    def close(self, timeout: float | None) -> Steps[None]:
        transport, linger, deadline = self.transport, self._lingering(), deadline_after(timeout)
        first, reported, self.closed = not self.closed, transport.delivery.reported, True
        self.disconnect(abrupt=False)
        if self._inbox:
            self._inbox.clear()
        try:
            yield from linger.wait(timeout, deadline)
        finally:
            if self.protocol.ended:
                self._release_memory()
        refusal = self.protocol.error if self._established else None
        if first and (loss := transport.delivery.unreported_loss(refusal, reported)):
            raise to_raise(loss)

    def _release_memory(self) -> None:
        if not self.settings.pd:
            self.protocol.pd.close()
