"""The memory of a process that uses the device.

It is reached through a descriptor of /proc/PID/mem, which cannot come to mean another program's
memory, as the process's number can through an `exec` or by being used again.
"""

import errno
import os
import weakref
from contextlib import suppress
from pathlib import Path

from iwarp._device.native import read_process

_LARGE = 16 * 1024  # from this size, reading by the process's number is twice as quick


class Process:
    """It keeps its descriptor for as long as a file or a region keeps it."""

    def __init__(self, pid: int, fd: int) -> None:
        self.pid, self._fd = pid, fd
        self._allows_reading = True
        if fd >= 0:
            weakref.finalize(self, os.close, fd)

    @property
    def has_gone(self) -> bool:
        """Nothing is mapped at address 0, so reading it is an error while the memory exists."""
        try:
            return self._fd < 0 or not os.pread(self._fd, 1, 0)
        except OSError:
            return False

    @property
    def is_reachable(self) -> bool:
        return self._fd >= 0

    def fileno(self) -> int:
        return self._fd

    def read(self, address: int, length: int) -> bytes | bytearray:
        with suppress(OverflowError):
            # Many systems forbid the quick way. If the descriptor still works afterwards, then the
            # number still meant the same memory.
            if length >= _LARGE and self._allows_reading:
                if read_process(self.pid, address, copy := bytearray(length)) and os.pread(
                    self._fd, 1, address
                ):
                    return copy
                self._allows_reading = False
            if len(data := os.pread(self._fd, length, address)) == length:
                return data
        raise OSError(errno.EFAULT, "the memory is not mapped")

    def write(self, address: int, data: bytes | bytearray | memoryview) -> None:
        with suppress(OverflowError):
            if os.pwrite(self._fd, data, address) == len(data):
                return
        raise OSError(errno.EFAULT, "the memory is not mapped")

    def has_mapped(self, start: int, length: int, *, writable: bool) -> bool:
        """The file ignores the protection of pages, so that is checked when they are registered."""
        wanted, stop = b"rw" if writable else b"r", start + length
        for line in (self._folder() / "maps").read_bytes().splitlines():
            span, protection, _ = line.split(b" ", 2)
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= start < high and protection.startswith(wanted):
                start = high
            if start >= stop or low > start:
                break
        return start >= stop

    def _folder(self) -> Path:
        """That of a thread which is running, since the first may have exited."""
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            if os.path.exists(thread / "exe"):
                return thread
        raise FileNotFoundError(errno.ENOENT, "the process has gone")

    def inode_of(self, fd: int) -> int:
        try:
            return (self._folder() / "fd" / str(fd)).stat().st_ino
        except FileNotFoundError:
            raise OSError(errno.EBADF, "the descriptor is not open") from None
