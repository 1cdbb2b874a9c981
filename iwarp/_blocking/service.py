"""The one thread that does Python's part for every connection on which no caller is waiting."""

import heapq
import itertools
import os
import select
import selectors
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf

import iwarp._log as log
import iwarp._sockets as sockets
from iwarp._blocking.handlers import HandlerPool
from iwarp._endpoint.runtime.loop import READABLE, HandlerSource, now
from iwarp._endpoint.runtime.wakeup import WakeupFd
from iwarp._forks import after_fork
from iwarp._locks import RLock
from iwarp._sockets import Resolution
from iwarp.accel._backend import HAS_ENGINE, native

_LONGEST_SLEEP = 86400.0  # selectors refuse timeouts of weeks
_FEW_TIMERS = 1024
_REPORTS_IN_A_TURN = 256


class _Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Service:
    """An event loop that any thread may change. It runs none of the application's code."""

    is_running, is_closed = True, False

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        # epoll and kqueue see a change while they wait; the others must be woken for it.
        self._sees_changes = hasattr(self._selector, "fileno")
        self._wakeup = WakeupFd()
        self._selector.register(self._wakeup, READABLE, lambda events: self._wakeup.clear())
        self._lock = RLock()  # a signal handler may close something else in between
        self._timers: list[tuple[float, int, _Timer]] = []
        self._weed_at = _FEW_TIMERS
        # Watched since this turn began. An event for one may be that of a closed socket which had
        # its number, and a true one comes again in the next turn.
        self._fresh: set[int] = set()
        self._sequence = itertools.count()
        self._asleep_until = -inf
        self._shortest = inf  # of the delays that have been asked for in this turn
        self._handlers = HandlerPool()
        self._soon: deque[Callable[[], None]] = deque()
        self._has_progress_thread = False
        threading.Thread(target=self._run, name="iwarp-service", daemon=True).start()

    def watch(self, sock: socket.socket, events: int, callback: Callable[[int], None]) -> None:
        with self._lock:
            fd, selector = sock.fileno(), self._selector
            try:
                if fd not in selector.get_map():
                    if events:
                        self._fresh.add(fd)
                        selector.register(fd, events, callback)
                elif events:
                    selector.modify(fd, events, callback)
                else:
                    selector.unregister(fd)
            except BaseException:
                self._forget(fd)
                raise
        if not self._sees_changes:
            self._wakeup.set()

    def _forget(self, fd: int) -> None:
        """After Ctrl-C, epoll may have a descriptor that its selector has lost track of."""
        with suppress(KeyError, ValueError):
            self._selector.unregister(fd)
        if sys.platform == "linux" and isinstance(self._selector, selectors.EpollSelector):
            ours = self._selector.fileno()
            with suppress(OSError, ValueError), select.epoll.fromfd(os.dup(ours)) as epoll:
                epoll.unregister(fd)

    def has_progress_thread(self) -> bool:
        """Starts it if need be. For want of a descriptor, this thread does its work for now."""
        with self._lock:
            try:
                if HAS_ENGINE and not self._has_progress_thread:
                    self._selector.register(native.start_thread(), READABLE, self._take_reports)
                    self._has_progress_thread = True
            except OSError:
                pass
            return self._has_progress_thread

    @staticmethod
    def _take_reports(events: int) -> None:
        for _ in range(_REPORTS_IN_A_TURN):
            if not (engine := native.next_reported()):
                return
            engine.on_news()

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._soon.append(callback)
        self._wakeup.set()

    def call_later(self, delay: float, callback: Callable[[], None]) -> _Timer:
        timer, when = _Timer(callback), now() + delay
        with self._lock:
            heapq.heappush(self._timers, (when, next(self._sequence), timer))
            self._shortest = min(self._shortest, delay)
            if when < self._asleep_until:
                self._wakeup.set()
                self._asleep_until = -inf
        return timer

    def resolve(self, host: str, port: int, callback: Callable[[Resolution], None]) -> None:
        # A look-up cannot be interrupted, so it has a thread that can be left behind.
        def look_up() -> None:
            callback(sockets.look_up(host, port))

        threading.Thread(target=look_up, name="iwarp-resolve", daemon=True).start()

    def dispatch(self, source: HandlerSource) -> None:
        self._handlers.dispatch(source)

    def current_handler(self) -> HandlerSource | None:
        return self._handlers.current()

    def _run(self) -> None:
        while True:
            try:
                self._turn()
            except Exception:  # one connection's fault must not stop the others
                log.faults.exception("the service thread caught an exception")

    def _turn(self) -> None:
        timers = self._timers
        with self._lock:
            self._fresh.clear()
            if len(timers) > self._weed_at:  # cancelled ones pile up behind one that is far off
                timers[:] = sorted(each for each in timers if each[2].callback)
                self._weed_at = _FEW_TIMERS + 2 * len(timers)
            while timers and timers[0][2].callback is None:
                heapq.heappop(timers)
            # Most timers are cancelled and set again. Waking as if they were not saves being woken.
            soonest, self._shortest = now() + self._shortest, inf
            self._asleep_until = min(timers[0][0], soonest) if timers else soonest
            timeout = 0 if self._soon else min(self._asleep_until - now(), _LONGEST_SLEEP)
        try:
            ready = self._selector.select(timeout)
        except OSError:  # another thread closed a socket just as a plain `select` began
            if self._sees_changes:
                raise
            return
        self._asleep_until = -inf
        for key, events in ready:
            if key.fd not in self._fresh:
                key.data(events)
        for _ in range(len(self._soon)):
            self._soon.popleft()()
        moment = now()
        while timers and timers[0][0] <= moment:
            with self._lock:
                callback = heapq.heappop(timers)[2].callback
            if callback:
                callback()


_service: Service | None = None
_starting = threading.Lock()


def _check_threads_are_real() -> None:
    """A wait in C or in `poll` would stop every green thread, the service thread among them."""
    for call in (threading.get_ident, socket.socket):
        if (library := call.__module__.partition(".")[0]) in ("gevent", "eventlet"):
            raise RuntimeError(
                f"iwarp cannot work once {library} has patched threading or socket:"
                " use it in a process without those patches"
            )


def service() -> Service:
    global _service
    if "gevent" in sys.modules or "eventlet" in sys.modules:
        _check_threads_are_real()
    if not _service:
        with _starting:
            _service = _service or Service()
    return _service


@after_fork
def _forget_service() -> None:
    global _service, _starting
    _service, _starting = None, threading.Lock()
