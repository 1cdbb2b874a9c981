"""Where Python's engine finds a receive for each Send, and keeps those that wait for `recv`."""

from collections import deque
from typing import Any

from iwarp._endpoint.engine.interface import FREE_OCTETS, OVERHEAD, Resources
from iwarp._endpoint.engine.queues import Budget
from iwarp._endpoint.engine.results import Message
from iwarp.ddp._sinks import Collector
from iwarp.rdmap._work import Receive, prepare, wqe_of


class Inbox:
    """A caller of `recv_into` lends its buffer while it waits, to save the message a copy."""

    def __init__(self, resources: Resources, budget: Budget | None) -> None:
        self._receives, self._budget = resources.receives, budget
        self._max_message, self.max_unread = resources.max_message, resources.max_unread
        self.unread: deque[Receive] = deque()
        self.discards = self.overdraft = False
        self._held = self._charged = 0
        self._arriving: Receive | None = None
        self._loan: memoryview | None = None
        self._borrower: Receive | None = None

    def __del__(self) -> None:
        if self._budget:
            self._budget.charge(-self._charged)

    # What arrives

    def take(self) -> Receive | None:
        if self._receives:
            self._arriving = self._receives.take()
        elif self.max_unread:
            prepare(receive := Receive(limit=self._max_message))
            self._arriving = receive
            self._pass_loan_on()
        return self._arriving

    def add(self, receive: Receive) -> None:
        """Takes the receive that was arriving, now that it is done."""
        self._arriving, self.overdraft = None, False
        if self.max_unread and not (receive.error or self.discards):
            self.unread.append(receive)
            self._held += receive.length + OVERHEAD
        elif receive is self._borrower:
            self._borrower = None

    @property
    def arriving(self) -> int:
        sink = prepare(receive).sink if (receive := self._arriving) else None
        return sink.length if isinstance(sink, Collector) else 0

    def charge(self) -> None:
        if self._budget:
            holding, charged = self._held + self.arriving, self._charged
            self._charged = holding
            self._budget.charge(holding - charged)

    @property
    def is_over_budget(self) -> bool:
        return bool(self._budget and self._budget.left <= 0 and not self.overdraft)

    @property
    def starved(self) -> bool:
        return self.is_over_budget and self._held + self.arriving > FREE_OCTETS

    @property
    def full(self) -> bool:
        return self._held >= max(self.max_unread, 1)

    # What is taken

    def pop(self, taken: list[Message], view: memoryview | None) -> None:
        first = self.unread[0]
        data: Any
        if view is None or first.length > len(view) or first.immediate is not None:
            data = first.data
        elif first is self._borrower and view is self._loan:
            _collector(first).lend(view)
            data = view[: first.length]
        else:  # it is copied, so that Ctrl-C cannot leave it in a buffer that nobody has lent
            self.end_loan(view)  # or this message would overwrite a later one
            data = view[: first.length]
            data[:] = first.data
        message = Message(data, first.solicited, first.invalidated, first.immediate)
        taken += [message]  # no call comes between these, and so no Ctrl-C
        del self.unread[0]
        self._held -= first.length + OVERHEAD
        if first is self._borrower:
            self._borrower = None
        if view is not None:
            self.end_loan(view)

    def discard(self) -> None:
        if self._borrower in self.unread:
            self._borrower = None
        self.unread.clear()
        self._held, self.discards = 0, True

    def lend(self, view: memoryview) -> None:
        if self._loan is None and not self._receives:
            self._loan = view
            self._pass_loan_on()

    def _pass_loan_on(self) -> None:
        if self._loan is not None and self._arriving and not (self._borrower or self.unread):
            self._borrower = self._arriving
            _collector(self._borrower).lend(self._loan)

    def end_loan(self, view: memoryview) -> None:
        if self._loan is view:
            if self._borrower:
                _collector(self._borrower).reclaim()
            self._loan = self._borrower = None


def _collector(receive: Receive) -> Collector:
    sink = wqe_of(receive).sink
    assert isinstance(sink, Collector)
    return sink
