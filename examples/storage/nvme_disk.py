"""The target's namespace: a file, for which the operating system's page cache is a write cache."""

import errno
import os
import threading

BLOCK = 512


class Disk:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._syncing = threading.Lock()
        self.blocks = os.lseek(fd, 0, os.SEEK_END) // BLOCK
        self.has_lost_writes = False

    def read(self, block: int, count: int) -> bytes:
        return os.pread(self._fd, count * BLOCK, block * BLOCK)

    def write(self, block: int, data: bytes | bytearray) -> None:
        """The data now outlives this process. Only after `sync` does it outlive a power cut."""
        if os.pwrite(self._fd, data, block * BLOCK) < len(data):
            raise OSError(errno.EIO, "the disk took only part of a write")

    def sync(self) -> None:
        """Once this has failed, it always fails.

        Linux reports a failure only once and drops the data, so a host's retry would succeed.
        """
        with self._syncing:
            if self.has_lost_writes:
                raise OSError(errno.EIO, "some writes have not reached the disk")
            try:
                os.fsync(self._fd)
            except OSError:
                self.has_lost_writes = True
                raise
