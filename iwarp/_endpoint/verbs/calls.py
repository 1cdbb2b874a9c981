"""The socket-like calls, from where the engine could not finish one at once."""

from collections import deque
from math import inf

from iwarp._endpoint.engine.interface import OVERHEAD
from iwarp._endpoint.engine.results import Message
from iwarp._endpoint.queues.cq import RecvStall
from iwarp._endpoint.runtime.endings import to_raise
from iwarp._endpoint.runtime.loop import Steps, now
from iwarp._endpoint.transport.linger import HOLDING
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import Error, Timeout
from iwarp.rdmap._work import Atomic, ReadOrAtomic, SendWork

# A responder with no RTR to wait for keeps copies of this much until the initiator has spoken,
# since that may be the caller's own thread, which could never speak while the call waited.
_MAX_HELD = 256 * 1024


class Calls:
    """Its steps need the connection's lock, and its other methods take it."""

    __slots__ = ("_held", "_transport", "has_inbox", "returned")

    def __init__(self, transport: Transport) -> None:
        self._transport, self._held = transport, 0
        self.has_inbox = transport.resources.max_unread > 0
        self.returned: deque[Message] | None = None  # taken by calls that did not return them

    def failure(self, error: Error) -> Error:
        """What to raise for work that was flushed."""
        with self._transport.waitq.lock:  # after which the connection has its error too
            ending = self._transport.error if self._transport.ended else None
            self._transport.delivery.report(ending or error)
            return to_raise(ending or error)

    # Sends, Writes, Reads and atomics

    def finish(self, work: SendWork, deadline: float) -> Steps[None]:
        """Waits for work that the engine has been given. After any exception, call `abandon`."""
        transport = self._transport
        transport.attend()
        if work.done or self._hold(work):
            return
        if deadline < inf:
            yield (lambda: work.done), deadline
        else:
            yield from self._wait_unless_stalled(work)
        if not work.done and deadline == inf and isinstance(work, Atomic):
            yield from self._finish_stalled_atomic(work)
        transport.attend()
        if not work.done:
            self._time_out(work, stalled=deadline == inf)

    def abandon(self, work: SendWork) -> None:
        """The message goes whole or not at all, and the buffers are given back."""
        transport = self._transport
        if not work.done:
            with transport.waitq.lock:
                if not transport.verbs.withdraw(work):
                    transport.verbs.detach(work)
                transport.attend()

    def _hold(self, work: SendWork) -> bool:
        held = self._held + work.length + OVERHEAD
        is_held = self._transport.established and self._transport.engine.holding
        if not is_held or isinstance(work, ReadOrAtomic) or held > _MAX_HELD:
            return False
        self._held = held
        self._go_on_from_a_copy(work)
        return True

    def _go_on_from_a_copy(self, work: SendWork) -> None:
        """The call returns, so from now on a close or an exit waits for this work."""
        self._transport.engine.detach(work)
        self._transport.delivery.buffer(work)

    def _wait_unless_stalled(self, work: SendWork) -> Steps[None]:
        transport, engine = self._transport, self._transport.engine
        while not work.done:
            if not engine.paused:
                yield (lambda: work.done or engine.paused), inf
                continue
            before, until = transport.stall(), now() + RecvStall.TIMEOUT
            yield (lambda: work.done or not engine.paused), until
            if before and now() >= until and transport.stall() == before:
                return

    def _finish_stalled_atomic(self, work: Atomic) -> Steps[None]:
        """A `Timeout` would invite a second try, and this one may have been applied. So we read
        on past `max_unread`, as far as a peer needs to finish a Send and then answer."""
        transport, engine = self._transport, self._transport.engine
        if engine.withdraw(work):
            raise self._not_begun(work)
        extra = transport.resources.max_message + max(transport.resources.max_unread, 16 << 20)
        try:
            engine.widen(extra)
            transport.attend()
            yield from self._wait_unless_stalled(work)
        finally:
            engine.widen(-extra)
            transport.attend()
        if not work.done:
            name = type(work).__name__
            raise Error(f"the {name} was sent, so do not repeat it, but {self._why_late(work)}")

    def _why_late(self, work: SendWork) -> str:
        if stall := self._transport.stall():
            return str(stall)
        if self._transport.engine.holding:
            return HOLDING
        answered = isinstance(work, ReadOrAtomic)
        return "the peer has not answered" if answered else "the peer is not reading"

    def _not_begun(self, work: SendWork) -> Timeout:
        why = self._why_late(work)
        return Timeout(f"the {type(work).__name__} timed out before it began: {why}")

    def _time_out(self, work: SendWork, *, stalled: bool) -> None:
        engine, name, why = self._transport.engine, type(work).__name__, self._why_late(work)
        if engine.withdraw(work):
            raise self._not_begun(work)
        if isinstance(work, ReadOrAtomic):
            raise Timeout(f"the {name} timed out: {why}")
        if stalled or not engine.is_half_sent(work):
            # It cannot be taken back. What is left is at most a record, or else the caller set no
            # time limit, and would rather have it go on from a copy than lose the connection.
            self._go_on_from_a_copy(work)
        else:
            text = f"the {name} timed out half sent, so the connection was aborted: {why}"
            self._transport.fail(Timeout(text))

    # Receiving. A message goes to `taken`, from where `put_back` saves it if the call raises.

    def receive(self, taken: list[Message], deadline: float, *view: memoryview) -> Steps[None]:
        transport, is_late = self._transport, False
        if not self.has_inbox:
            raise ValueError("recv() needs a connection with receives='auto'")
        while True:
            transport.attend()
            if self.returned:
                taken += [self.returned[0]]  # no call comes between these, and so no Ctrl-C
                del self.returned[0]
                return
            transport.verbs.take(taken, 0, *view)
            if taken:
                return
            if error := transport.error:
                raise self.failure(error)
            if is_late:
                raise Timeout("no Send came in time")
            try:
                transport.receivers += 1
                yield self.has_news, deadline
            finally:
                transport.receivers -= 1
            is_late = now() >= deadline

    def has_news(self) -> object:
        transport = self._transport
        return transport.verbs.has_message() or self.returned or transport.error

    def fill(self, message: Message, view: memoryview) -> int:
        """Puts a message into the buffer of `recv_into`, unless the engine has done that."""
        length = len(message.data)
        if message.immediate is not None:
            raise ValueError("the next message is Immediate Data, which only recv() can return")
        if length > len(view):
            raise ValueError(
                f"the next message has {length} octets, too many for a buffer of"
                f" {len(view)}; it is still there to be received"
            )
        if type(message.data) is bytes:
            self._transport.verbs.end_loan(view)  # or this message would overwrite a later one
            view[:length] = message.data
        return length

    def put_back(self, taken: list[Message], view: memoryview | None = None) -> None:
        if self._transport.waitq.inherited:
            return
        if view is not None:
            self._transport.verbs.end_loan(view)
        if taken:
            with self._transport.waitq.lock:
                self.returned = self.returned or deque()
                self.returned.appendleft(taken[0]._replace(data=bytes(taken[0].data)))
                taken.clear()
                self._transport.waitq.notify()
