"""The Sends that `recv` has yet to take, where the application posts no buffers."""

from collections import deque
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from iwarp.ddp._sinks import Collector
from iwarp.rdmap import Receive
from iwarp.rdmap._work import wqe_of

_OVERHEAD = 512  # about what holding a message costs, beyond its octets


class Message(NamedTuple):
    """One message from the peer, as `recv` returns it.

    `data` is the payload of a Send, and `solicited` says whether the peer marked it so.
    `invalidated` is the STag of ours that the Send invalidated, if any. For Immediate Data,
    `immediate` holds the 8 octets and `data` is empty.
    """

    data: bytes
    solicited: bool = False
    invalidated: int | None = None  # the STag of ours that it invalidated
    immediate: bytes | None = None  # the 8 octets of Immediate Data, which has no other data


@dataclass(frozen=True)
class RecvStall:
    """A connection that has stopped reading. Two of these are equal if nothing moved in between."""

    TIMEOUT: ClassVar[float] = 5.0  # how long a call with no timeout waits for something to move

    unread: int
    sent: int
    received: int

    def __str__(self) -> str:
        return (
            f"it is stuck behind {self.unread} unread Sends from the peer;"
            " nothing more is read until recv() takes some"
        )


class Inbox:
    """A caller of `recv_into` lends its buffer while it waits, to save the message a copy."""

    __slots__ = ("_arriving", "_borrower", "_loan", "held", "max_message", "max_unread", "unread")

    def __init__(self, max_message: int, max_unread: int) -> None:
        self.max_message, self.max_unread = max_message, max_unread
        self.unread: deque[Receive] = deque()
        self.held = 0
        self._arriving: Receive | None = None
        self._loan: memoryview | None = None
        self._borrower: Receive | None = None

    @property
    def full(self) -> bool:
        return self.held >= self.max_unread

    @property
    def is_filling_loan(self) -> bool:
        return self._borrower is not None and self._borrower is self._arriving

    def forget_arriving(self) -> None:
        """The fast path goes on with that Send."""
        self._arriving = None

    def take(self, *, lending: bool = True) -> Receive:
        receive = self._arriving = Receive(limit=self.max_message)
        if lending and self._loan is not None:
            self._pass_loan_on()
        return receive

    def add(self, receive: Receive) -> None:
        if receive is self._arriving:
            self._arriving = None
        if not receive.error:
            self.unread.append(receive)
            self.held += receive.length + _OVERHEAD

    def pop(self) -> Message:
        first = self.unread[0]
        message = Message(first.data, first.solicited, first.invalidated, first.immediate)
        self._drop(first.length)
        return message

    def pop_into(self, buffer: memoryview) -> int:
        first = self.unread[0]
        if first.immediate is not None:
            raise ValueError("the next message is Immediate Data, which only recv() can return")
        if first.length > len(buffer):
            raise ValueError(
                f"the next message has {first.length} octets, too many for a buffer of"
                f" {len(buffer)}; it is still there to be received"
            )
        if self._loan is buffer and first is not self._borrower:
            self.take_back(buffer)  # or this message would overwrite a later one
        _collector(first).lend(buffer)
        self._drop(first.length)
        return first.length

    def clear(self) -> None:
        self.unread.clear()
        self.held = 0

    def _drop(self, length: int) -> None:
        self.held -= length + _OVERHEAD
        if self.unread.popleft() is self._borrower:
            self._borrower = None

    def lend(self, buffer: memoryview) -> None:
        if self._loan is None:
            self._loan = buffer
            self._pass_loan_on()

    def _pass_loan_on(self) -> None:
        if self._loan is not None and self._arriving and not (self._borrower or self.unread):
            self._borrower = self._arriving
            _collector(self._borrower).lend(self._loan)

    def take_back(self, buffer: memoryview) -> None:
        if self._loan is buffer:
            if self._borrower:
                _collector(self._borrower).reclaim()
            self._loan = self._borrower = None


def _collector(receive: Receive) -> Collector:
    sink = wqe_of(receive).sink
    assert isinstance(sink, Collector)
    return sink
