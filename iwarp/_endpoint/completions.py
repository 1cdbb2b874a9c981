"""Completions, and the queues on which posted work reports them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import Any

from iwarp._arguments import integer
from iwarp._endpoint.channel import Channel
from iwarp._endpoint.inbox import Blockage
from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.runtime import Runtime, Steps, deadline_after, now
from iwarp._endpoint.signal import Signal
from iwarp._errors import Closed, Error, QueueFull, Timeout

MAX_DEPTH = 1 << 24


class Op(StrEnum):
    """The kind of work that completed."""

    SEND = "send"
    RECV = "recv"
    WRITE = "write"
    READ = "read"
    IMMEDIATE = "immediate"
    FETCH_ADD = "fetch_add"
    CMP_SWAP = "cmp_swap"


class Status(StrEnum):
    """How work turned out."""

    DONE = "done"
    FLUSHED = "flushed"  # the connection ended first; the completion's `error` says how


@dataclass(slots=True)
class Completion:
    """The one report of a posted work request, whose buffers are now the application's again."""

    id: Any
    op: Op
    connection: Any  # None for a receive that was flushed from a shared queue
    length: int = 0
    error: Error | None = None
    solicited: bool = False
    invalidated: int | None = None  # the STag of ours that the received Send invalidated
    immediate: bytes | None = None  # the 8 octets of received Immediate Data
    original: int | None = None  # what the target of an atomic held before

    @property
    def status(self) -> Status:
        return Status.FLUSHED if self.error else Status.DONE


class Completions(Channel[Completion]):
    """Each work request reserves its place when it is posted, so the queue cannot overflow."""

    def __init__(
        self,
        runtime: Runtime,
        depth: int,
        handler: Callable[[Completion], object] | None,
    ) -> None:
        if handler is not None and not callable(handler):
            raise TypeError("handler must be callable")
        super().__init__(runtime, handler)
        self.depth = integer("depth", depth, 1, MAX_DEPTH)
        # The connections that report here, and whether unread Sends hold up the work of each.
        self.feeders: dict[Monitor, Callable[[], Blockage | None]] = {}
        self._end: Error | None = None  # of the connection whose own queue this is
        self._reserved = 0
        self._urgent = 0  # how many items are solicited or flushed
        self._signal: Signal | None = None

    @property
    def selected(self) -> bool:
        """Someone may be asleep on its descriptor, and so counts on the service thread."""
        return self._signal is not None

    def reserve(self, count: int) -> None:
        with self.monitor.lock:
            if self.sealed:
                raise Closed("the completion queue is closed")
            if self._reserved + count > self.depth:
                raise QueueFull(
                    f"the completion queue is full: it is {self.depth} deep, and"
                    f" {self._reserved} work requests are under way or not yet polled"
                )
            self._reserved += count

    def settle(self, completions: list[Completion], silent: int) -> None:
        """Adds completions, and frees the places of so much work that gives none."""
        with self.monitor.lock:
            self._reserved -= silent
            if completions and self._signal and not self.items:
                self._signal.set()
            for completion in completions:
                self._urgent += completion.solicited or completion.error is not None
                self._add(completion)
            self.monitor.changed()

    def pop(self) -> Completion:
        completion = self.items.popleft()
        self._reserved -= 1
        self._urgent -= completion.solicited or completion.error is not None
        if self._signal and not self.items:
            self._signal.clear()
        return completion

    def _check_pollable(self) -> None:
        if self.handler and not self.sealed:
            raise ValueError("this queue's completions go to its handler")

    def poll(self, limit: int | None) -> list[Completion]:
        most = MAX_DEPTH if limit is None else integer("limit", limit, 0, 1 << 62)
        with self.monitor.lock:
            self._check_pollable()
            return [self.pop() for _ in range(min(most, len(self.items)))]

    def wait(self, timeout: float | None, solicited: bool) -> Steps[Completion]:
        self._check_pollable()
        deadline = deadline_after(timeout)

        def ready() -> object:
            return (self._urgent if solicited else self.items) or self.sealed or self._end

        while not ready():
            # One connection's trouble must not end a wait that serves others too.
            watchful = deadline == inf and len(self.feeders) == 1
            before = self._blockage() if watchful else None
            yield ready, now() + Blockage.PATIENCE if watchful else deadline
            if not ready() and (not watchful or (before and self._blockage() == before)):
                why = f": {blockage}" if (blockage := self._blockage()) else ""
                raise Timeout(f"no {'solicited ' * solicited}completion came in time{why}")
        if not self.items:
            raise copy.copy(self._end) if self._end else Closed("the completion queue is closed")
        return self.pop()

    def _blockage(self) -> Blockage | None:
        return next(filter(None, (blockage() for blockage in tuple(self.feeders.values()))), None)

    def end(self, error: Error) -> None:
        """Its connection has ended, so unless others use it too, there is nothing to wait for."""
        with self.monitor.lock:
            if not self.feeders:
                self._end = error
                self.monitor.changed()

    def fileno(self) -> int:
        with self.monitor.lock:
            self._check_pollable()
            if self.sealed:
                raise ValueError("the completion queue is closed")
            if not self._signal:
                self._signal = Signal()
                if self.items:
                    self._signal.set()
            return self._signal.fileno()

    def close(self) -> Steps[None]:
        if self._signal:
            self._signal.close()
            self._signal = None
        return (yield from self.seal(drain=False))


class BaseCompletionQueue:
    """The methods of a completion queue that never wait."""

    _completions: Completions

    @property
    def depth(self) -> int:
        return self._completions.depth

    @property
    def closed(self) -> bool:
        return self._completions.sealed

    def poll(self, limit: int | None = None) -> list[Completion]:
        """Takes the completions that are there now, oldest first. It works after `close` too."""
        return self._completions.poll(limit)

    def fileno(self) -> int:
        """A descriptor for `selectors`, readable for as long as there are completions."""
        return self._completions.fileno()
