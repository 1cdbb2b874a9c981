"""The blocking CompletionQueue."""

import time
from collections.abc import Callable, Iterator
from typing import Self

from iwarp._blocking.handlers import check_handler
from iwarp._blocking.poller import CallerPoller
from iwarp._blocking.service import service
from iwarp._blocking.wait import may_close, run
from iwarp._endpoint.queues.cq import BaseCompletionQueue, Completion, Completions, at_most
from iwarp._endpoint.runtime.loop import deadline_after
from iwarp._errors import Closed


class CompletionQueue(BaseCompletionQueue):
    """The queue on which one or more connections report posted work that has finished.

    Each work request takes one of the `depth` places from when it is posted until its completion is
    taken. If there is no free place, the call that posts raises `QueueFull`.

    If you give a `handler`, it is called with each completion in turn, on a thread of iwarp's.
    """

    def __init__(
        self, *, depth: int = 4096, handler: Callable[[Completion], object] | None = None
    ) -> None:
        check_handler(handler)
        self._completions = Completions(service(), depth, handler)
        self._polled: CallerPoller | None = None

    def _poller(self) -> CallerPoller | None:
        """A caller can poll one socket, so it does if only one connection is reporting here."""
        completions = self._completions
        poller: CallerPoller | None = None
        if sole := completions.sole:
            poller = sole.poller
        elif (busiest := completions.busiest) and busiest.poller.can_hand_back:
            poller = busiest.poller
        if (before := self._polled) is not poller:
            self._polled = poller
            if before:
                before.hand_back()
        return poller

    def poll(self, limit: int | None = None) -> list[Completion]:
        """Takes the completions that are there now, oldest first, and at most `limit` of them.

        It never waits, and it still works after `close`.
        """
        if not self._completions.items:
            if poller := self._poller():
                poller.poll_once(keep=not self._completions.selected)
            else:
                time.sleep(0)  # a loop of polls must let the service thread have the GIL
        return self._completions.poll(limit)

    def wait(self, timeout: float | None = None, *, solicited: bool = False) -> Completion:
        """Waits for a completion, and takes the oldest.

        With `solicited=True`, it waits until the queue holds one that is solicited or flushed.
        """
        completions, deadline = self._completions, deadline_after(timeout)
        if not solicited and self._wait_briefly(deadline):
            with completions.waitq.lock:
                if completions.items:
                    return completions.pop()
        return run(completions.waitq, completions.wait(deadline, solicited), self._poller())

    def wait_many(
        self, timeout: float | None = None, *, limit: int | None = None
    ) -> list[Completion]:
        """Waits for a completion, and then takes all that there are, or the oldest `limit`."""
        completions, deadline, most = self._completions, deadline_after(timeout), at_most(limit, 1)
        if self._wait_briefly(deadline):
            with completions.waitq.lock:
                if completions.items:
                    return completions.pop_many(most)
        return run(completions.waitq, completions.wait_many(deadline, most), self._poller())

    def _wait_briefly(self, deadline: float) -> bool:
        """The usual case, in fewer steps. Returns whether a completion may simply be taken."""
        completions = self._completions
        if completions.handler or completions.waitq.is_reentrant_call():
            return False
        if not (completions.items or completions.sealed) and (sole := completions.sole):
            sole.poller.wait_briefly(deadline)
        return True

    def wait_for(self, id: object, timeout: float | None = None) -> Completion:
        """Takes the oldest completion that has this `id`, waiting for one, and leaves the rest.

        Many threads or tasks can each wait for their own work in this way. The work must be
        signalled, and nothing else may take its completion first, as `wait` and `poll` would.

        Ids match as a dictionary's keys do. One that cannot be a key, such as a `bytearray`,
        matches only itself.
        """
        steps = self._completions.wait_for(id, deadline_after(timeout))
        return run(self._completions.waitq, steps, self._poller())

    def close(self) -> None:
        """Refuses new work, and wakes those who wait. The handler is not called again."""
        if may_close(self._completions.waitq, self.close):
            run(self._completions.waitq, self._completions.close())

    def __iter__(self) -> Iterator[Completion]:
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
