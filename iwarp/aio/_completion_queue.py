"""The asyncio CompletionQueue."""

from collections.abc import Callable
from typing import Self

from iwarp._endpoint.queues.cq import BaseCompletionQueue, Completion, Completions, at_most
from iwarp._endpoint.runtime.loop import deadline_after
from iwarp._errors import Closed
from iwarp.aio._loop import AsyncioLoop
from iwarp.aio._wait import run, run_fairly


class CompletionQueue(BaseCompletionQueue):
    """The queue on which one or more connections report posted work that has finished.

    It is like `iwarp.CompletionQueue`, but the `handler` runs on the event loop and may be async.
    """

    def __init__(
        self, *, depth: int = 4096, handler: Callable[[Completion], object] | None = None
    ) -> None:
        self._completions = Completions(AsyncioLoop(), depth, handler)

    async def wait(self, timeout: float | None = None, *, solicited: bool = False) -> Completion:
        """Waits for a completion, and takes the oldest.

        With `solicited=True`, it waits until the queue holds one that is solicited or flushed.
        """
        completions = self._completions
        return await run_fairly(
            completions.waitq, completions.wait(deadline_after(timeout), solicited)
        )

    async def wait_many(
        self, timeout: float | None = None, *, limit: int | None = None
    ) -> list[Completion]:
        """Waits for a completion, and then takes all that there are, or the oldest `limit`."""
        steps = self._completions.wait_many(deadline_after(timeout), at_most(limit, 1))
        return await run_fairly(self._completions.waitq, steps)

    async def wait_for(self, id: object, timeout: float | None = None) -> Completion:
        """Takes the oldest completion that has this `id`, waiting for one, and leaves the rest.

        Many threads or tasks can each wait for their own work in this way. The work must be
        signalled, and nothing else may take its completion first, as `wait` and `poll` would.

        Ids match as a dictionary's keys do. One that cannot be a key, such as a `bytearray`,
        matches only itself.
        """
        steps = self._completions.wait_for(id, deadline_after(timeout))
        return await run_fairly(self._completions.waitq, steps)

    async def close(self) -> None:
        """Refuses new work, and wakes those who wait. The handler is not called again."""
        if not self._completions.waitq.inherited:
            await run(self._completions.waitq, self._completions.close())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Completion:
        try:
            return await self.wait()
        except Closed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
