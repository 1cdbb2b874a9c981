"""The socket-like calls: each does one thing and waits for it."""

import copy
from math import inf
from typing import TypeVar

from iwarp._endpoint.queues.inbox import Inbox, Message, RecvStall
from iwarp._endpoint.runtime.loop import Steps, deadline_after, now
from iwarp._endpoint.transport.linger import HOLDING
from iwarp._endpoint.transport.transport import Transport
from iwarp._errors import Error, Timeout
from iwarp.rdmap._work import ReadOrAtomic, SendWork, wqe_of

W = TypeVar("W", bound=SendWork)

# A responder that may not send yet keeps copies of this much, so that its caller need not wait.
_MAX_HELD = 256 * 1024


class Calls:
    __slots__ = ("_held", "_inbox", "_protocol", "_transport")

    def __init__(self, transport: Transport, inbox: Inbox | None) -> None:
        self._transport, self._protocol, self._inbox = transport, transport.protocol, inbox
        self._held = 0

    def _failure(self, error: Error) -> Error:
        self._transport.delivery.report(error)
        return copy.copy(error)  # one exception raised in many places would gather tracebacks

    # Sends, Writes, Reads and atomics

    def perform(self, work: W, timeout: float | None) -> Steps[W]:
        deadline = deadline_after(timeout)
        self._protocol.check((work,))
        try:
            self._transport.post((work,), report=False)
            if not (work.done or self._hold(work)):
                yield from self._wait_for(work, deadline)
        except BaseException:
            # If cancelled, the message goes whole or not at all, and the buffers are given back.
            if not (work.done or self._withdraw(work)):
                wqe_of(work).detach()
            raise
        if work.error:
            raise self._failure(work.error)
        return work

    def _withdraw(self, work: SendWork) -> bool:
        if withdrawn := self._protocol.withdraw(work):
            self._transport.progress()  # what waited behind it may now go
        return withdrawn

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
            self._time_out(work)

    def _time_out(self, work: SendWork) -> None:
        name, answered = type(work).__name__, isinstance(work, ReadOrAtomic)
        why = "the peer has not answered" if answered else "the peer is not reading"
        if stall := self._transport.stall():
            why = str(stall)
        elif self._protocol.holding:
            why = HOLDING
        if self._withdraw(work):
            raise Timeout(f"the {name} timed out before it began: {why}")
        if answered:
            wqe_of(work).detach()
            raise Timeout(f"the {name} timed out: {why}")
        if not wqe_of(work).half_sent:
            # What is left is at most a record, which cannot be taken back.
            self._transport.delivery.buffer(work)
            return
        error = Timeout(f"the {name} timed out half sent, so the connection was aborted: {why}")
        self._transport.abort(error)

    # Receiving

    def recv(self, timeout: float | None) -> Steps[Message]:
        inbox, deadline = self._checked_inbox(), deadline_after(timeout)
        if not self._has_news():
            yield self._has_news, deadline
        if not inbox.unread:
            raise self._nothing_came()
        message = inbox.pop()
        self._resume(inbox)
        return message

    def recv_into(self, view: memoryview, timeout: float | None) -> Steps[int]:
        inbox, deadline = self._checked_inbox(), deadline_after(timeout)
        try:
            if not self._has_news():
                inbox.lend(view)
                yield self._has_news, deadline
            if not inbox.unread:
                raise self._nothing_came()
            length = inbox.pop_into(view)
        finally:
            inbox.take_back(view)
        self._resume(inbox)
        return length

    def take_back(self, view: memoryview) -> None:
        if self._inbox:
            self._inbox.take_back(view)

    def _checked_inbox(self) -> Inbox:
        if self._inbox is None:
            raise ValueError("recv() needs a connection with receives='auto'")
        return self._inbox

    def _has_news(self) -> object:
        return (self._inbox and self._inbox.unread) or self._protocol.error

    def _nothing_came(self) -> Error:
        error = self._protocol.error
        return self._failure(error) if error else Timeout("no Send came in time")

    def _resume(self, inbox: Inbox) -> None:
        if self._transport.paused and not inbox.full:
            self._transport.progress()
