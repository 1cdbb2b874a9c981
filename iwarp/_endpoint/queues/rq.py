"""Queues of posted receives: a connection's own, and one that connections share."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, Self

from iwarp._arguments import Buffers, integer
from iwarp._endpoint.engine.interface import why_full
from iwarp._endpoint.engine.queues import Completions, Receives
from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.queues.cq import MAX_DEPTH, BaseCompletionQueue, channel_of
from iwarp._endpoint.runtime.front_ends import QueueT
from iwarp._errors import Closed, Error
from iwarp._pins import unpins
from iwarp.ddp._sources import MAX_MESSAGE
from iwarp.rdmap._work import Receive, complete


def posted_receive(buffer: Buffers, id: Any) -> Receive:
    if buffer is None:
        raise TypeError("expected bytes or another buffer, not NoneType")
    receive = Receive(into=buffer)
    receive.context = id
    return receive


class ReceiveQueue:
    """A Send takes the oldest. One that finds none gets Terminate 1/2/2.

    With a `size` it is a ring, which keeps itself full. A ring's receives reserve no places on the
    completion queue, since the ring's own depth bounds how many completions they can make.
    """

    __slots__ = ("closed", "completions", "depth", "is_ring", "receives")

    def __init__(self, completions: Completions, depth: int, size: int | None) -> None:
        self.completions, self.depth, self.is_ring = completions, depth, size is not None
        ring = None if size is None else partial(Receive, limit=size)
        self.receives = Receives(completions, depth, ring)
        self.closed = False

    def check_open(self) -> None:
        if self.closed:
            raise Closed("the shared receive queue is closed")
        if self.is_ring:
            raise ValueError("a ring of receives posts its own, so post_recv() is not needed")

    def post(self, receives: Sequence[Receive]) -> None:
        """Posts all of them, or raises and posts none."""
        self.check_open()
        if full := self.receives.post(receives):
            self.check_open()
            raise why_full(full, self.depth, self.completions)

    def flush(self, error: Error, connection: object) -> bool:
        """Returns whether there were any. The application has never seen those of a ring."""
        flushed = False
        while not self.is_ring and (receive := self.receives.take()):
            complete(receive, error)
            self.completions.push(Completion(receive.context, receive.op, connection, 0, error))
            flushed = True
        return flushed


class SharedReceiveQueue(Generic[QueueT]):
    """Posted receives that all connections with the option `srq` draw on. They complete on `cq`.

    The queue holds at most `depth` receives. If you give a `size`, it is a ring: it keeps `depth`
    receives posted by itself. Each takes a Send of up to `size` octets, which you get as the
    completion's `data`.
    """

    def __init__(self, cq: QueueT, *, depth: int = 1024, size: int | None = None) -> None:
        if not isinstance(cq, BaseCompletionQueue):
            raise TypeError(f"cq must be a CompletionQueue, not {type(cq).__name__}")
        size = None if size is None else integer("size", size, 0, MAX_MESSAGE)
        depth = integer("depth", depth, 1, MAX_DEPTH)
        self._cq: QueueT = cq
        self._channel = channel_of(cq)
        self._queue = ReceiveQueue(self._channel.completions, depth, size)

    @property
    def cq(self) -> QueueT:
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

    @unpins
    def post_recv(self, buffer: Buffers, *, id: Any = None) -> None:
        """Offers a buffer, or a list of buffers to fill in turn, for one Send."""
        self._channel.waitq.check_not_inherited()
        self._queue.post([posted_receive(buffer, id)])

    def close(self) -> None:
        """Flushes the receives that no Send has begun to use."""
        if self._channel.waitq.inherited:  # a forked child's exit leaves its parent's alone
            return
        self._queue.closed = True
        self._queue.receives.close()
        self._queue.flush(Closed("the shared receive queue was closed"), None)
        self._channel.notify()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def receives_of(srq: SharedReceiveQueue) -> ReceiveQueue:
    return srq._queue
