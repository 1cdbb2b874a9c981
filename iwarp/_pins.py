"""A call that raises leaves its caller's buffers unpinned.

A traceback keeps its frames, and a frame keeps its views. So without this, leaving
`with mmap(...)` would raise BufferError in place of the call's own error.
"""

import functools
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def unpin(error: BaseException) -> None:
    """Drops the variables of the calls that `error` has left."""
    traceback.clear_frames(error.__traceback__)


def unpins(call: Callable[P, T]) -> Callable[P, T]:
    """The calls that are made most often do this for themselves, which is quicker."""

    @functools.wraps(call)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            unpin(error)
            raise

    return guarded


def unpins_async(call: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await call(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            unpin(error)
            raise

    return guarded
