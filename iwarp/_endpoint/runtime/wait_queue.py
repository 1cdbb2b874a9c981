"""The lock and the waiters of a connection, a listener or a queue."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

from iwarp._endpoint.runtime.loop import Condition
from iwarp._errors import Error
from iwarp._forks import after_fork
from iwarp._locks import RLock


class Waker(Protocol):
    @property
    def armed(self) -> bool:
        """Its owner is asleep, or about to be."""

    def wake(self) -> None: ...


class WaitQueue:
    """Guards one object, and knows who is waiting on it."""

    __slots__ = ("__weakref__", "check_not_inherited", "is_reentrant_call", "lock", "waiters")

    def __init__(self) -> None:
        lock: Any = RLock()  # never entered twice; but only this kind knows its owner
        self.lock: AbstractContextManager[object] = lock
        # True in a signal handler that has interrupted work on this very object. A call that does
        # not take the lock begins with this, which raises in a forked child, as the lock would.
        self.is_reentrant_call: Callable[[], bool] = lock._is_owned
        self.check_not_inherited: Callable[[], object] = self.is_reentrant_call
        self.waiters: dict[Waker, Condition] = {}
        _waitqs.add(self)

    @property
    def inherited(self) -> bool:
        return isinstance(self.lock, _Inherited)

    def notify(self) -> None:
        """Wakes the waiters whose conditions now hold. To be called under the lock."""
        for waker, condition in self.waiters.items():
            if waker.armed and condition():
                waker.wake()


def interrupted() -> RuntimeError:
    return RuntimeError("a signal handler that interrupts a call may only close or disconnect")


def _refuse_child() -> NoReturn:
    raise Error("this belongs to the parent process: a forked child must connect or listen anew")


class _Inherited:
    """Stands in for a lock after a fork, since the socket that it guards is the parent's."""

    def __enter__(self) -> None:
        _refuse_child()

    def __exit__(self, *exception: object) -> None:
        pass


_waitqs: weakref.WeakSet[WaitQueue] = weakref.WeakSet()


@after_fork
def _disown() -> None:
    for waitq in _waitqs:
        waitq.lock = _Inherited()
        waitq.is_reentrant_call = waitq.check_not_inherited = _refuse_child
