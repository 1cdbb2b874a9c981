"""How a task sleeps, and is woken.

A plain future resumes its task on the event loop's next turn, which costs about as much as a small
message does. So the first task that a socket's callback wakes runs as soon as that call returns.
"""

import asyncio
import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any


class _Turn(threading.local):
    woken: "list[Waker] | None" = None  # it is a list during a socket's callback


_turn = _Turn()


class Waker(asyncio.Future[None]):
    """Only a task may await it, and so its one callback is that task's."""

    armed = True

    def add_done_callback(self, fn: Callable[[Any], object], /, *, context: Any = None) -> None:
        self.resume: Callable[[Any], object] = fn
        self.context: Context = context

    def wake(self) -> None:
        if not self.armed:
            return
        self.armed = False
        self.set_result(None)
        if _turn.woken == []:
            _turn.woken.append(self)
        else:
            self.resume_later()

    def cancel(self, msg: Any = None) -> bool:
        if is_cancelled := super().cancel(msg):
            self.armed = False
            self.resume_later()
        return is_cancelled

    def resume_later(self) -> None:
        if not (loop := self.get_loop()).is_closed():
            loop.call_soon(self.resume, self, context=self.context)


def on_socket(callback: Callable[[int], None], events: int) -> None:
    """Makes a socket's callback, and then resumes the first task that it woke."""
    woken = _turn.woken = []
    try:
        callback(events)
    except BaseException:
        for waker in woken:
            waker.resume_later()
        raise
    finally:
        _turn.woken = None
    for waker in woken:
        waker.context.run(waker.resume, waker)
