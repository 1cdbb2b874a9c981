"""A ring in memory that we share with the program.

The program can write anywhere in it. So its shape and our own index are kept here, and the
program's index is masked before it is used.
"""

import fcntl
import mmap
import os

from iwarp._device.abi import rxe
from iwarp._device.native import barrier

_PRODUCER, _CONSUMER = (rxe.QUEUE.offsets[f"{end}_index"] // 4 for end in ("producer", "consumer"))


class Ring:
    """We are its producer or its consumer, and `_ours` is that index."""

    def __init__(self, entries: int, entry_size: int) -> None:
        self._shift = (entry_size - 1).bit_length()
        self.capacity = (1 << max(entries, 1).bit_length()) - 1  # one place always stays empty
        self.size = rxe.QUEUE.size + (self.capacity + 1 << self._shift)
        self._fd = os.memfd_create("iwarp ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self._fd, self.size)
            # If the program could shrink it, our next access would kill us.
            fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            self.memory = mmap.mmap(self._fd, self.size)
        except OSError:
            os.close(self._fd)
            raise
        header = rxe.QUEUE.pack(log2_elem_size=self._shift, index_mask=self.capacity)
        self.memory[: len(header)] = header
        self._words = memoryview(self.memory)[: len(header)].cast("I")
        self._ours = 0

    def give_fd(self) -> int:
        fd, self._fd = self._fd, -1
        return fd

    def offset(self, ahead: int = 0) -> int:
        """Where the entry lies that is so many places beyond our index."""
        return rxe.QUEUE.size + ((self._ours + ahead & self.capacity) << self._shift)

    # As its consumer

    def count(self) -> int:
        count = self._words[_PRODUCER] - self._ours & self.capacity
        if count:
            barrier()
        return count

    def consume(self, count: int) -> None:
        self._ours = self._ours + count & self.capacity
        barrier()
        self._words[_CONSUMER] = self._ours

    # As its producer

    def unread(self) -> int:
        return self._ours - self._words[_CONSUMER] & self.capacity

    def produce(self, entry: bytes) -> bool:
        """Returns False if it is full."""
        if self.unread() == self.capacity:
            return False
        at = self.offset()
        self.memory[at : at + len(entry)] = entry
        self._ours = self._ours + 1 & self.capacity
        barrier()
        self._words[_PRODUCER] = self._ours
        return True

    # A resize, during which the program holds its lock

    def entries(self, first: int, count: int) -> list[bytes]:
        offsets = (self.offset(ahead) for ahead in range(first, first + count))
        return [self.memory[at : at + (1 << self._shift)] for at in offsets]

    def fill(self, entries: list[bytes], *, as_consumer: bool) -> None:
        for entry in entries:
            self.produce(entry)
        if as_consumer:
            self._ours = 0

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self.give_fd())
        self._words.release()
        self.memory.close()
