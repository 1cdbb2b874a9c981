"""Completions, and the queues on which posted work reports them."""

import reprlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import Any, Protocol

from iwarp._arguments import integer
from iwarp._endpoint.queues.inbox import RecvStall
from iwarp._endpoint.runtime.endings import to_raise
from iwarp._endpoint.runtime.handler_queue import HandlerQueue
from iwarp._endpoint.runtime.loop import Condition, EventLoop, Steps, now
from iwarp._endpoint.runtime.wakeup import WakeupFd
from iwarp._errors import Closed, Error, QueueFull, Timeout

MAX_DEPTH = 1 << 24
_STREAK = 3  # so many reports in a row make a connection the busiest


class Op(StrEnum):
    """The kind of work that a completion reports."""

    SEND = "send"
    RECV = "recv"
    WRITE = "write"
    READ = "read"
    IMMEDIATE = "immediate"
    FETCH_ADD = "fetch_add"
    CMP_SWAP = "cmp_swap"


class Status(StrEnum):
    """Whether work was done, or was flushed because its connection ended first."""

    DONE = "done"
    FLUSHED = "flushed"  # the connection ended first; the completion's `error` says how


@dataclass(slots=True)
class Completion:
    """The report that a posted work request has finished. Its buffers are yours again.

    `id` is what you posted it with, and `length` counts the octets of its payload. If the work was
    flushed, `error` says why. `connection` is None for a receive that was flushed from a shared
    queue.

    A receive has the `solicited`, `invalidated` and `immediate` of a `Message`. If it came from a
    ring of receives, `data` holds the message. For an atomic, `original` is the old value.
    """

    id: Any
    op: Op
    connection: Any  # None for a receive that was flushed from a shared queue
    length: int = 0
    error: Error | None = None
    solicited: bool = False
    invalidated: int | None = None  # the STag of ours that the received Send invalidated
    immediate: bytes | None = None  # the 8 octets of received Immediate Data
    original: int | None = None  # what the target of an atomic held before
    data: bytes | None = None  # the Send itself, if a ring of receives took it

    @property
    def status(self) -> Status:
        """`Status.FLUSHED` if there is an `error`, and otherwise `Status.DONE`."""
        return Status.FLUSHED if self.error else Status.DONE


def _is_same_id(one: object, other: object) -> bool:
    """Buffers make good ids, but two may hold the same octets, and NumPy's `==` gives no bool."""
    try:
        return one is other or (hash(one) == hash(other) and bool(one == other))
    except (TypeError, ValueError):  # a writable memoryview's hash raises the second
        return False


def at_most(limit: int | None, least: int) -> int:
    return MAX_DEPTH if limit is None else integer("limit", limit, least, 1 << 62)


class Attached(Protocol):
    """A connection that reports to a completion queue."""

    poller: Any  # the blocking front end's way to its socket

    def stall(self) -> RecvStall | None:
        """Whether unread Sends hold up its work. It takes no lock."""


class Ring(Protocol):
    def repost(self) -> None: ...


