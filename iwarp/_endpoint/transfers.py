"""The socket-like calls: each does one thing and waits for it."""

import copy
from collections.abc import Callable
from math import inf
from typing import TypeVar

from iwarp._arguments import Buffer, octets
from iwarp._endpoint.inbox import Blockage, Inbox, Message
from iwarp._endpoint.link import HOLDING, Link
from iwarp._endpoint.runtime import Steps, deadline_after, now
from iwarp._errors import Error, Timeout
from iwarp.rdmap._work import Request, SendWork

T = TypeVar("T")
W = TypeVar("W", bound=SendWork)

# A responder that may not send yet keeps copies of this much, so that its caller need not wait.
_MAX_HELD = 256 * 1024


class Transfers:
    def __init__(self, link: Link, inbox: Inbox | None) -> None:
        self._link, self._machine, self._inbox = link, link.machine, inbox
        self._held = 0
        self.promised: SendWork | None = None  # the last whose call returned before it was sent

    def _failure(self, error: Error) -> Error:
        self._link.reported = error
        return copy.copy(error)  # one exception raised in many places would gather tracebacks

    def perform(self, work: W, timeout: float | None) -> Steps[W]:
        deadline = deadline_after(timeout)
        self._machine.post(work, report=False)
        self._link.pump()
        if not work.done:
            try:
                if not self._hold(work):
                    yield from self._wait_for(work, deadline)
            except GeneratorExit:
                # Cancelled. The message goes whole or not at all, and the buffers are given back.
                if not (work.done or self._withdraw(work)):
                    work.detach()
                raise
        if work.error:
            raise self._failure(work.error)
        return work

    def _withdraw(self, work: SendWork) -> bool:
        if withdrawn := self._machine.withdraw(work):
            self._link.pump()  # what waited behind it may now go
        return withdrawn

    def _hold(self, work: SendWork) -> bool:
        cost = work.length + 512
        if not self._machine._holding or isinstance(work, Request) or self._held + cost > _MAX_HELD:
            return False
        self._held += cost
        self._promise(work)
        return True

    def _promise(self, work: SendWork) -> None:
        work.detach()
        self.promised = work

    def _wait_for(self, work: SendWork, deadline: float) -> Steps[None]:
        link = self._link
        if deadline < inf:
            yield (lambda: work.done), deadline
        while not work.done and deadline == inf:
            if not link.paused:
                yield (lambda: work.done or link.paused), inf
                continue
            before = self.blockage()
            yield (lambda: work.done or not link.paused), now() + Blockage.PATIENCE
            if self.blockage() == before:
                break
        if not work.done:
            self._time_out(work)

    def blockage(self) -> Blockage | None:
        if not (self._link.paused and self._inbox):
            return None
        counters = self._machine.counters
        return Blockage(len(self._inbox.unread), counters.bytes_sent, counters.bytes_received)

    def _time_out(self, work: SendWork) -> None:
        name = type(work).__name__
        why = (
            "the peer has not answered" if isinstance(work, Request) else "the peer is not reading"
        )
        if blockage := self.blockage():
            why = str(blockage)
        elif self._machine._holding:
            why = HOLDING
        if self._withdraw(work):
            raise Timeout(f"the {name} timed out before it began: {why}")
        if isinstance(work, Request):
            work.detach()
            raise Timeout(f"the {name} timed out: {why}")
        if not work.half_sent:
            self._promise(work)  # what is left is at most a record, which cannot be taken back
            return
        error = Timeout(f"the {name} timed out half sent, so the connection was aborted: {why}")
        self._link.abort(error)

    def recv(self, timeout: float | None) -> Steps[Message]:
        inbox = self._own_inbox()
        deadline = deadline_after(timeout)
        if not inbox.unread:
            yield from self._wait_for_message(inbox, deadline)
        return self._taken(inbox.pop)

    def recv_into(self, buffer: Buffer, timeout: float | None) -> Steps[int]:
        inbox, deadline = self._own_inbox(), deadline_after(timeout)
        with octets(buffer, writable=True) as view:
            try:
                if not inbox.unread:
                    inbox.lend(view)
                    yield from self._wait_for_message(inbox, deadline)
                return self._taken(lambda: inbox.pop_into(view))
            finally:
                inbox.take_back(view)

    def _own_inbox(self) -> Inbox:
        if self._inbox is None:
            raise ValueError("recv() needs a connection with receives='auto'")
        return self._inbox

    def _wait_for_message(self, inbox: Inbox, deadline: float) -> Steps[None]:
        machine = self._machine
        if not machine.error:
            yield (lambda: inbox.unread or machine.error), deadline
        if not inbox.unread:
            raise self._failure(machine.error) if machine.error else Timeout("no Send came in time")

    def _taken(self, pop: Callable[[], T]) -> T:
        result = pop()
        if self._link.paused and self._inbox and not self._inbox.full:
            self._link.paused = False
            self._link.pump()
        return result
