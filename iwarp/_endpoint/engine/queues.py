"""What engines share: completion queues, receive queues, and a listener's budget.

Where there is a C engine, these are C's, which both engines can use. Their twins are here.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.runtime.wakeup import WakeupFd
from iwarp._locks import RLock
from iwarp.accel._backend import HAS_ENGINE, native
from iwarp.rdmap._work import Receive, prepare

_ANY: Any = object()


class PythonCompletions:
    """Each work request reserves its place when it is posted, so the queue cannot overflow."""

    def __init__(self, depth: int, make: type[Completion]) -> None:
        self.depth, self.closed = depth, False
        self.count = self.reserved = 0
        self.solicited = 0  # how many completions are solicited or flushed
        self._items: deque[tuple[Completion, PythonReceives | None]] = deque()
        self._wakeup: WakeupFd | None = None
        self._lock = RLock()

    def reserve(self, count: int) -> bool:
        with self._lock:
            if self.closed or self.reserved + count > self.depth:
                return False
            self.reserved += count
            return True

    def unreserve(self, count: int) -> None:
        with self._lock:
            self.reserved -= count

    def push(self, completion: Completion, ring: "PythonReceives | None" = None, /) -> None:
        """Adds one that has reserved its place, or that stands for one of a ring's receives."""
        with self._lock:
            self._items.append((completion, ring))
            self._count(completion, 1)

    def insert(self, completion: Completion, first: bool, /) -> None:
        """Adds one that has no place, even if the queue is full."""
        with self._lock:
            self._items.insert(0 if first else len(self._items), (completion, None))
            self.reserved += 1
            self._count(completion, 1)

    def _count(self, completion: Completion, change: int) -> None:
        self.count = len(self._items)
        if completion.solicited or completion.error:
            self.solicited += change
        self.signal(self._wakeup)

    def take(self, taken: list[Completion], most: int, id: Any = _ANY, /) -> None:
        """Moves the oldest completions to `taken`, or those whose id is that very object."""
        with self._lock:
            at = 0
            while most and at < len(self._items):
                completion, ring = self._items[at]
                if id is not _ANY and completion.id is not id:
                    at += 1
                    continue
                taken += [completion]  # no call comes between these, and so no Ctrl-C
                del self._items[at]
                if ring:
                    ring.repost()
                else:
                    self.reserved -= 1
                self._count(completion, -1)
                most -= 1

    def ids(self) -> list[Any]:
        with self._lock:
            return [completion.id for completion, _ in self._items]

    def arm(self) -> int:
        """Makes the next completion news, as Python's engine always does. Returns `count`."""
        return self.count

    def signal(self, wakeup: WakeupFd | None) -> None:
        """Keeps `wakeup` readable while there are completions."""
        with self._lock:
            self._wakeup = wakeup
            if wakeup and self._items:
                wakeup.set()
            elif wakeup:
                wakeup.clear()

    def close(self) -> None:
        self.closed = True


class PythonReceives:
    """A Send takes the oldest receive. A `ring` makes them instead, up to `depth` at a time."""

    def __init__(
        self, completions: PythonCompletions, depth: int, ring: Callable[[], Receive] | None
    ) -> None:
        self._completions, self._depth, self._ring = completions, depth, ring
        self._posted: deque[Receive] = deque()
        self._credits = [None] * depth if ring else []  # one for each that a ring may yet make
        self._closed = False
        self._lock = RLock()

    @property
    def count(self) -> int:
        return len(self._posted)

    def post(self, receives: Sequence[Receive]) -> str | None:
        """Posts them all, or else names the queue that has no room."""
        for receive in receives:
            prepare(receive)
        with self._lock:
            if self._closed or self.count + len(receives) > self._depth:
                return "receive"
            if not self._completions.reserve(len(receives)):
                return "receive completion"
            self._posted.extend(receives)
            return None

    def take(self) -> Receive | None:
        with self._lock:
            if self._ring and self._credits and not self._closed:
                self._credits.pop()
                return self._ring()
            return self._posted.popleft() if self._posted else None

    def repost(self) -> None:
        self._credits.append(None)  # with no lock, since the completion queue's is held

    def close(self) -> None:
        self._closed = True


class PythonBudget:
    def __init__(self, limit: int) -> None:
        self.left = limit
        self._lock = RLock()

    def charge(self, octets: int) -> None:
        with self._lock:
            self.left -= octets


if TYPE_CHECKING or not HAS_ENGINE:
    Completions = PythonCompletions
    Receives = PythonReceives
    Budget = PythonBudget
else:
    Completions, Receives, Budget = native.Completions, native.Receives, native.Budget
