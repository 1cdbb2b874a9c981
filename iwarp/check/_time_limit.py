"""Interrupts a team's code that does not end.

The code stays in the main thread, where it may need to be. It is interrupted with SIGINT, since
Windows has no SIGALRM, and pytest-timeout uses that signal elsewhere.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_TICK = 0.5  # also how long an interrupted case has for its own cleaning up


class Overdue(BaseException):
    """It is no `Exception`, so that a loop which ignores errors does not ignore it."""


def within(limit: Callable[[], float], work: Callable[[], T]) -> T:
    """Raises `Overdue` after `limit()` seconds, a value that may change meanwhile."""
    if threading.current_thread() is not threading.main_thread():  # no other takes signals
        return work()
    watch = _Watch(limit)
    try:
        watch.start()
        result = watch.call(work)
    finally:
        watch.stop()
    if watch.strikes:  # the work caught the exception, and returned
        raise watch.overdue()
    return result


class _Watch:
    def __init__(self, limit: Callable[[], float]) -> None:
        self.strikes = 0
        self._limit, self._started = limit, time.monotonic()
        self._handler, self._tracer = signal.getsignal(signal.SIGINT), sys.gettrace()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        signal.signal(signal.SIGINT, self._on_signal)
        self._thread.start()

    def call(self, work: Callable[[], T]) -> T:
        """Only the frames beneath this one are ever interrupted."""
        return work()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        signal.signal(signal.SIGINT, self._handler)
        if self.strikes > 1:
            sys.setprofile(None)
            sys.settrace(self._tracer)

    def overdue(self) -> Overdue:
        return Overdue(f"it was still running after {self._limit():g} s")

    def _watch(self) -> None:
        while not self._stopped.wait(_TICK):
            if time.monotonic() - self._started > self._limit():
                self.strikes += 1
                if sys.platform == "win32":
                    signal.raise_signal(signal.SIGINT)
                else:  # this also ends a system call that the main thread is in
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.strikes:  # it is the user's Ctrl-C
            if callable(self._handler):
                self._handler(number, frame)
            return
        frames = []
        while frame and frame.f_code is not _Watch.call.__code__:
            frames.append(frame)
            frame = frame.f_back
        if not frame:  # the work has just ended
            return
        if self.strikes > 1:  # a bare `except` took the first, so raise again inside that clause
            sys.settrace(_trace_nothing)
            # Python stops tracing once a tracer raises, and a caller may have such a clause too.
            sys.setprofile(lambda *_: sys.settrace(_trace_nothing))
            for each in filter(_is_the_teams, frames):
                each.f_trace = self._on_trace
        raise self.overdue()

    def _on_trace(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            raise self.overdue()
        return self._on_trace


def _trace_nothing(*_: object) -> None:
    """A frame's own tracer is called only while the thread has one."""


def _is_the_teams(frame: FrameType) -> bool:
    """Other code is left to clean up after itself."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package != "iwarp" and package not in sys.stdlib_module_names
