"""Memory that lies in a file. Through /proc/PID/mem, that can be another process's memory."""

import os
from typing import Protocol

from iwarp._arguments import Octets, integer

_MAX_POSITION = (1 << 63) - 1


class File(Protocol):
    def fileno(self) -> int: ...


class FileSpan:
    """`length` octets of an open file, from `position`, which can be registered as a region.

    Keep the file open until the region is closed. If the file refuses a peer's access, that
    connection ends as it would if the region had been closed.
    """

    __slots__ = ("file", "length", "position")

    def __init__(self, file: File, position: int, length: int) -> None:
        self.file = file
        self.position = integer("position", position, 0, _MAX_POSITION)
        self.length = integer("length", length, 0, _MAX_POSITION - position)

    def __len__(self) -> int:
        return self.length


def part_of(memory: memoryview | FileSpan, start: int, length: int) -> memoryview | FileSpan:
    if isinstance(memory, FileSpan):
        return FileSpan(memory.file, memory.position + start, length)
    return memory[start : start + length]


def load(memory: memoryview | FileSpan, at: int, length: int) -> Octets:
    if not isinstance(memory, FileSpan):
        return memory[at : at + length]
    data = os.pread(memory.file.fileno(), length, memory.position + at)
    if len(data) < length:
        raise EOFError
    return data


def store(memory: memoryview | FileSpan, at: int, data: Octets) -> None:
    if not isinstance(memory, FileSpan):
        memory[at : at + len(data)] = data
    elif data and os.pwrite(memory.file.fileno(), data, memory.position + at) < len(data):
        raise EOFError
