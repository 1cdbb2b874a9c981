"""One connection from set-up to close, and where each of the state machine's events goes."""

import copy
import socket
from collections.abc import Callable
from math import inf

from iwarp import rdmap
from iwarp._addresses import Address, show
from iwarp._endpoint import events, log, sockets
from iwarp._endpoint.completions import BaseCompletionQueue
from iwarp._endpoint.dial import Dial
from iwarp._endpoint.events import Event, EventKind, Mailbox
from iwarp._endpoint.inbox import Inbox
from iwarp._endpoint.link import Link
from iwarp._endpoint.options import Settings
from iwarp._endpoint.receive_queues import ReceiveQueue
from iwarp._endpoint.request import Accepted
from iwarp._endpoint.runtime import AddressInfo, Runtime, Steps, deadline_after, now
from iwarp._endpoint.transfers import Transfers
from iwarp._endpoint.work_queues import WorkQueues
from iwarp._errors import Closed, Error, Terminated, Unreachable
from iwarp.rdmap._events import Event as MachineEvent
from iwarp.rdmap._receiver import Receives
from iwarp.rdmap._work import SendWork

BRIEFLY = 0.5  # the timeout of a close that is only to let last words out, such as a Terminate


def hurry(exception: type[BaseException]) -> float | None:
    """The timeout of the close that ends a `with` block: Ctrl-C or a cancellation cannot wait."""
    return None if issubclass(exception, Exception | SystemExit) else BRIEFLY


class _NoReceives:
    def take(self) -> None:
        return None


