"""Runs the shared code's steps in the caller's thread."""

from typing import TypeVar

from iwarp._blocking.driver import Driver
from iwarp._blocking.waker import give_back, take_waker
from iwarp._endpoint.monitor import Monitor
from iwarp._endpoint.runtime import Condition, Steps, now

T = TypeVar("T")


def run(monitor: Monitor, steps: Steps[T], driver: Driver | None = None) -> T:
    """While it waits, drives the socket of `driver` if there is one."""
    try:
        with monitor.lock:
            condition, deadline = next(steps)
        return _wait(monitor, steps, driver, condition, deadline)
    except StopIteration as stop:
        result: T = stop.value
        return result


def _wait(
    monitor: Monitor, steps: Steps[T], driver: Driver | None, condition: Condition, deadline: float
) -> T:
    """Ends only by an exception, which is StopIteration if all goes well."""
    waker, slept = take_waker(), False
    try:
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
    finally:
        with monitor.lock:
            monitor.waiters.pop(waker, None)
            steps.close()
        if driver:
            driver.leave(waker)
        give_back(waker)
