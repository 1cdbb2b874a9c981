"""A completion channel, or a context's asynchronous events: a pipe that the program reads."""

import asyncio
import os
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress


class EventPipe:
    """Every event begins with the 8 octets by which the program knows its object."""

    def __init__(self, event_size: int, on_close: Callable[["EventPipe"], object]) -> None:
        self._size, self._on_close, self._loop = event_size, on_close, asyncio.get_running_loop()
        self.programs_end, self._fd = os.pipe()
        self.inode = os.fstat(self._fd).st_ino
        self._backlog: deque[bytes] = deque()
        self._counts: Counter[bytes] = Counter()
        os.set_blocking(self._fd, False)
        self._loop.add_reader(self._fd, self.close)  # this end is ready only once nobody reads

    def put(self, event: bytes) -> None:
        if self._fd >= 0:
            self._counts[event[:8]] += 1
            self._backlog.append(event)
            if len(self._backlog) == 1 and not self._write():
                self._loop.add_writer(self._fd, self._catch_up)

    def _write(self) -> bool:
        """Returns whether nothing is left."""
        with suppress(BlockingIOError, BrokenPipeError):
            while self._backlog:
                os.write(self._fd, self._backlog[0])
                self._backlog.popleft()
        return not self._backlog

    def _catch_up(self) -> None:
        if self._write():
            self._loop.remove_writer(self._fd)

    def forget(self, name: bytes) -> int:
        """Takes an object's unread events back, and returns how many the program has read.

        The library waits until the program has acknowledged that many.
        """
        count = self._counts.pop(name, 0)
        if not count or self._fd < 0:
            return count
        unread = [*self._take_unread(), *self._backlog]
        self._backlog = deque(event for event in unread if event[:8] != name)
        count -= len(unread) - len(self._backlog)
        if not self._write():
            self._loop.add_writer(self._fd, self._catch_up)
        return count

    def _take_unread(self) -> list[bytes]:
        reader = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(reader, 1 << 20)
        except BlockingIOError:
            data = b""
        finally:
            os.close(reader)
        return [data[at : at + self._size] for at in range(0, len(data), self._size)]

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            os.close(self._fd)
            self._fd = -1
            self._on_close(self)
