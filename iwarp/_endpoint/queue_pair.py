"""One connection from set-up to close: all of it but the object that the application holds."""

import socket
from collections.abc import Callable, Sequence
from math import inf

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._endpoint.cm.handshake import Handshake
from iwarp._endpoint.cm.request import Accepted
from iwarp._endpoint.engine.interface import Resources
from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queues import events
from iwarp._endpoint.queues.cq import CompletionChannel, channel_of, new_completions
from iwarp._endpoint.queues.events import Event, EventChannel, EventKind
from iwarp._endpoint.queues.rq import ReceiveQueue, receives_of
from iwarp._endpoint.runtime.background import Background
from iwarp._endpoint.runtime.endings import afterwards, to_raise
from iwarp._endpoint.runtime.loop import EventLoop, Steps, deadline_after, now
from iwarp._endpoint.transport import exits
from iwarp._endpoint.transport.linger import Linger
from iwarp._endpoint.transport.transport import Transport
from iwarp._endpoint.verbs.calls import Calls
from iwarp._errors import Closed, Error
from iwarp.ddp._memory import ProtectionDomain
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.rdmap._work import Op, Receive, SendWork

QUICK_CLOSE_TIMEOUT = 0.5  # for a close that is only to let a last message out, such as a Terminate
_RECHECKS = 0.25, 30.0  # how soon, at first and at last, a dropped connection is looked at again