class Lifecycle:
    """Every method needs the lock of `link.monitor`."""

    def __init__(
        self,
        owner: object,
        runtime: Runtime,
        settings: Settings,
        make_cq: Callable[[int], BaseCompletionQueue],
    ) -> None:
        for cq in (settings.cq, settings.recv_cq, settings.srq and settings.srq.cq):
            if cq and cq._completions.runtime != runtime:
                raise ValueError("the completion queue belongs to another front end or event loop")
        self._owner, self.settings, self._make_cq = owner, settings, make_cq
        self._inbox: Inbox | None = None
        self._own_receives: ReceiveQueue | None = None
        receives: Receives = _NoReceives()
        if settings.srq:
            receives = settings.srq._queue
        elif settings.receives == "posted":
            receives = self._own_receives = ReceiveQueue(settings.recv_depth)
        elif settings.receives == "auto":
            receives = self._inbox = Inbox(settings.max_message, settings.max_unread)
        self.machine = rdmap.Connection(pd=settings.pd, receives=receives, mulpdu=settings.mulpdu)
        self.link = Link(self.machine, runtime, self._inbox, self._on_events)
        self.transfers = Transfers(self.link, self._inbox)
        self.mailbox: Mailbox | None = None
        self.peer: Address | None = None
        self.local: Address | None = None
        self._cq = settings.cq
        self._warnings: log.Ration | None = None  # its listener's
        self._queues: WorkQueues | None = None  # made when first needed, as many never need them
        self._dial: Dial | None = None
        self._dialled: AddressInfo | None = None
        self._established = self._disconnected = self.closed = False
        if settings.receives == "posted":
            self.queues()

    def cq(self) -> BaseCompletionQueue:
        self._cq = self._cq or self._make_cq(self.settings.send_depth + self.settings.recv_depth)
        return self._cq

    def queues(self) -> WorkQueues:
        if not self._queues:
            cq = self.cq()._completions
            self._queues = WorkQueues(
                self._owner,
                self.link,
                self.settings,
                self._own_receives,
                cq,
                self.transfers.blockage,
            )
        return self._queues

    # Set-up

    def check_unused(self) -> None:
        if self.peer or self.machine.error:
            raise ValueError("a Connection can connect or accept only once, and not after close()")

    def _begin(self, settings: Settings, peer: Address, mailbox: Mailbox | None) -> None:
        self.settings, self.peer = settings, peer
        if settings.on_event:
            self.mailbox = mailbox or Mailbox(self.link.runtime, None)
            self.mailbox.handler = settings.on_event

    def connect(self, target: Address | socket.socket, settings: Settings) -> None:
        self.check_unused()
        if isinstance(target, socket.socket):
            self._begin(settings, sockets.peer_of(target), None)
            self._initiate(target)
        else:
            self._begin(settings, target, None)
            self._start_dial()

    def _start_dial(self) -> None:
        assert self.peer
        self._dial = Dial(self.link.runtime, self.link.monitor, self.settings, self._on_dialled)
        self._dial.start(self.peer, self._dialled)

    def _on_dialled(self, result: tuple[socket.socket, AddressInfo] | Unreachable) -> None:
        self._dial = None
        if isinstance(result, Unreachable):
            if self._dialled:
                result.args = (f"the peer hung up on MPA revision 2, and then {result}",)
            self.link.abort(result)
            return
        sock, self._dialled = result
        self.peer = sockets.short(self._dialled[4])
        self._initiate(sock)

    def _initiate(self, sock: socket.socket) -> None:
        if self.settings.pcap and self.peer:
            sock = self.settings.pcap.tap(sock, self.peer, initiator=True)
        self._attach(sock)
        offer, timeout = self.settings.offer, self.settings.handshake_timeout
        self.machine.initiate(offer, now(), timeout=timeout, may_retry=bool(self._dialled))
        self.link.pump()

    def _attach(self, sock: socket.socket) -> None:
        self.link.attach(sock)
        if self.settings.keepalive:
            sockets.keep_alive(sock, self.settings.keepalive)
        self.local = sockets.short(sock.getsockname())

    def accept(self, accepted: Accepted, settings: Settings) -> None:
        sock, peer, received, mailbox, self._warnings, self.link.on_release = accepted
        self._begin(settings, peer, mailbox)
        if settings.pcap:
            sock = settings.pcap.tap(sock, peer, initiator=False, received=received)
        self._attach(sock)
        self.machine.receive_data(received, now())
        timeout, send_first = settings.handshake_timeout, settings.send_first
        self.machine.accept(settings.offer, now(), timeout=timeout, send_first=send_first)
        self.link.pump()

    def until_established(self) -> Steps[None]:
        try:
            yield (lambda: self._established or self.machine.error), inf
        except GeneratorExit:
            self.disconnect(abrupt=True)
            raise
        if not self._established:
            self.link.reported = self.machine.error
            assert self.machine.error
            raise copy.copy(self.machine.error)

    # Events

    def _on_events(self) -> None:
        pending = self.machine.events
        while pending:
            if isinstance(event := pending.popleft(), SendWork):
                (self._queues or self.queues()).sent(event)
            else:
                self._on_event(event)
        if self._queues:
            self._queues.publish()

    def _on_event(self, event: MachineEvent) -> None:
        if isinstance(event, rdmap.Receive):
            if not self._inbox:
                self.queues().received(event)
            elif not self._disconnected:
                self._inbox.add(event)
                self.link.paused = self._inbox.full
        elif isinstance(event, rdmap.Established):
            self._on_established(event)
        elif isinstance(event, rdmap.FallBack):
            self._log(log.WARNING, "%s; trying again with MPA revision 1", event.reason)
            self.link.release(sockets.reset)
            self._start_dial()
        elif isinstance(event, rdmap.Ended):
            self._on_ended(event.error)

    def _on_established(self, event: rdmap.Established) -> None:
        self._established, negotiated = True, event.negotiated
        if negotiated.fell_back:
            self._log(log.WARNING, "fell back to MPA revision %d", negotiated.revision)
        self._log(log.INFO, "established: %s", negotiated)
        if self.mailbox:
            data, ird, ord = negotiated.private_data, negotiated.peer_ird, negotiated.peer_ord
            kind, owner = EventKind.ESTABLISHED, self._owner
            self.mailbox.put(
                Event(kind=kind, connection=owner, private_data=data, ird=ird, ord=ord)
            )

    def _on_ended(self, error: Error) -> None:
        orderly = isinstance(error, Closed)
        self._log(log.INFO if orderly else log.WARNING, "ended: %s", error)
        if self._dial:
            self._dial.cancel()
            self._dial = None
        if self._queues:
            self._queues.flush()
        if self.closed:
            self._release_memory()
        # Whoever gives up during set-up knows that they did.
        if self.mailbox and (self._established or not self._disconnected):
            self.link.reported = error
            for event in events.ending(self._owner, error, established=self._established):
                self.mailbox.put(event)

    def _log(self, level: int, text: str, *values: object) -> None:
        if log.connections.isEnabledFor(level):
            peer = show(self.peer) if self.peer else "no peer"
            if self._warnings and level == log.WARNING:
                self._warnings.warning(f"%s: {text}", peer, *values)
            else:
                log.connections.log(level, f"%s: {text}", peer, *values)

    # The end

    @property
    def unsettled(self) -> bool:
        """Whether an exit with no close could lose what a call has reported as sent."""
        promised = self.link.promised
        return self.machine._nudging or bool(promised and not promised.done)

    def disconnect(self, *, abrupt: bool) -> None:
        self._disconnected = True
        if abrupt:
            self.link.abort(Closed("the connection was disconnected abruptly"))
        else:
            self.machine.close()
            self.link.pump()

    def close(self, timeout: float | None) -> Steps[None]:
        link, deadline = self.link, deadline_after(timeout)
        first, reported, self.closed = not self.closed, link.reported, True
        if self._inbox:
            self._inbox.clear()
        self.disconnect(abrupt=False)
        try:
            link.closer.unhurried = timeout is not None
            if link.sock:
                yield (lambda: not link.sock), deadline
            if link.sock:
                link.closer.give_up(f"the close timed out after {timeout:g} s")
        finally:
            link.closer.unhurried = False
            if self.machine.ended:
                self._release_memory()
        if first and (loss := self._unreported_loss(reported)):
            raise copy.copy(loss)

    def _release_memory(self) -> None:
        if not self.settings.pd:
            self.machine.pd.close()

    def _unreported_loss(self, reported: Error | None) -> Error | None:
        """Why something that a call has reported as sent may not have arrived."""
        error, promised = self.machine.error, self.link.promised
        if not self._established and not promised:
            return None
        refusal = error if isinstance(error, Terminated) and error.sender == "peer" else None
        loss = refusal or self.link.undelivered or (promised.error if promised else None)
        told = reported is loss or (reported and not isinstance(reported, Closed))
        return None if told else loss
