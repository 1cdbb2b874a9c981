"""Queues of posted receives: a connection's own, and one that connections share."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from iwarp._arguments import Buffers, integer
from iwarp._endpoint.completions import MAX_DEPTH, BaseCompletionQueue, Completion, Op
from iwarp._errors import Closed, Error, QueueFull
from iwarp.rdmap import Receive


def posted_receive(buffer: Buffers, id: Any) -> Receive:
    receive = Receive(into=buffer)
    receive.context = id
    return receive


def completion_of(receive: Receive, connection: object) -> Completion:
    return Completion(
        receive.context,
        Op.RECV,
        connection,
        receive.length,
        receive.error,
        receive.solicited,
        receive.invalidated,
        receive.immediate,
    )


class ReceiveQueue:
    """A Send takes the oldest. One that finds none gets Terminate 1/2/2."""

    __slots__ = ("depth", "posted")

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.posted: deque[Receive] = deque()

    def check_room(self, count: int) -> None:
        if len(self.posted) + count > self.depth:
            raise QueueFull(f"the receive queue is full: it is {self.depth} deep")

    def take(self) -> Receive | None:
        try:
            return self.posted.popleft()  # atomic, so the sharers of a queue need no lock for it
        except IndexError:
            return None

    def flush(self, error: Error, connection: object) -> list[Completion]:
        flushed = []
        while receive := self.take():
            receive._finish(error)
            flushed.append(completion_of(receive, connection))
        return flushed


class SharedReceiveQueue:
    """Receives that any connection made with `srq=` may use. They all complete on `cq`."""

    def __init__(self, cq: BaseCompletionQueue, *, depth: int = 1024) -> None:
        if not isinstance(cq, BaseCompletionQueue):
            raise TypeError(f"cq must be a CompletionQueue, not {type(cq).__name__}")
        self._cq = cq
        self._queue = ReceiveQueue(integer("depth", depth, 1, MAX_DEPTH))
        self._lock = threading.Lock()
        self._closed = False

    @property
    def cq(self) -> Any:
        return self._cq

    @property
    def depth(self) -> int:
        return self._queue.depth

    @property
    def closed(self) -> bool:
        return self._closed

    def post_recv(self, buffer: Buffers, *, id: Any = None) -> None:
        """Offers a buffer, or a list of buffers to fill in turn, for one Send."""
        self._post([posted_receive(buffer, id)])

    def _post(self, receives: Sequence[Receive]) -> None:
        with self._lock:
            if self._closed:
                raise Closed("the shared receive queue is closed")
            self._queue.check_room(len(receives))
            self._cq._completions.reserve(len(receives))
            self._queue.posted.extend(receives)

    def close(self) -> None:
        """Flushes the receives that no Send has begun to use."""
        with self._lock:
            self._closed = True
            flushed = self._queue.flush(Closed("the shared receive queue was closed"), None)
        self._cq._completions.settle(flushed, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