class Completions(HandlerQueue[Completion]):
    """Each work request reserves its place when it is posted, so the queue cannot overflow."""

    def __init__(
        self,
        loop: EventLoop,
        depth: int,
        handler: Callable[[Completion], object] | None,
    ) -> None:
        if handler is not None and not callable(handler):
            raise TypeError("handler must be callable")
        super().__init__(loop, handler)
        self.depth = integer("depth", depth, 1, MAX_DEPTH)
        self._attached: set[Attached] = set()
        self.sole: Attached | None = None  # if just one connection reports here
        self.busiest: Attached | None = None  # if lately just one has reported
        self._latest: Attached | None = None
        self._streak = 0
        self._end: Error | None = None  # of the connection whose own queue this is
        self._reserved = 0
        self._rings: deque[Ring] = deque()  # one for each of the items that has `data`
        self._solicited = 0  # how many items are solicited or flushed
        self._wakeup: WakeupFd | None = None

    @property
    def selected(self) -> bool:
        """Someone may be asleep on its descriptor, and so counts on the service thread."""
        return self._wakeup is not None

    def attach(self, connection: Attached) -> None:
        with self.waitq.lock:
            self._attached.add(connection)
            self._find_sole()

    def detach(self, connection: Attached) -> None:
        with self.waitq.lock:
            self._attached.discard(connection)
            self.busiest = self._latest = None
            self._find_sole()

    def _find_sole(self) -> None:
        self.sole = next(iter(self._attached)) if len(self._attached) == 1 else None

    def note_source(self, connection: Attached) -> None:
        """Only a hint comes of this, so it needs no lock."""
        self._streak = self._streak + 1 if connection is self._latest else 0
        self._latest, self.busiest = connection, connection if self._streak >= _STREAK else None

    def reserve(self, count: int) -> None:
        with self.waitq.lock:
            if self.sealed:
                raise Closed("the completion queue is closed")
            if self._reserved + count > self.depth:
                raise QueueFull(
                    f"the completion queue is full: it is {self.depth} deep, and"
                    f" {self._reserved} work requests are under way or not yet polled"
                )
            self._reserved += count

    def push(
        self, completions: list[Completion], unsignalled: int, ring: Ring | None = None
    ) -> None:
        """Adds completions, and frees the places that `unsignalled` work requests reserved."""
        with self.waitq.lock:
            self._reserved -= unsignalled
            if completions and self._wakeup and not self.items:
                self._wakeup.set()
            for completion in completions:
                self._solicited += completion.solicited or completion.error is not None
                if ring and completion.data is not None:
                    self._rings.append(ring)
            self._add(*completions)
            self.waitq.notify()

    def push_unreserved(self, completion: Completion) -> None:
        """Adds a completion that stands for no posted work, even if the queue is full."""
        self.push([completion], -1)

    def pop(self) -> Completion:
        completion = self.items.popleft()
        if completion.data is None:
            self._reserved -= 1
        else:
            self._rings.popleft().repost()
        self._solicited -= completion.solicited or completion.error is not None
        if self._wakeup and not self.items:
            self._wakeup.clear()
        return completion

    def _check_pollable(self) -> None:
        if self.handler and not self.sealed:
            raise ValueError("this queue's completions go to its handler")

    def poll(self, limit: int | None) -> list[Completion]:
        most = at_most(limit, 0)
        with self.waitq.lock:
            self._check_pollable()
            return self.pop_many(most)

    def wait(self, deadline: float, solicited: bool) -> Steps[Completion]:
        yield from self._until(
            lambda: self._solicited if solicited else self.items,
            deadline,
            lambda: f"{'solicited ' * solicited}completion",
        )
        if not self.items:
            raise self._why_none()
        return self.pop()

    def wait_many(self, deadline: float, most: int) -> Steps[list[Completion]]:
        yield from self._until(lambda: self.items, deadline, lambda: "completion")
        if not self.items:
            raise self._why_none()
        return self.pop_many(most)

    def pop_many(self, most: int) -> list[Completion]:
        return [self.pop() for _ in range(min(most, len(self.items)))]

    def wait_for(self, id: object, deadline: float) -> Steps[Completion]:
        def find() -> Completion | None:
            return next((each for each in self.items if _is_same_id(each.id, id)), None)

        yield from self._until(find, deadline, lambda: f"completion with the id {reprlib.repr(id)}")
        if not (found := find()):
            raise self._why_none()
        del self.items[next(at for at, each in enumerate(self.items) if each is found)]
        self.items.appendleft(found)
        return self.pop()

    def _until(self, has_come: Condition, deadline: float, what: Callable[[], str]) -> Steps[None]:
        """Also returns if no more completions can come."""
        self._check_pollable()

        def ready() -> object:
            return has_come() or self.sealed or self._end

        while not ready():
            # One connection's trouble must not end a wait that serves others too.
            watchful = deadline == inf and self.sole is not None
            before = self._stall() if watchful else None
            yield ready, now() + RecvStall.TIMEOUT if watchful else deadline
            if not ready() and (not watchful or (before and self._stall() == before)):
                why = f": {stall}" if (stall := self._stall()) else ""
                raise Timeout(f"no {what()} came in time{why}")

    def _why_none(self) -> Error:
        return to_raise(self._end) if self._end else Closed("the completion queue is closed")

    def _stall(self) -> RecvStall | None:
        return next(filter(None, (each.stall() for each in self._attached)), None)

    def end(self, error: Error) -> None:
        """Its connection has ended, so unless others use it too, there is nothing to wait for."""
        with self.waitq.lock:
            if not self._attached:
                self._end = error
                self.waitq.notify()

    def fileno(self) -> int:
        with self.waitq.lock:
            self._check_pollable()
            if self.sealed:
                raise ValueError("the completion queue is closed")
            if not self._wakeup:
                self._wakeup = WakeupFd()
                if self.items:
                    self._wakeup.set()
            return self._wakeup.fileno()

    def close(self) -> Steps[None]:
        if self._wakeup:
            self._wakeup.close()
            self._wakeup = None
        return (yield from self.seal(drain=False))


class BaseCompletionQueue:
    """The methods of a completion queue that never wait."""

    _completions: Completions

    @property
    def depth(self) -> int:
        """The most work requests that may be unfinished or have a completion waiting here."""
        return self._completions.depth

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._completions.sealed

    def poll(self, limit: int | None = None) -> list[Completion]:
        """Takes the completions that are there now, oldest first, and at most `limit` of them.

        It never waits, and it still works after `close`.
        """
        return self._completions.poll(limit)

    def fileno(self) -> int:
        """Returns a descriptor for `selectors`, which is readable while there are completions."""
        return self._completions.fileno()


def completions_of(cq: BaseCompletionQueue) -> Completions:
    return cq._completions
