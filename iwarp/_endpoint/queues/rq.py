"""Queues of posted receives: a connection's own, and one that connections share."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from iwarp._arguments import Buffers, integer
from iwarp._endpoint.queues.cq import (
    MAX_DEPTH,
    BaseCompletionQueue,
    Completion,
    Completions,
    Op,
    completions_of,
)
from iwarp._errors import Closed, Error, QueueFull
from iwarp.accel._backend import FAST_PATH, native
from iwarp.ddp._sources import MAX_MESSAGE
from iwarp.rdmap import Receive
from iwarp.rdmap._entries import Entry, collector_entry, receive_entry, receive_of
from iwarp.rdmap._work import complete


def posted_receive(buffer: Buffers, id: Any) -> Entry:
    return receive_entry((id, Op.RECV, True), buffer)


def completion_of(receive: Receive, connection: object, *, with_data: bool = False) -> Completion:
    return Completion(
        receive.context[0],
        Op.RECV,
        connection,
        receive.length,
        receive.error,
        receive.solicited,
        receive.invalidated,
        receive.immediate,
        data=receive.data if with_data else None,
    )


class ReceiveQueue:
    """A Send takes the oldest. One that finds none gets Terminate 1/2/2.

    With a `size` it is a ring, which keeps itself full. A ring's receives reserve no places on the
    completion queue, since the ring's own depth bounds how many completions they can make.
    """

    __slots__ = ("_slot", "depth", "is_ring", "posted")

    def __init__(self, depth: int, size: int | None = None) -> None:
        self.depth, self.is_ring = depth, size is not None
        self.posted: native.FastPath | deque[Entry] = native.FastPath() if FAST_PATH else deque()
        self._slot: tuple[Entry, ...] = ()
        if size is not None:
            self._slot = (collector_entry((None, Op.RECV, True), size),)
            self.posted.extend(self._slot * depth)

    def repost(self) -> None:
        """One of a ring's completions has been taken."""
        self.posted.extend(self._slot)

    def post(self, receives: Sequence[Entry], cq: Completions) -> None:
        """Posts all of them, or raises and posts none."""
        if self.is_ring:
            raise ValueError("a ring of receives posts its own, so post_recv() is not needed")
        if len(self.posted) + len(receives) > self.depth:
            raise QueueFull(f"the receive queue is full: it is {self.depth} deep")
        cq.reserve(len(receives))
        self.posted.extend(receives)

    def take(self) -> Receive | None:
        try:
            entry = self.posted.popleft()  # atomic, so the sharers of a queue need no lock for it
        except IndexError:
            return None
        return receive_of(entry)

    def flush(self, error: Error, connection: object) -> list[Completion]:
        flushed, self._slot = [], ()
        while receive := self.take():
            complete(receive, error)
            if not self.is_ring:  # whose receives the application has never seen
                flushed.append(completion_of(receive, connection))
        return flushed


class SharedReceives(ReceiveQueue):
    """It belongs to no connection, so it has a lock of its own, and its own completion queue."""

    __slots__ = ("_lock", "closed", "completions")

    def __init__(self, depth: int, size: int | None, completions: Completions) -> None:
        super().__init__(depth, size)
        self.completions = completions
        self.closed = False
        self._lock = threading.Lock()

    def post_shared(self, receives: Sequence[Entry]) -> None:
        with self._lock:
            if self.closed:
                raise Closed("the shared receive queue is closed")
            self.post(receives, self.completions)

    def close(self) -> None:
        if self.completions.waitq.inherited:  # a forked child's exit leaves its parent's alone
            return
        with self._lock:
            self.closed = True
            flushed = self.flush(Closed("the shared receive queue was closed"), None)
        self.completions.push(flushed, 0)


class SharedReceiveQueue:
    """Posted receives that all connections with the option `srq` draw on. They complete on `cq`.

    The queue holds at most `depth` receives. If you give a `size`, it is a ring: it keeps `depth`
    receives posted by itself. Each takes a Send of up to `size` octets, which you get as the
    completion's `data`.
    """

    def __init__(
        self, cq: BaseCompletionQueue, *, depth: int = 1024, size: int | None = None
    ) -> None:
        if not isinstance(cq, BaseCompletionQueue):
            raise TypeError(f"cq must be a CompletionQueue, not {type(cq).__name__}")
        size = None if size is None else integer("size", size, 0, MAX_MESSAGE)
        self._cq = cq
        self._queue = SharedReceives(
            integer("depth", depth, 1, MAX_DEPTH), size, completions_of(cq)
        )

    @property
    def cq(self) -> Any:
        """The completion queue on which the receives are reported."""
        return self._cq

    @property
    def depth(self) -> int:
        """The most receives that may be posted at once."""
        return self._queue.depth

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._queue.closed

    def post_recv(self, buffer: Buffers, *, id: Any = None) -> None:
        """Offers a buffer, or a list of buffers to fill in turn, for one Send."""
        self._queue.post_shared([posted_receive(buffer, id)])

    def close(self) -> None:
        """Flushes the receives that no Send has begun to use."""
        self._queue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def receives_of(srq: SharedReceiveQueue) -> SharedReceives:
    return srq._queue
