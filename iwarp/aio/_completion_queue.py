"""The asyncio CompletionQueue."""

from collections.abc import Callable
from typing import Self

from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.queues.cq import (
    BaseCompletionQueue,
    CompletionChannel,
    at_most,
    new_completions,
)
from iwarp._endpoint.runtime.front_ends import ConnectionT
from iwarp._endpoint.runtime.loop import Steps, deadline_after
from iwarp._errors import Closed
from iwarp.aio._loop import AsyncioLoop
from iwarp.aio._wait import run, run_fairly


class CompletionQueue(BaseCompletionQueue[ConnectionT]):
    """The queue on which one or more connections report posted work that has finished.

    It is like `iwarp.CompletionQueue`, but the `handler` runs on the event loop and may be async.
    """

    def __init__(
        self,
        *,
        depth: int = 4096,
        handler: Callable[[Completion[ConnectionT]], object] | None = None,
    ) -> None:
        self._channel = CompletionChannel(AsyncioLoop(), new_completions(depth), handler)

    async def _take(self, taken: list[Completion], steps: Steps[None]) -> list[Completion]:
        try:
            await run_fairly(self._channel.waitq, steps)
            self._label(taken)
            return taken
        except BaseException:
            self._channel.put_back(taken)
            raise

    async def wait(
        self, timeout: float | None = None, *, solicited: bool = False
    ) -> Completion[ConnectionT]:
        """Waits for a completion, and takes the oldest.

        With `solicited=True`, it waits until the queue holds one that is solicited or flushed.
        """
        taken: list[Completion] = []
        steps = self._channel.wait(taken, 1, deadline_after(timeout), solicited)
        return (await self._take(taken, steps))[0]

    async def wait_many(
        self, timeout: float | None = None, *, limit: int | None = None
    ) -> list[Completion[ConnectionT]]:
        """Waits for a completion, and then takes all that there are, or the oldest `limit`."""
        taken: list[Completion] = []
        steps = self._channel.wait(taken, at_most(limit, 1), deadline_after(timeout), False)
        return await self._take(taken, steps)

    async def wait_for(self, id: object, timeout: float | None = None) -> Completion[ConnectionT]:
        """Takes the oldest completion that has this `id`, waiting for one, and leaves the rest.

        Many threads or tasks can each wait for their own work in this way. The work must be
        signalled, and nothing else may take its completion first, as `wait` and `poll` would.

        Ids match as a dictionary's keys do. One that cannot be a key, such as a `bytearray`,
        matches only itself.
        """
        taken: list[Completion] = []
        steps = self._channel.wait_for(taken, id, deadline_after(timeout))
        return (await self._take(taken, steps))[0]

    async def close(self) -> None:
        """Refuses new work, and wakes those who wait. The handler is not called again."""
        if not self._channel.waitq.inherited:
            await run(self._channel.waitq, self._channel.close())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Completion[ConnectionT]:
        try:
            return await self.wait()
        except Closed:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
