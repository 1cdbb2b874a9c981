"""The socket-like calls: each does one thing and waits for it."""

import copy
from math import inf
from typing import TypeVar

from iwarp._endpoint.closing import HOLDING
from iwarp._endpoint.inbox import Blockage, Inbox, Message
from iwarp._endpoint.link import Link
from iwarp._endpoint.runtime import Steps, deadline_after, now
from iwarp._errors import Error, Timeout
from iwarp.rdmap._work import Request, SendWork

W = TypeVar("W", bound=SendWork)

# A responder that may not send yet keeps copies of this much, so that its caller need not wait.
_MAX_HELD = 256 * 1024


class Transfers:
    def __init__(self, link: Link, inbox: Inbox | None) -> None:
        self._link, self._machine, self._inbox = link, link.machine, inbox
        self._held = 0

    def _failure(self, error: Error) -> Error:
        self._link.reported = error
        return copy.copy(error)  # one exception raised in many places would gather tracebacks

    def perform(self, work: W, timeout: float | None) -> Steps[W]:
        deadline = deadline_after(timeout)
        try:
            self._machine.post(work, report=False)
            self._link.pump()
            if not (work.done or self._hold(work)):
                yield from self._wait_for(work, deadline)
        except BaseException:
            # If cancelled, the message goes whole or not at all, and the buffers are given back.
            if not (work.done or self._withdraw(work)):
                work._detach()
            raise
        if work.error:
            raise self._failure(work.error)
        return work

    def _withdraw(self, work: SendWork) -> bool:
        if withdrawn := self._machine._withdraw(work):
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
        work._detach()
        self._link.promised = work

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
            work._detach()
            raise Timeout(f"the {name} timed out: {why}")
        if not work._half_sent:
            self._promise(work)  # what is left is at most a record, which cannot be taken back
            return
        error = Timeout(f"the {name} timed out half sent, so the connection was aborted: {why}")
        self._link.abort(error)

    # To receive, a front end waits until `may_take` holds or the time is up, and then takes.

    def may_take(self) -> object:
        if self._inbox is None:
            raise ValueError("recv() needs a connection with receives='auto'")
        return self._inbox.unread or self._machine.error

    def take(self) -> Message:
        inbox = self._inbox
        if not (inbox and inbox.unread):
            raise self._nothing_came()
        message = inbox.pop()
        if self._link.paused:
            self._resume(inbox)
        return message

    def may_take_into(self, view: memoryview) -> object:
        """If not, lends `view` to the next message. `take_into` or `take_back` must follow."""
        if not (ready := self.may_take()) and self._inbox:
            self._inbox.lend(view)
        return ready

    def take_into(self, view: memoryview) -> int:
        inbox = self._inbox
        assert inbox
        try:
            if not inbox.unread:
                raise self._nothing_came()
            length = inbox.pop_into(view)
        finally:
            inbox.take_back(view)
        if self._link.paused:
            self._resume(inbox)
        return length

    def take_back(self, view: memoryview) -> None:
        if self._inbox:
            self._inbox.take_back(view)

    def recv(self, timeout: float | None) -> Steps[Message]:
        deadline = deadline_after(timeout)
        if not self.may_take():
            yield self.may_take, deadline
        return self.take()

    def recv_into(self, view: memoryview, timeout: float | None) -> Steps[int]:
        deadline = deadline_after(timeout)
        if not self.may_take_into(view):
            try:
                yield self.may_take, deadline
            except GeneratorExit:
                self.take_back(view)
                raise
        return self.take_into(view)

    def _nothing_came(self) -> Error:
        error = self._machine.error
        return self._failure(error) if error else Timeout("no Send came in time")

    def _resume(self, inbox: Inbox) -> None:
        if not inbox.full:
            self._link.paused = False
            self._link.pump()
