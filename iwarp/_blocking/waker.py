"""How a thread sleeps: until another wakes it, and perhaps also until a socket is ready."""

import select
import threading
from math import inf

from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, now
from iwarp._endpoint.runtime.wakeup import WakeupFd
from iwarp._forks import after_fork

_LONGEST_SLEEP = 86400.0  # `poll` refuses timeouts of weeks


class Waker:
    """For a thread that cannot poll, because of the system or for want of a descriptor."""

    can_poll = in_use = False

    def __init__(self) -> None:
        self.armed, self.thread = False, threading.get_ident()
        self._event = threading.Event()

    def wake(self) -> None:
        self.armed = False
        self._event.set()

    def fileno(self) -> int:
        """The descriptor that `wake` makes readable, if it has one."""
        return -1

    def sleep(self, timeout: float, fd: int = -1, events: int = 0, busy: float = 0) -> int:
        """Returns those of `events` that are ready on `fd`. Spins for `busy` seconds first."""
        self._event.wait(min(timeout, _LONGEST_SLEEP))
        self.armed = False
        self._event.clear()
        return 0


class PollingWaker(Waker):
    can_poll = True

    def __init__(self) -> None:
        self.armed, self.thread = False, threading.get_ident()
        self._wakeup = WakeupFd()
        self._poll_for(-1, 0)

    def wake(self) -> None:
        self.armed = False
        try:
            self._wakeup.set()
        except BaseException:  # Ctrl-C in this thread must not leave another asleep
            self._wakeup.set()
            raise

    def fileno(self) -> int:
        return self._wakeup.fileno()

    def sleep(self, timeout: float, fd: int = -1, events: int = 0, busy: float = 0) -> int:
        if fd != self._fd or events != self._events:
            self._poll_for(fd, events)
        ready, poll, found = 0, self._poll.poll, None
        if busy:
            busy = min(busy, timeout)
            until, timeout = now() + busy, timeout - busy
            while not (found := poll(0)) and now() < until:
                pass
        for polled, flags in found or poll(
            max(0.0, min(timeout, _LONGEST_SLEEP)) * 1000 if timeout < inf else None
        ):
            if polled != fd:
                self._wakeup.clear()
            else:  # an error or a hang-up is found by whichever call comes next
                ready = WRITABLE if flags == select.POLLOUT else events
        self.armed = False
        return ready

    def _poll_for(self, fd: int, events: int) -> None:
        poll = select.poll()  # a new one, so that Ctrl-C cannot leave the thread's half changed
        poll.register(self._wakeup.fileno(), select.POLLIN)
        if events and fd >= 0:  # or else another thread has closed the socket
            reading = select.POLLIN if events & READABLE else 0
            poll.register(fd, reading | (select.POLLOUT if events & WRITABLE else 0))
        self._poll = poll
        self._fd: int = fd
        self._events: int = events


_local = threading.local()


def take_waker() -> Waker:
    """The thread's own, until `in_use` is cleared. A signal handler inside a wait gets another."""
    waker: Waker | None = getattr(_local, "waker", None)
    if waker is None or waker.in_use:
        try:
            waker = _local.waker = PollingWaker()
        except (AttributeError, OSError):
            return Waker()
    waker.in_use = True
    return waker


def can_poll() -> bool:
    """Whether this thread's next wait can watch a socket."""
    waker = take_waker()
    waker.in_use = False
    return waker.can_poll


after_fork(lambda: _local.__dict__.clear())
