"""The one loop in which a blocking call waits: it runs the call's steps in the caller's thread."""

import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from iwarp._blocking.poller import CallerPoller
from iwarp._blocking.waker import Waker, take_waker
from iwarp._endpoint.runtime.loop import Condition, Ready, Steps, now
from iwarp._endpoint.runtime.wait_queue import WaitQueue, interrupted
from iwarp._errors import Error

T = TypeVar("T")


def run(waitq: WaitQueue, steps: Steps[T], poller: CallerPoller | None = None) -> T:
    """While it waits, polls the socket of `poller` if there is one."""
    if waitq.is_reentrant_call():
        raise interrupted()
    waker = None
    try:
        try:
            with waitq.lock:
                awaited = next(steps)
            _wait(waitq, steps, poller, waker := take_waker(), awaited)
        except StopIteration as stop:
            if waker:
                _stop_waiting(waitq, poller, waker)
            result: T = stop.value
            return result
    except BaseException as error:  # Ctrl-C may come anywhere above, even as the wait is ended
        if not waitq.inherited:
            if poller and not isinstance(error, Error):
                poller.recover()
            with waitq.lock:
                steps.close()
            if waker:
                _stop_waiting(waitq, poller, waker)
        raise


def may_close(waitq: WaitQueue, later: Callable[[], object]) -> bool:
    """A forked child's exit must not close what is its parent's; and a signal handler cannot wait
    for the call that it has interrupted, so it leaves the close to another thread."""
    if waitq.inherited:
        return False
    if waitq.is_reentrant_call():
        threading.Thread(target=later, name="iwarp-close").start()
        return False
    return True


def _wait(
    waitq: WaitQueue,
    steps: Steps[T],
    poller: CallerPoller | None,
    waker: Waker,
    awaited: tuple[Condition, float],
) -> NoReturn:
    """Ends only by an exception, which is StopIteration if all goes well."""
    (condition, deadline), slept = awaited, False
    while True:
        with waitq.lock:
            while condition() or (slept and now() >= deadline):
                condition, deadline = next(steps)
                slept = False
            waitq.waiters[waker] = condition
            waker.armed = True
        if isinstance(condition, Ready):
            ready = waker.sleep(deadline - now(), condition.sock.fileno(), condition.events)
            condition.is_met = ready > 0
        elif poller:
            poller.sleep(waker, deadline)
        else:
            waker.sleep(deadline - now())
        slept = True


def _stop_waiting(waitq: WaitQueue, poller: CallerPoller | None, waker: Waker) -> None:
    with waitq.lock:
        waitq.waiters.pop(waker, None)
    if poller:
        poller.leave(waker)
    waker.in_use = False
