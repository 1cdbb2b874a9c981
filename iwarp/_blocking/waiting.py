"""Runs the shared code's steps in the caller's thread."""

import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from iwarp._blocking.driver import Driver
from iwarp._blocking.waker import Waker, take_waker
from iwarp._endpoint.monitor import Monitor, interrupted
from iwarp._endpoint.runtime import Condition, Steps, now

T = TypeVar("T")


def run(monitor: Monitor, steps: Steps[T], driver: Driver | None = None) -> T:
    """While it waits, drives the socket of `driver` if there is one."""
    if monitor.held_here():
        raise interrupted()
    waker = None
    try:
        try:
            with monitor.lock:
                awaited = next(steps)
            _wait(monitor, steps, driver, waker := take_waker(), awaited)
        except StopIteration as stop:
            if waker:
                _stop_waiting(monitor, driver, waker)
            result: T = stop.value
            return result
    except BaseException:  # Ctrl-C may come anywhere above, even as the wait is being ended
        if not monitor.inherited:
            with monitor.lock:
                steps.close()
            if waker:
                _stop_waiting(monitor, driver, waker)
        raise


def may_close(monitor: Monitor, later: Callable[[], object]) -> bool:
    """A forked child's exit must not close what is its parent's; and a signal handler cannot wait
    for the call that it has interrupted, so it leaves the close to another thread."""
    if monitor.inherited:
        return False
    if monitor.held_here():
        threading.Thread(target=later, name="iwarp-close").start()
        return False
    return True


def _wait(
    monitor: Monitor,
    steps: Steps[T],
    driver: Driver | None,
    waker: Waker,
    awaited: tuple[Condition, float],
) -> NoReturn:
    """Ends only by an exception, which is StopIteration if all goes well."""
    (condition, deadline), slept = awaited, False
    while True:
        with monitor.lock:
            while condition() or (slept and now() >= deadline):
                condition, deadline = next(steps)
                slept = False
            monitor.waiters[waker] = condition
            waker.armed = True
        if driver:
            driver.drive(waker, deadline - now())
        else:
            waker.sleep(deadline - now())
        slept = True


def _stop_waiting(monitor: Monitor, driver: Driver | None, waker: Waker) -> None:
    with monitor.lock:
        monitor.waiters.pop(waker, None)
    if driver:
        driver.leave(waker)
    waker.in_use = False
