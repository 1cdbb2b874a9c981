"""Runs a call's steps on the event loop, where no caller is there to run them."""

from math import inf

from iwarp._endpoint.runtime.loop import EventLoop, Ready, Steps, Timer, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue


class Background:
    """Its methods need the lock of `waitq`, except those that the loop calls."""

    def __init__(self, loop: EventLoop, waitq: WaitQueue, steps: Steps[None]) -> None:
        self._loop, self._waitq, self._steps = loop, waitq, steps
        self._timer: Timer | None = None
        self._ready: Ready | None = None
        self._deadline = inf
        self.armed = False

    def step(self) -> None:
        self._stop_waiting()
        if not (awaited := next(self._steps, None)):
            return
        condition, self._deadline = awaited
        self._waitq.waiters[self], self.armed = condition, True
        if isinstance(condition, Ready):
            self._ready = condition
            self._loop.watch(condition.sock, condition.events, self._on_ready)
        if self._deadline < inf:
            self._timer = self._loop.call_later(self._deadline - now(), self._on_timer)

    def close(self) -> None:
        self._stop_waiting()
        self._steps.close()

    def _stop_waiting(self) -> None:
        self._waitq.waiters.pop(self, None)
        if self._timer:
            self._timer.cancel()
        if self._ready:
            self._loop.watch(self._ready.sock, 0, self._on_ready)
        self._timer = self._ready = None

    def wake(self) -> None:
        self.armed = False
        self._loop.call_soon(self._resume)

    def _on_ready(self, events: int) -> None:
        if ready := self._ready:
            ready.is_met = True
        self._resume()

    def _on_timer(self) -> None:
        self._resume(slack=0.02)  # a loop may be as early as its clock is coarse

    def _resume(self, slack: float = 0) -> None:
        with self._waitq.lock:
            condition = self._waitq.waiters.get(self)  # a callback from an earlier wait is stale
            if condition and (condition() or now() + slack >= self._deadline):
                self.step()
