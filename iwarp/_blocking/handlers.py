"""The threads on which the application's handlers run, so that they may block."""

import inspect
import threading
from collections import deque

import iwarp._log as log
from iwarp._endpoint.runtime.loop import HandlerSource

_MAX_THREADS = 256
_IDLE_LIFE = 2.0


def check_handler(handler: object) -> None:
    if handler is not None and not callable(handler):
        raise TypeError("a handler must be callable")
    if handler and inspect.iscoroutinefunction(handler):
        raise TypeError("an async handler needs iwarp.aio")


class HandlerPool:
    """It has no thread until there is a handler to run, and one more whenever all are busy."""

    def __init__(self) -> None:
        self._waiting: deque[HandlerSource] = deque()
        self._condition = threading.Condition()
        self._threads = self._idle = 0  # a thread is idle from the moment that it is started
        self._starved = False
        self._local = threading.local()

    def current(self) -> HandlerSource | None:
        return getattr(self._local, "source", None)

    def dispatch(self, source: HandlerSource) -> None:
        with self._condition:
            self._waiting.append(source)
            if len(self._waiting) > self._idle and self._threads < _MAX_THREADS:
                try:
                    threading.Thread(target=self._work, name="iwarp-handler", daemon=True).start()
                except RuntimeError:  # the system has no more, or the interpreter is exiting
                    if not self._starved:
                        log.connections.warning("cannot start a thread for a handler")
                    self._starved = True
                else:
                    self._starved = False
                    self._threads += 1
                    self._idle += 1
            self._condition.notify()

    def _work(self) -> None:
        while True:
            with self._condition:
                found = self._condition.wait_for(lambda: self._waiting, _IDLE_LIFE)
                self._idle -= 1
                if not found:
                    self._threads -= 1
                    return
                self._local.source = self._waiting.popleft()
            self._deliver(self._local.source)
            self._local.source = None
            with self._condition:
                self._idle += 1

    @staticmethod
    def _deliver(source: HandlerSource) -> None:
        while call := source.next_call():
            try:
                call()
            except BaseException:
                log.faults.exception("a handler raised an exception")
