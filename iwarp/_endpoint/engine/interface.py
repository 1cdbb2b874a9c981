"""The one interface of the two engines. Nothing above it knows which of them it has.

An engine moves messages, and never decides how a connection ends: that is for its `Stream`, which
steers it through the methods of `Path`.

An engine has *news* when something has happened that Python must act on or has asked to be told.
Whoever calls `perform`, `take`, `progress`, `wait` or a method of the stream's, and does not get
what they came for, then attends to any news. At all other times `on_news` is called, by the
caller or soon after by the service thread.

A deadline is on the clock of `time.monotonic`. The methods that take one wait only briefly, and
with 0 not at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

from iwarp._endpoint.engine.queues import Completions, Receives
from iwarp._endpoint.engine.results import Message
from iwarp._errors import Closed, Error, QueueFull
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.rdmap._connection import NO_READS
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._stream import Path
from iwarp.rdmap._work import Receive, SendWork

OVERHEAD = 512  # about what holding an unread Send costs, beyond its octets
FREE_OCTETS = 16 * 1024  # a connection may hold so much even when the budget is spent


def why_full(queue: str, depth: int, completions: Completions) -> Error:
    """`queue` is the name that `post` gave."""
    if not queue.endswith("completion"):
        return QueueFull(f"the {queue} queue is full: it is {depth} deep")
    if completions.closed:
        return Closed("the completion queue is closed")
    return QueueFull(
        f"the completion queue is full: it is {completions.depth} deep, and"
        f" {completions.reserved} work requests are under way or not yet polled"
    )


@dataclass(slots=True, kw_only=True)
class Resources:
    """What a connection has before it has an engine."""

    buffers: TaggedBuffers
    send_cq: Completions
    recv_cq: Completions
    receives: Receives | None  # it is asked for a receive when a Send begins to arrive
    is_ring: bool
    paced: bool = False  # input waits for `resume` after each Send, and where one finds no receive
    send_depth: int
    recv_depth: int
    max_message: int
    max_unread: int  # 0 unless the engine keeps Sends for `take`
    mulpdu: int | None
    busy_poll: float
    connection: object  # what completions name, or None if their queue knows that

    def refuse(self, reason: str) -> NoReturn:
        if reason == "ord":
            raise ValueError(NO_READS)
        if reason.startswith("receive"):
            raise why_full(reason, self.recv_depth, self.recv_cq)
        raise why_full(reason, self.send_depth, self.send_cq)


class Sleeper(Protocol):
    """A thread's way to sleep until another wakes it."""

    def fileno(self) -> int: ...
    def wake(self) -> None: ...
    def sleep(self, timeout: float, fd: int, events: int, busy: float) -> int: ...


class Verbs(Protocol):
    """The part that the application's calls use. Any thread may call these, with no lock."""

    def perform(self, work: SendWork, deadline: float, /) -> None:
        """Queues work that a call waits for. It becomes `done` now, or else in `take_news`."""

    def post(self, sends: Sequence[SendWork], receives: Sequence[Receive] = ..., /) -> None:
        """Posts all of the work, or raises and posts none."""

    def withdraw(self, work: SendWork, /) -> bool:
        """Takes back a call's work, if none of it has been framed."""

    def detach(self, work: SendWork, /) -> None:
        """Gives a call's buffers back now. The work goes on from a copy, or a Read into nothing."""

    def take(self, taken: list[Message], deadline: float, view: memoryview = ..., /) -> None:
        """Moves the oldest unread Send to `taken`, where Ctrl-C cannot lose it.

        If it fits `view` it is put there, and its `data` is a slice of that. Until then, or until
        `end_loan`, the next Send may arrive straight into `view`.
        """

    def end_loan(self, view: memoryview, /) -> None: ...

    def has_message(self) -> bool:
        """If it has none, the next is news."""

    def poll(self, completions: Completions, deadline: float, /) -> None:
        """Serves the socket until that queue has a completion, and with 0, just once."""

    def hand_back(self) -> None:
        """Says that no caller will serve the socket soon."""

    def take_news(self) -> bool:
        """Returns whether the state has changed, and not only some work."""


class Engine(Verbs, Path, Protocol):
    """The rest is for its transport. The attributes can be read with no lock."""

    @property
    def served(self) -> bool:
        """Another thread watches the socket. Otherwise the event loop is to."""

    @property
    def reading(self) -> bool: ...
    @property
    def writing(self) -> bool: ...
    @property
    def eof(self) -> bool: ...
    @property
    def holding(self) -> bool:
        """We are a responder that may not send until the initiator has."""

    @property
    def paused(self) -> bool:
        """It holds too much of the peer's Sends, and reads no more, so that TCP pushes back."""

    @property
    def starved(self) -> bool:
        """It is paused because its listener's budget is spent."""

    @property
    def wants_receive(self) -> bool:
        """It is paced, and waits at a Send that has found no receive."""

    @property
    def failure(self) -> int:
        """The socket's error number, or 0."""

    @property
    def told(self) -> bool:
        """A completion has reported an error."""

    @property
    def posted(self) -> int:
        """How many of the send queue's places are taken."""

    @property
    def unread(self) -> int:
        """How many Sends wait for `take`."""

    @property
    def arriving(self) -> int:
        """How many octets of an unfinished Send it holds."""

    @property
    def work_end(self) -> int:
        """Where in the outgoing stream the application's last finished Send or Write ended."""

    def counters(self, *, sent: bool) -> DirectionCounters: ...

    def start(self, unsent: bytes, early: bytes, served: bool, awaited: bool, /) -> None:
        """`unsent` goes before all FPDUs, and `early` is what came behind the peer's MPA frame.

        With `served`, the progress thread is there to serve it. With `awaited`, a caller is likely
        to wait on it at once, so that thread leaves it alone at first.
        """

    def release(self) -> None:
        """The socket is not touched again."""

    def progress(self, readable: bool, /) -> None:
        """Reads once if told to, and sends what can be sent."""

    def wait(self, sleeper: Sleeper, deadline: float, /) -> None:
        """Serves the socket until there is news, for as long as it takes. One thread may wait."""

    def fail(self, code: int, /) -> None:
        """Reads what is left in a socket that has had this error."""

    def is_half_sent(self, work: SendWork, /) -> bool: ...

    def follow_rights(self) -> None:
        """The `rights` of its tagged buffers have changed."""

    def resume(self) -> None: ...

    def waiting_segment(self) -> tuple[bytes, int]:
        """The header and the payload's length of the segment that wants a receive, if one does."""

    def discard(self) -> None:
        """Drops the unread Sends, and all later ones."""

    def widen(self, octets: int, /) -> None:
        """Changes how much may be unread."""

    def overdraw(self) -> None:
        """Lets the unfinished Send come whole, whatever is left of the budget."""
