"""One connection's posted work: let in by the queues' depths, and turned into completions."""

from collections.abc import Sequence

from iwarp._endpoint.options import Settings
from iwarp._endpoint.queues.cq import Completion, Completions, Op, completions_of
from iwarp._endpoint.queues.inbox import RecvStall
from iwarp._endpoint.queues.rq import ReceiveQueue, completion_of, receives_of
from iwarp._endpoint.runtime.endings import afterwards
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import Error, QueueFull
from iwarp.rdmap import Receive
from iwarp.rdmap._entries import INVALIDATES, SOLICITS, UNDER_WAY, Entry
from iwarp.rdmap._work import Atomic, SendWork


class WorkQueues:
    """Every method needs the connection's lock."""

    def __init__(
        self,
        connection: object,
        transport: Transport,
        settings: Settings,
        own_receives: ReceiveQueue | None,
        cq: Completions,
        poller: object,
    ) -> None:
        self._connection, self._transport, self._receives = connection, transport, own_receives
        self._srq = receives_of(settings.srq) if settings.srq else None
        taken_from = self._srq or own_receives
        self._ring = taken_from if taken_from and taken_from.is_ring else None
        self._depth, self.poller = settings.send_depth, poller
        recv_cq = settings.srq.cq if settings.srq else settings.recv_cq
        self._send_cq, self._recv_cq = cq, completions_of(recv_cq) if recv_cq else cq
        self._sending = 0  # posted to the send queue, and not yet completed
        self._sent: list[Completion] = []
        self._received = self._sent if self._recv_cq is cq else []
        self._unsignalled = 0
        self._owns_cq = not settings.cq
        # A ring has no receives to flush, and only a connection's own queue raises its error.
        self._tells_end = settings.recv_size is not None and bool(settings.cq or settings.recv_cq)
        for queue in (self._send_cq, self._recv_cq):
            queue.attach(self)
        self._flushed = transport.protocol.ended
        if self._flushed:
            self.flush()

    def stall(self) -> RecvStall | None:
        return self._transport.stall() if self._sending else None

    def submit(self, sends: Sequence[SendWork | Entry], receives: Sequence[Entry]) -> None:
        """Posts all of the work, or raises and posts none."""
        if not self._transport.fast.reads:  # or else it is open, and any work will do
            self._transport.protocol.check([each for each in sends if isinstance(each, SendWork)])
        if self._sending + len(sends) > self._depth:
            raise QueueFull(f"the send queue is full: it is {self._depth} deep")
        if sends:
            self._send_cq.reserve(len(sends))
        if receives:
            try:
                self._post_receives(receives)
            except (Error, ValueError):
                self._send_cq.push([], len(sends))
                raise
        self._sending += len(sends)
        if sends:
            self._transport.post(sends, report=True)

    def submit_entry(self, entry: Entry) -> None:
        """The same for one entry, more quickly."""
        transport = self._transport
        if not transport.fast.lent or self._sending >= self._depth:
            self.submit((entry,), ())
            return
        self._send_cq.reserve(1)
        self._sending += 1
        transport.progress(0, (entry,))

    def _post_receives(self, receives: Sequence[Entry]) -> None:
        if self._srq:
            self._srq.post_shared(receives)
            return
        if self._receives is None:
            raise ValueError("post_recv() needs a connection with receives='posted'")
        self._receives.post(receives, self._recv_cq)
        if self._transport.protocol.ended:
            self.flush()

    def received(self, receive: Receive) -> None:
        """Notes finished work for `publish`, as `sent` does."""
        if self._ring and receive.error:
            self._ring.repost()
        else:
            completion = completion_of(receive, self._connection, with_data=bool(self._ring))
            self._received.append(completion)

    def sent(self, work: SendWork) -> None:
        self._sending -= 1
        id, op, signalled = work.context
        if work.error:
            self._transport.delivery.report(work.error)
            error = afterwards(work.error) if self._flushed else work.error
            self._sent.append(Completion(id, op, self._connection, 0, error))
        elif not signalled:
            self._unsignalled += 1
        else:
            self._sent.append(completion := Completion(id, op, self._connection, work.length))
            if isinstance(work, Atomic):
                completion.original = work.original

    def done(self, entry: Entry) -> None:
        """As `sent` or `received`, for what the fast path has both begun and finished."""
        (id, op, signalled), flags, opcode, data, length, stag, _, _, _, received, _ = entry
        if flags & UNDER_WAY:
            invalidated = stag if INVALIDATES[opcode] else None
            completion = Completion(id, op, self._connection, received, None, SOLICITS[opcode])
            completion.invalidated, completion.data = invalidated, data if self._ring else None
            self._received.append(completion)
            return
        self._sending -= 1
        if signalled:
            self._sent.append(Completion(id, op, self._connection, length))
        else:
            self._unsignalled += 1

    def done_unsignalled(self, count: int) -> None:
        self._sending -= count
        self._unsignalled += count

    def publish(self) -> None:
        if self._sent or self._unsignalled:
            if not self._send_cq.sole:
                self._send_cq.note_source(self)
            self._send_cq.push(self._sent, self._unsignalled, self._ring)
            self._sent.clear()
            self._unsignalled = 0
        if self._received:
            if not self._recv_cq.sole:
                self._recv_cq.note_source(self)
            self._recv_cq.push(self._received, 0, self._ring)
            self._received.clear()

    def flush(self) -> None:
        """Once the connection has ended, fails its own receives."""
        error = self._transport.protocol.error
        assert error
        is_first, self._flushed = not self._flushed, True
        told = error if is_first else afterwards(error)
        if self._receives and (flushed := self._receives.flush(told, self._connection)):
            self._transport.delivery.report(error)
            self._received += flushed
        self.publish()
        if is_first and self._tells_end and self._transport.protocol.negotiated:
            self._transport.delivery.report(error)
            self._recv_cq.push_unreserved(Completion(None, Op.RECV, self._connection, 0, error))
        for queue in (self._send_cq, self._recv_cq):
            queue.detach(self)
        if self._owns_cq:
            self._send_cq.end(error)
