"""The fast path's own thread, which serves peers without the GIL, and the news that it sends."""

import os
from collections.abc import Callable

import iwarp._log as log
from iwarp.accel._backend import native


class ProgressThread:
    """It writes to a pipe the descriptor of each connection that needs Python."""

    def __init__(self) -> None:
        native.start_thread()
        self._reader, self.report_fd = os.pipe()
        self._callbacks: dict[int, Callable[[], None]] = {}
        os.register_at_fork(after_in_child=self._close)

    def _close(self) -> None:
        if self._reader >= 0:
            os.close(self._reader)
            os.close(self.report_fd)
            self._reader = -1

    def fileno(self) -> int:
        return self._reader

    def delegate(self, fd: int, on_news: Callable[[], None] | None) -> None:
        if on_news:
            self._callbacks[fd] = on_news
        else:
            self._callbacks.pop(fd, None)

    def deliver(self, events: int) -> None:
        for fd in memoryview(os.read(self._reader, 4096)).cast("i"):
            try:
                if on_news := self._callbacks.get(fd):
                    on_news()
            except Exception:  # the others' news would not come again
                log.faults.exception("the service thread caught an exception")
