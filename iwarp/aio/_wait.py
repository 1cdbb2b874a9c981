"""Runs the shared code's steps in the caller's task."""

import asyncio
from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Any, Generic, TypeVar

from iwarp._endpoint.runtime.loop import Condition, Steps, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue
from iwarp.aio._waker import Waker

T = TypeVar("T")
M = TypeVar("M", bound=AbstractAsyncContextManager[Any, None])

_CALLS_IN_A_TURN = 64
_unbroken = 0  # calls that have been made since one let the loop run


async def run(waitq: WaitQueue, steps: Steps[T]) -> T:
    """A result is taken only after the last await, so a cancellation cannot lose one."""
    try:
        while True:
            with waitq.lock:
                condition, deadline = next(steps)
            await wait(waitq, condition, deadline)
    except StopIteration as stop:
        result: T = stop.value
        return result
    except BaseException:
        with waitq.lock:
            steps.close()
        raise


def must_yield() -> bool:
    """For calls that may be made in a loop and never have to wait, which would starve others."""
    global _unbroken
    _unbroken = (_unbroken + 1) % _CALLS_IN_A_TURN
    return not _unbroken


async def run_fairly(waitq: WaitQueue, steps: Steps[T]) -> T:
    if must_yield():
        await asyncio.sleep(0)
    return await run(waitq, steps)


async def wait(waitq: WaitQueue, condition: Condition, deadline: float) -> None:
    global _unbroken
    while not condition():
        _unbroken, waker, timer = 0, Waker(), None
        if deadline < inf:
            timer = waker.get_loop().call_later(deadline - now(), waker.wake)
        waitq.waiters[waker] = condition
        try:
            await waker
        finally:
            del waitq.waiters[waker]
            if timer:
                timer.cancel()
        if timer and now() >= deadline:
            return


class Opening(Coroutine[Any, Any, M], Generic[M]):
    """A coroutine that opens something, and that `async with` takes without an `await`."""

    def __init__(self, coroutine: Coroutine[Any, Any, M]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, M]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> M:
        self._opened = await self._coroutine
        return self._opened

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)