class QueuePair:
    """Every method needs the lock of `transport.waitq`, unless it says otherwise."""

    def __init__(self, owner: object, loop: EventLoop, settings: Settings) -> None:
        recv_cq = settings.srq.cq if settings.srq else settings.recv_cq
        given = [channel_of(cq) for cq in (settings.cq, recv_cq) if cq]
        if given and any(channel.loop != loop for channel in given):
            raise ValueError("the completion queue belongs to another front end or event loop")
        self.settings, self.pd = settings, settings.pd or ProtectionDomain()
        self._shared_channels = tuple(dict.fromkeys(given))
        self._own_channel: CompletionChannel | None = None  # made when first asked for
        if settings.cq:
            send_cq = given[0].completions
        else:
            send_cq = new_completions(settings.send_depth + settings.recv_depth)
        completions = given[-1].completions if recv_cq else send_cq
        self.rq = rq = receives_of(settings.srq) if settings.srq else None
        if settings.receives in ("posted", "paced") and not rq:
            self.rq = rq = ReceiveQueue(completions, settings.recv_depth, settings.recv_size)
        # Only a handler or a shared queue can give the application a connection that it dropped.
        self._owner = owner if given else None
        resources = Resources(
            buffers=TaggedBuffers(self.pd),
            send_cq=send_cq,
            recv_cq=completions,
            receives=rq.receives if rq else None,
            is_ring=bool(rq and rq.is_ring),
            paced=settings.receives == "paced",
            send_depth=settings.send_depth,
            recv_depth=rq.depth if rq else 0,
            max_message=settings.max_message,
            max_unread=settings.max_unread if settings.receives == "auto" else 0,
            mulpdu=settings.mulpdu,
            busy_poll=settings.busy_poll,
            connection=self._owner,
        )
        self.transport = Transport(loop, resources, self)
        self.transport.channels = self._shared_channels
        self.calls = Calls(self.transport)
        self.channel: EventChannel | None = None
        self.failure: str | None = None  # which a close is to tell the peer of
        self._accepted: Accepted | None = None
        self._linger: Linger | None = None  # made when the end begins
        self._cancel_handshake: Callable[[], object] | None = None
        self.close_failed = False
        self._disconnected = self._dropped = self._flushed = self.closed = False

    # Queues

    def own_channel(self) -> CompletionChannel:
        transport = self.transport
        if not self._own_channel:
            channel = CompletionChannel(transport.loop, transport.resources.send_cq, None)
            transport.channels = *self._shared_channels, channel
            self._own_channel = channel
            if transport.ended and transport.error:
                channel.end(transport.error)
            else:
                channel.attach(transport.resources.connection, transport)
        return self._own_channel

    def post(self, sends: Sequence[SendWork], receives: Sequence[Receive]) -> None:
        """This takes the lock if it needs it."""
        if not receives:
            self.transport.verbs.post(sends)
            return
        if not self.rq:
            raise ValueError("post_recv() needs a connection with receives='posted'")
        if sends:
            self.rq.check_open()
            self.transport.verbs.post(sends, receives)
        else:
            self.rq.post(receives)
        if self._flushed and (error := self.transport.error):
            with self.transport.waitq.lock:
                self._flush_receives(afterwards(error))
                self.transport.attend()

    def _flush_receives(self, error: Error) -> None:
        connection = self.transport.resources.connection
        if self.rq and not self.settings.srq and self.rq.flush(error, connection):
            self.transport.delivery.report(self.transport.error or error)

    # Set-up

    def check_unused(self) -> None:
        if self.transport.peer or self.transport.error:
            raise ValueError("a Connection can connect or accept only once, and not after close()")

    def _begin(
        self, owner: object, settings: Settings, peer: Address, channel: EventChannel | None
    ) -> None:
        transport = self.transport
        self.settings, transport.peer = settings, peer
        if settings.pcap:
            settings.pcap.begin()
        if settings.on_event:
            self.channel = channel or EventChannel(transport.loop, settings.on_event)
            self.channel.handler, self._owner = settings.on_event, owner
        for shared in self._shared_channels:
            shared.attach(transport.resources.connection, transport)

    def connect(
        self, owner: object, target: Address | socket.socket, settings: Settings, *, here: bool
    ) -> Steps[None]:
        """Returns steps that wait for the set-up. With `here`, they are the set-up too."""
        self.check_unused()
        peer = sockets.peer_of(target) if isinstance(target, socket.socket) else target
        self._begin(owner, settings, peer, None)
        steps = self._initiate(target)
        if here:
            self._cancel_handshake = steps.close
            return self._until_established(steps)
        background = Background(self.transport.loop, self.transport.waitq, steps)
        self._cancel_handshake = background.close
        background.step()
        return self._until_established(None)

    def _initiate(self, target: Address | socket.socket) -> Steps[None]:
        transport = self.transport
        try:
            try:
                agreed = yield from Handshake(transport, self.settings, self._on_fall_back).run(
                    target
                )
            finally:
                self._cancel_handshake = None
        except Error as error:
            transport.abort(error.with_traceback(None), sockets.close_quietly)
            return
        lost_rtr = agreed.negotiated.fell_back and bool(self.settings.offer.rtr)
        stream = transport.open(agreed.negotiated, None)
        stream.initiate(now(), echoed=agreed.echoed, lost_rtr=lost_rtr)
        exits.add(self)
        transport.start(b"", agreed.early, awaited=not self._owner)

    def _until_established(self, handshake: Steps[None] | None) -> Steps[None]:
        transport = self.transport
        if handshake:
            yield from handshake
        if not (transport.established or transport.error):
            yield (lambda: transport.established or transport.error), inf
        if not transport.established:
            assert transport.error
            raise self.calls.failure(transport.error)

    def accept(self, owner: object, accepted: Accepted, settings: Settings) -> None:
        transport, sock, budget = self.transport, accepted.sock, accepted.shared.budget
        self._accepted, transport.sock = accepted, sock
        self._begin(owner, settings, accepted.peer, accepted.channel)
        if settings.pcap:
            sock = settings.pcap.tap(
                sock, accepted.peer, initiator=False, received=accepted.received
            )
        transport.attach(sock, settings)
        transport.set_up_received.octets = accepted.request_size
        stream = transport.open(accepted.negotiated, budget.budget)
        stream.respond(now(), settings.handshake_timeout, settings.send_first)
        budget.join(transport)
        exits.add(self)
        early = accepted.received[accepted.request_size :]
        transport.start(accepted.reply, early, awaited=not self._owner)

    # What the transport tells

    def _on_fall_back(self, reason: str) -> None:
        self._log(log.WARNING, "%s; trying again with MPA revision 1", reason)

    def on_established(self) -> None:
        negotiated = self.transport.negotiated
        assert negotiated
        if negotiated.fell_back:
            self._log(log.WARNING, "fell back to MPA revision %d", negotiated.revision)
        self._log(log.INFO, "established: %s", negotiated)
        self._log(log.DEBUG, "its engine is %s", type(self.transport.engine).__name__)
        if self.channel:
            data, ird, ord = negotiated.private_data, negotiated.peer_ird, negotiated.peer_ord
            kind, owner = EventKind.ESTABLISHED, self._owner
            self.channel.put(
                Event(kind=kind, connection=owner, private_data=data, ird=ird, ord=ord)
            )

    def on_receive_wanted(self) -> None:
        if self.channel:
            self.channel.put(Event(kind=EventKind.RECEIVE_WANTED, connection=self._owner))

    def on_starved(self) -> None:
        assert self._accepted
        self._accepted.shared.budget.on_starved(self.transport)

    def on_ended(self, error: Error) -> None:
        transport, settings = self.transport, self.settings
        self._log(log.INFO if isinstance(error, Closed) else log.WARNING, "ended: %s", error)
        connection, self._flushed = transport.resources.connection, True
        self._flush_receives(error)
        # A ring has no receives to flush, and only a connection's own queue raises its error.
        if settings.recv_size is not None and self._shared_channels and transport.negotiated:
            transport.delivery.report(error)
            transport.resources.recv_cq.insert(
                Completion(None, Op.RECV, connection, 0, error), False
            )
        for channel in transport.channels:
            channel.attach(connection, None)
        if self._own_channel:
            self._own_channel.end(error)
        self._release_memory()
        # Whoever gives up during set-up knows that they did.
        if self.channel and (transport.established or not self._disconnected):
            transport.delivery.report(error)
            for event in events.ending(self._owner, error, established=transport.established):
                self.channel.put(event)
        self._owner = None

    def on_ending(self) -> None:
        self._lingering().advance()

    def on_release(self) -> None:
        exits.remove(self)
        if self._accepted:
            self._accepted.shared.budget.leave(self.transport)
            self._accepted.leave()
        if self._linger:
            self._linger.stop()

    def _log(self, level: int, text: str, *values: object) -> None:
        if log.connections.isEnabledFor(level):
            peer = show(self.transport.peer) if self.transport.peer else "no peer"
            if self._accepted and level == log.WARNING:
                self._accepted.shared.warnings.warning(f"%s: {text}", peer, *values)
            else:
                log.connections.log(level, f"%s: {text}", peer, *values)

    # The end

    def _lingering(self) -> Linger:
        assert self.transport.stream
        self._linger = self._linger or Linger(self.transport, self.transport.stream)
        return self._linger

    def disconnect(self, *, abrupt: bool) -> None:
        transport, self._disconnected = self.transport, True
        if self._cancel_handshake:
            self._cancel_handshake()
        if abrupt:
            transport.abort(Closed("the connection was disconnected abruptly"))
        elif transport.stream:
            transport.close(self.failure)
        else:
            error = Closed("the connection was closed during set-up")
            transport.abort(error, sockets.close_quietly)

    def close(self, timeout: float | None) -> Steps[None]:
        transport, deadline = self.transport, deadline_after(timeout)
        first, reported, self.closed = not self.closed, transport.delivery.reported, True
        if transport.stream:
            reported = transport.error if transport.engine.told else reported
            transport.engine.discard()
        self.calls.returned = None
        self.disconnect(abrupt=False)
        try:
            if transport.sock:
                yield from self._lingering().wait(timeout, deadline)
        finally:
            if transport.ended or transport.given_up:
                self._release_memory()
        refusal = transport.error if transport.established else None
        if first and (loss := transport.delivery.unreported_loss(refusal, reported)):
            self.close_failed = True
            raise to_raise(loss)

    def _release_memory(self) -> None:
        if self.settings.pd or self._dropped:  # others may be using the domain
            self.transport.resources.buffers.revoke_all()
        elif self.closed:
            self.pd.close()

    # With nobody to close it. These take the lock themselves.

    def drop(self) -> bool:
        """Nobody holds the connection any more. Returns whether that closes it.

        A finalizer may run in the middle of anything, so this only looks, and leaves the rest to
        the event loop.
        """
        transport = self.transport
        if transport.waitq.inherited or (self.closed and not transport.resources.buffers.entries):
            return False
        self._dropped = True
        closes = bool(transport.peer and not transport.error and not self._is_of_use)
        if transport.loop.is_closed:
            self.abandon()
        else:
            transport.loop.call_soon(lambda: self._close_if_useless(_RECHECKS[0]))
        return closes

    @property
    def _is_of_use(self) -> bool:
        transport = self.transport
        if not transport.stream or transport.error:
            return False
        has_work = transport.engine.posted or (self.rq and self.rq.receives.count)
        return bool(has_work or transport.resources.buffers.any_open)

    def _close_if_useless(self, interval: float) -> None:
        transport, later = self.transport, min(2 * interval, _RECHECKS[1])
        with transport.waitq.lock:
            if not self._is_of_use:
                self.abandon()
                return
            transport.engine.discard()  # which nobody could read, and which could hide a FIN
            transport.attend()
            transport.loop.call_later(interval, lambda: self._close_if_useless(later))

    def abandon(self) -> None:
        transport = self.transport
        with transport.waitq.lock:
            if transport.stream:
                transport.engine.discard()
            self.disconnect(abrupt=False)
            if transport.ended:
                self._release_memory()
            is_quiet = transport.sent_fin and not exits.owed(transport)
            if transport.sock and transport.error and is_quiet:
                transport.abort(transport.error, sockets.close_quietly)

    def turn(self) -> None:
        self.transport.on_timer()
        if self._linger:
            self._linger.check()
