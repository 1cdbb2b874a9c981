"""The fast path's own thread, which serves peers without the GIL, and the news that it sends."""

import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import iwarp._log as log
from iwarp.accel._backend import FAST_PATH

if TYPE_CHECKING or FAST_PATH:
    from iwarp.accel import _native


class ProgressThread:
    """It writes to a pipe the descriptor of each connection that needs Python."""

    def __init__(self) -> None:
        reader, writer = os.pipe()
        self._reader, self._writer = io.FileIO(reader), io.FileIO(writer, "w")
        self._started = False
        self._callbacks: dict[int, Callable[[], None]] = {}

    def fileno(self) -> int:
        return self._reader.fileno()

    def delegate(self, fd: int, on_news: Callable[[], None] | None) -> None:
        if on_news is None:
            self._callbacks.pop(fd, None)
            return
        if not self._started:
            _native.start_thread(self._writer.fileno())
            self._started = True
        self._callbacks[fd] = on_news

    def deliver(self, events: int) -> None:
        for fd in memoryview(self._reader.read(4096)).cast("i"):
            try:
                if on_news := self._callbacks.get(fd):
                    on_news()
            except Exception:  # the others' news would not come again
                log.faults.exception("the service thread caught an exception")
