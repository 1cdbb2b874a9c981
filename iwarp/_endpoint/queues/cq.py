"""How the application waits for completions, or has them handled."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, ClassVar, Generic, Protocol

from iwarp._arguments import integer
from iwarp._endpoint.engine.interface import Verbs
from iwarp._endpoint.engine.queues import Completions
from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.runtime.endings import to_raise
from iwarp._endpoint.runtime.front_ends import ConnectionT
from iwarp._endpoint.runtime.handler_queue import HandlerQueue
from iwarp._endpoint.runtime.loop import Condition, EventLoop, Steps, now
from iwarp._endpoint.runtime.wakeup import WakeupFd
from iwarp._errors import Closed, Error, Timeout

MAX_DEPTH = 1 << 24
_CLOSED = "the completion queue is closed"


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


def _is_same_id(one: object, other: object) -> bool:
    """Buffers make good ids, but two may hold the same octets, and NumPy's `==` gives no bool."""
    try:
        return one is other or (hash(one) == hash(other) and bool(one == other))
    except (TypeError, ValueError):  # a writable memoryview's hash raises the second
        return False


def at_most(limit: int | None, least: int) -> int:
    return MAX_DEPTH if limit is None else min(integer("limit", limit, least, 1 << 62), MAX_DEPTH)


def new_completions(depth: int) -> Completions:
    return Completions(integer("depth", depth, 1, MAX_DEPTH), Completion)


class Attached(Protocol):
    """A connection that reports to a completion queue."""

    verbs: Verbs
    poller: Any  # the blocking front end's way to its socket

    def stall(self, *, of_posted_work: bool) -> RecvStall | None:
        """Whether unread Sends hold it up. It takes no lock of Python's."""


