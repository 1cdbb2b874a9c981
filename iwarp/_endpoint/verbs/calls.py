"""The socket-like calls: each does one thing and waits for it."""

from math import inf
from typing import Literal, TypeVar

from iwarp._endpoint.queues.inbox import Inbox, Message, RecvStall
from iwarp._endpoint.runtime.endings import to_raise
from iwarp._endpoint.runtime.loop import Steps, deadline_after, now
from iwarp._endpoint.transport.linger import HOLDING
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import Error, Timeout
from iwarp.rdmap._entries import Entry
from iwarp.rdmap._work import ReadOrAtomic, SendWork, wqe_of

W = TypeVar("W", bound=SendWork)

# A responder that may not send yet keeps copies of this much, so that its caller need not wait.
_MAX_HELD = 256 * 1024


class Calls:
    __slots__ = ("_held", "_inbox", "_protocol", "_transport", "has_inbox")

    def __init__(self, transport: Transport, inbox: Inbox | None) -> None:
        self._transport, self._protocol, self._inbox = transport, transport.protocol, inbox
        self._held, self.has_inbox = 0, inbox is not None

    def _failure(self, error: Error) -> Error:
        self._transport.delivery.report(error)
        return to_raise(error)

    # Sends, Writes, Reads and atomics

    def perform(self, work: W, timeout: float | None) -> Steps[W]:
        deadline = deadline_after(timeout)
        self._protocol.check((work,))
        try:
            self._transport.post((work,), report=False)
            if not (work.done or self._hold(work)):
                yield from self._wait_for(work, deadline)
        except BaseException:
            self._cancel(work)
            raise
        if work.error:
            raise self._failure(work.error)
        return work

    def resume(self, expected: list[SendWork], deadline: float) -> Steps[SendWork]:
        """Waits for work that the fast path has taken, and will put in `expected`.

        After any exception, even one that comes before this begins, call `abandon`.
        """
        self._transport.progress()
        if not expected:
            yield (lambda: expected), deadline
        if not expected:
            self._transport.reclaim()
            self._transport.progress()
        yield from self._wait_for(work := expected[0], deadline)
        if work.error:
            raise self._failure(work.error)
        return work

    def abandon(self, expected: list[SendWork]) -> None:
        if not expected:
            self._transport.reclaim()
            self._transport.progress()
        if expected:
            self._cancel(expected[0])

    def _cancel(self, work: SendWork) -> None:
        """The message goes whole or not at all, and the buffers are given back."""
        if not work.done:
            self._transport.reclaim()
            if not (work.done or self._protocol.withdraw(work)):
                wqe_of(work).detach()
            self._transport.progress()  # what waited behind it may now go

    def _hold(self, work: SendWork) -> bool:
        held = self._held + work.length + 512
        if not self._protocol.holding or isinstance(work, ReadOrAtomic) or held > _MAX_HELD:
            return False
        self._held = held
        self._transport.delivery.buffer(work)
        return True

    def _wait_for(self, work: SendWork, deadline: float) -> Steps[None]:
        transport = self._transport
        if deadline < inf:
            yield (lambda: work.done), deadline
        while not work.done and deadline == inf:
            if not transport.paused:
                yield (lambda: work.done or transport.paused), inf
                continue
            before = transport.stall()
            yield (lambda: work.done or not transport.paused), now() + RecvStall.TIMEOUT
            if transport.stall() == before:
                break
        if not work.done:
            transport.reclaim()
            try:
                if not work.done:
                    self._time_out(work, stalled=deadline == inf)
            finally:
                transport.progress()

    def _time_out(self, work: SendWork, *, stalled: bool) -> None:
        name, answered = type(work).__name__, isinstance(work, ReadOrAtomic)
        why = "the peer has not answered" if answered else "the peer is not reading"
        if stall := self._transport.stall():
            why = str(stall)
        elif self._protocol.holding:
            why = HOLDING
        if self._protocol.withdraw(work):
            raise Timeout(f"the {name} timed out before it began: {why}")
        if answered:
            wqe_of(work).detach()
            raise Timeout(f"the {name} timed out: {why}")
        if stalled or not wqe_of(work).half_sent:
            # It cannot be taken back. What is left is at most a record, or else the caller set no
            # time limit, and would rather have it go on from a copy than lose the connection.
            self._transport.delivery.buffer(work)
            return
        error = Timeout(f"the {name} timed out half sent, so the connection was aborted: {why}")
        self._transport.abort(error)

    # Receiving

    def recv(self, deadline: float) -> Steps[Message]:
        inbox, fast, late = self._checked_inbox(), self._transport.fast, False
        while not inbox.unread:
            if entry := self.take():
                return fast.message(entry)
            late = yield from self._wait_for_send(deadline, late)
        message = inbox.pop()
        self._resume(inbox)
        return message

    def recv_into(self, view: memoryview, deadline: float) -> Steps[int]:
        inbox, late = self._checked_inbox(), False
        try:
            while not inbox.unread:
                if entry := self.take(view):
                    return self._transport.fast.length(entry)
                if entry is False:  # the inbox says what is wrong
                    self._transport.reclaim()
                    self._transport.progress()
                    continue
                inbox.lend(view)
                late = yield from self._wait_for_send(deadline, late)
            length = inbox.pop_into(view)
        finally:
            self.take_back(view)
        self._resume(inbox)
        return length

    def _wait_for_send(self, deadline: float, late: bool) -> Steps[bool]:
        if error := self._protocol.error:
            raise self._failure(error)
        if late:
            raise Timeout("no Send came in time")
        fast, lends = self._transport.fast, self._transport.fast.lends
        try:
            fast.wanted += 1
            if fast.lent:
                self._transport.progress()  # which tells it so
            # A fast path that is lent anew must be given the caller's buffer again.
            yield (lambda: self.has_news() or fast.lends != lends), deadline
        finally:
            fast.wanted -= 1
        return now() >= deadline

    def take(self, *into: memoryview) -> Entry | Literal[False] | None:
        """The fast path's oldest unread Send, unless the inbox has an older one."""
        fast = self._transport.fast
        entry = fast.native.take(0, *into) if fast.lent else None
        if entry is None:
            fast.has_unread = False
        return entry

    def take_back(self, view: memoryview) -> None:
        if self._inbox:
            self._inbox.take_back(view)
        self._transport.fast.end_loan(view)

    def _checked_inbox(self) -> Inbox:
        if self._inbox is None:
            raise ValueError("recv() needs a connection with receives='auto'")
        return self._inbox

    def has_news(self) -> object:
        inbox = self._inbox
        return self._transport.fast.has_unread or (inbox and inbox.unread) or self._protocol.error

    def _resume(self, inbox: Inbox) -> None:
        """The fast path, too, must know how much the inbox holds."""
        if self._transport.fast.lent or (self._transport.paused and not inbox.full):
            self._transport.progress()
