"""The memory of a process that uses the device.

It is reached through a descriptor of /proc/PID/mem, which cannot come to mean another program's
memory, as the process's number can through an `exec` or by being used again.
"""

import errno
import os
from contextlib import suppress

from iwarp._device.native import read_process

_LARGE = 16 * 1024  # from this size, reading by the process's number is twice as quick


class Process:
    def __init__(self, pid: int) -> None:
        self.pid, self._fd = pid, -1
        self._allows_reading = True

    def adopt(self, fd: int) -> None:
        if self._fd < 0:
            self._fd = fd
        else:
            os.close(fd)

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
        with open(f"/proc/{self.pid}/maps", "rb") as maps:
            for line in maps:
                span, protection, _ = line.split(b" ", 2)
                low, high = (int(end, 16) for end in span.split(b"-"))
                if low <= start < high and protection.startswith(wanted):
                    start = high
                if start >= stop or low > start:
                    break
        return start >= stop

    def inode_of(self, fd: int) -> int:
        try:
            return os.stat(f"/proc/{self.pid}/fd/{fd}").st_ino
        except FileNotFoundError:
            raise OSError(errno.EBADF, "the descriptor is not open") from None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