class CompletionChannel(HandlerQueue):
    """Those who want to know of a queue's completions. The steps move them to a list, `taken`."""

    def __init__(
        self,
        loop: EventLoop,
        completions: Completions,
        handler: Callable[[Completion], object] | None,
    ) -> None:
        if handler is not None and not callable(handler):
            raise TypeError("handler must be callable")
        super().__init__(loop)
        self.completions, self.handler = completions, handler
        self.attached: dict[int, Attached] = {}  # by the id of what their completions name
        self.sole: Attached | None = None  # if just one connection reports here
        self.wakeup: WakeupFd | None = None
        self._end: Error | None = None  # of the connection whose own queue this is
        self.has_raised_end = False
        if handler:
            completions.arm()

    def attach(self, named: object, connection: Attached | None) -> None:
        """With None, detaches it."""
        with self.waitq.lock:
            if connection:
                self.attached[id(named)] = connection
            else:
                self.attached.pop(id(named), None)
            self.sole = next(iter(self.attached.values())) if len(self.attached) == 1 else None

    def notify(self) -> None:
        """There may be new completions."""
        with self.waitq.lock:
            if self.handler and self._has_any():
                self._dispatch()
            self.waitq.notify()

    @property
    def is_awaited(self) -> bool:
        """Somebody is waiting for a completion that has not come."""
        with self.waitq.lock:
            return any(each.armed and not met() for each, met in self.waitq.waiters.items())

    def _has_any(self) -> int:
        return self.completions.count or self.completions.arm()

    def _take_call(self) -> Callable[[], object] | None:
        taken: list[Completion] = []
        if self.handler and self._has_any():
            self.completions.take(taken, 1)
            return partial(self.handler, taken[0])
        return None

    def put_back(self, taken: list[Completion]) -> None:
        """For a call that has taken completions, and then been interrupted."""
        if taken:
            for completion in reversed(taken):
                self.completions.insert(completion, True)
            self.notify()

    def check_pollable(self) -> None:
        self.waitq.check_not_inherited()
        if self.handler and not self.sealed:
            raise ValueError("this queue's completions go to its handler")

    def wait(
        self, taken: list[Completion], most: int, deadline: float, solicited: bool
    ) -> Steps[None]:
        completions = self.completions

        def has_solicited() -> int:
            return completions.arm() and completions.solicited

        has_come = has_solicited if solicited else self._has_any
        what = "solicited completion" if solicited else "completion"
        while not taken:
            is_over = yield from self._until(has_come, deadline, lambda: what)
            completions.take(taken, most)
            if is_over and not taken:
                raise self._why_none()

    def wait_for(self, taken: list[Completion], id: object, deadline: float) -> Steps[None]:
        def matches() -> list[object]:
            self.completions.arm()
            return [each for each in self.completions.ids() if _is_same_id(each, id)]

        def what() -> str:
            return f"completion with the id {reprlib.repr(id)}"

        while not taken:
            is_over = yield from self._until(matches, deadline, what)
            if found := matches():
                self.completions.take(taken, 1, found[0])
            elif is_over:
                raise self._why_none()

    def _until(self, has_come: Condition, deadline: float, what: Callable[[], str]) -> Steps[bool]:
        """Also returns, with True, if no more completions can come."""
        self.check_pollable()

        def ready() -> object:
            return has_come() or self.sealed or self._end

        while not ready():
            # One connection's trouble must not end a wait that serves others too.
            watchful = deadline == inf and self.sole is not None
            before = self._stall() if watchful else None
            until = now() + RecvStall.TIMEOUT if watchful else deadline
            yield ready, until
            is_late = now() >= until and not ready()  # or else another thread took what came
            if is_late and (not watchful or (before and self._stall() == before)):
                why = f": {stall}" if (stall := self._stall()) else ""
                raise Timeout(f"no {what()} came in time{why}")
        return bool(self.sealed or self._end)

    def _why_none(self) -> Error:
        self.has_raised_end = self._end is not None
        return to_raise(self._end) if self._end else Closed(_CLOSED)

    def _stall(self) -> RecvStall | None:
        stalls = (each.stall(of_posted_work=True) for each in self.attached.values())
        return next(filter(None, stalls), None)

    def end(self, error: Error) -> None:
        """Its connection has ended, so unless others use it too, there is nothing to wait for."""
        with self.waitq.lock:
            if not self.attached:
                self._end = error
                self.waitq.notify()

    def fileno(self) -> int:
        with self.waitq.lock:
            self.check_pollable()
            if self.sealed:
                raise ValueError(_CLOSED)
            if not self.wakeup:
                self.wakeup = WakeupFd()
                self.completions.signal(self.wakeup)
            return self.wakeup.fileno()

    def close(self) -> Steps[None]:
        self.completions.close()
        if self.wakeup:
            self.completions.signal(None)
            self.wakeup.close()
            self.wakeup = None
        return (yield from self.seal(drain=False))


class BaseCompletionQueue(Generic[ConnectionT]):
    """The methods of a completion queue that never wait."""

    _channel: CompletionChannel
    # The connection whose own queue this is. Its engine does not know it, so it can be dropped.
    _owner: object = None

    @property
    def depth(self) -> int:
        """The most work requests that may be unfinished or have a completion waiting here."""
        return self._channel.completions.depth

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._channel.sealed

    def poll(self, limit: int | None = None) -> list[Completion[ConnectionT]]:
        """Takes the completions that are there now, oldest first, and at most `limit` of them.

        It never waits, and it still works after `close`.
        """
        channel, most = self._channel, at_most(limit, 0)
        channel.check_pollable()
        taken: list[Completion] = []
        try:
            self._look()
            channel.completions.take(taken, most)
            self._label(taken)
            return taken
        except BaseException:
            channel.put_back(taken)
            raise

    def _look(self) -> None:
        """Takes in what has come, if the front end's callers serve sockets."""

    def _label(self, taken: list[Completion]) -> None:
        if self._owner:
            for completion in taken:
                if completion.connection is None:
                    completion.connection = self._owner

    def fileno(self) -> int:
        """Returns a descriptor for `selectors`, which is readable while there are completions."""
        return self._channel.fileno()


def channel_of(cq: BaseCompletionQueue) -> CompletionChannel:
    return cq._channel


def own_queue(kind: type[BaseCompletionQueue], channel: CompletionChannel, owner: object) -> Any:
    cq = kind.__new__(kind)
    cq._channel, cq._owner = channel, owner
    return cq
