"""A file's octets, as each format's reader takes them."""

import io
from collections.abc import Callable
from typing import Any

MAX_BLOCK = 16 << 20  # a packet, or a pcapng block
CUT = "is cut off"
BAD_HEADER = "the capture's own header is cut off or damaged"

Read = Callable[[int], bytes]


class Damaged(Exception):
    """The rest of the file cannot be read. Its text goes on from "the file"."""


class Source(io.RawIOBase):
    """Counts what is read. An error ends the data, so that what came before it is not lost."""

    closed = False  # a buffer looks at this in every read, and the inherited property is slow

    def __init__(self, read: Read, on_read: Callable[[int], object]) -> None:
        self._read, self._on_read = read, on_read
        self._ahead = b""
        self.count = 0
        self.problem: str | None = None

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        """The next octets, which are fewer than `size` only at the end."""
        while len(self._ahead) < size and (more := self._fetch(size - len(self._ahead))):
            self._ahead += more
        return self._ahead[:size]

    def unread(self, data: bytes) -> None:
        self._ahead = data + self._ahead

    def read(self, size: int = 1 << 16, /) -> bytes:
        if not self._ahead:
            self._on_read(self.count)
            return self._fetch(size)
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, size: int) -> bytes:
        try:
            data = b"" if self.problem else self._read(size)
        except EOFError:
            data, self.problem = b"", CUT
        except (OSError, Damaged) as error:
            data, self.problem = b"", f"cannot be read ({error})"
        self.count += len(data)
        return data
