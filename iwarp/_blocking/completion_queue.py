"""The blocking CompletionQueue."""

import time
from collections.abc import Callable, Iterator
from math import inf
from typing import Self

from iwarp._blocking.handlers import check_handler
from iwarp._blocking.service import service
from iwarp._blocking.wait import may_close, run
from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.queues.cq import (
    Attached,
    BaseCompletionQueue,
    CompletionChannel,
    at_most,
    new_completions,
)
from iwarp._endpoint.runtime.front_ends import ConnectionT
from iwarp._endpoint.runtime.loop import deadline_after
from iwarp._errors import Closed

_STREAK = 3  # so many takings in a row from one connection make it the busiest


class CompletionQueue(BaseCompletionQueue[ConnectionT]):
    """The queue on which one or more connections report posted work that has finished.

    Each work request takes one of the `depth` places from when it is posted until its completion is
    taken. If there is no free place, the call that posts raises `QueueFull`.

    If you give a `handler`, it is called with each completion in turn, on a thread of iwarp's.
    """

    _latest: Attached | None = None  # where the last completion came from, and how many in a row
    _streak = 0

    def __init__(
        self,
        *,
        depth: int = 4096,
        handler: Callable[[Completion[ConnectionT]], object] | None = None,
    ) -> None:
        check_handler(handler)
        self._channel = CompletionChannel(service(), new_completions(depth), handler)

    def _polled(self) -> Attached | None:
        """A caller can serve one socket, so it does if only one connection is reporting here."""
        return self._channel.sole or (self._latest if self._streak >= _STREAK else None)

    def _note_source(self, completion: Completion) -> None:
        """Only a hint comes of this, so it needs no lock."""
        latest, source = self._latest, self._channel.attached.get(id(completion.connection))
        if source is not latest and latest and self._streak >= _STREAK:
            latest.verbs.hand_back()
        self._latest, self._streak = source, self._streak + 1 if source is latest else 0

    def _label(self, taken: list[Completion]) -> None:
        super()._label(taken)
        if taken and not self._channel.sole:
            self._note_source(taken[-1])

    def _look(self) -> None:
        channel = self._channel
        if channel.completions.count:
            return
        # Someone may be asleep on the queue's descriptor, and so count on the progress thread.
        if (polled := self._polled()) and not channel.wakeup:
            polled.verbs.poll(channel.completions, 0)
        else:
            time.sleep(0)  # a loop of polls must let the service thread have the GIL

    def _wait(
        self, taken: list[Completion], most: int, timeout: float | None, solicited: bool
    ) -> None:
        channel, deadline = self._channel, inf if timeout is None else deadline_after(timeout)
        completions = channel.completions
        if not (solicited or channel.handler or channel.waitq.is_reentrant_call()):
            if not (completions.count or channel.sealed) and (sole := channel.sole):
                sole.verbs.poll(completions, deadline)
            completions.take(taken, most)
        if not taken:
            polled = self._polled()
            steps = channel.wait(taken, most, deadline, solicited)
            run(channel.waitq, steps, polled.poller if polled else None)
        self._label(taken)

    def wait(
        self, timeout: float | None = None, *, solicited: bool = False
    ) -> Completion[ConnectionT]:
        """Waits for a completion, and takes the oldest.

        With `solicited=True`, it waits until the queue holds one that is solicited or flushed.
        """
        taken: list[Completion] = []
        try:
            self._wait(taken, 1, timeout, solicited)
            return taken[0]
        except BaseException:
            self._channel.put_back(taken)
            raise

    def wait_many(
        self, timeout: float | None = None, *, limit: int | None = None
    ) -> list[Completion[ConnectionT]]:
        """Waits for a completion, and then takes all that there are, or the oldest `limit`."""
        taken: list[Completion] = []
        try:
            self._wait(taken, at_most(limit, 1), timeout, False)
            return taken
        except BaseException:
            self._channel.put_back(taken)
            raise

    def wait_for(self, id: object, timeout: float | None = None) -> Completion[ConnectionT]:
        """Takes the oldest completion that has this `id`, waiting for one, and leaves the rest.

        Many threads or tasks can each wait for their own work in this way. The work must be
        signalled, and nothing else may take its completion first, as `wait` and `poll` would.

        Ids match as a dictionary's keys do. One that cannot be a key, such as a `bytearray`,
        matches only itself.
        """
        channel, polled = self._channel, self._polled()
        taken: list[Completion] = []
        try:
            steps = channel.wait_for(taken, id, deadline_after(timeout))
            run(channel.waitq, steps, polled.poller if polled else None)
            self._label(taken)
            return taken[0]
        except BaseException:
            channel.put_back(taken)
            raise

    def close(self) -> None:
        """Refuses new work, and wakes those who wait. The handler is not called again."""
        if may_close(self._channel.waitq, self.close):
            run(self._channel.waitq, self._channel.close())

    def __iter__(self) -> Iterator[Completion[ConnectionT]]:
        """Yields completions until the queue is closed."""
        try:
            while True:
                yield self.wait()
        except Closed:
            return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
