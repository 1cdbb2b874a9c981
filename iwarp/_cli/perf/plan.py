"""What a test is to do, and what it found."""

import statistics
import struct
from dataclasses import dataclass
from typing import Self

OPS = "write", "read", "send"
MAX_SIZE = 1 << 30
MAX_CONNECTIONS = 256
MAX_COUNT = (1 << 31) - 1

_PACKED = struct.Struct(">2sBII")
_MAGIC = b"iw"
_LATENCY, _SWEEP = 4, 8


@dataclass(frozen=True)
class Plan:
    op: str
    latency: bool
    size: int | None  # None sweeps, as perftest's -a does
    count: int  # on each connection
    connections: int = 1  # perftest's -q. It is not packed, but goes in the first record.

    @property
    def sizes(self) -> list[int]:
        return [self.size] if self.size else [1 << power for power in range(1, 24)]

    @property
    def title(self) -> str:
        return f"{self.op.title()} {'latency' if self.latency else 'bandwidth'}"

    def pack(self) -> bytes:
        flags = OPS.index(self.op) | _LATENCY * self.latency | _SWEEP * (self.size is None)
        return _PACKED.pack(_MAGIC, flags, self.size or 0, self.count)

    @classmethod
    def unpack(cls, data: bytes) -> Self | None:
        magic, flags, size, count = _PACKED.unpack(data)
        if magic != _MAGIC or flags & 3 >= len(OPS) or size > MAX_SIZE:
            return None
        if count < (2 if flags & _LATENCY else 1):
            return None
        return cls(OPS[flags & 3], bool(flags & _LATENCY), None if flags & _SWEEP else size, count)


@dataclass(frozen=True)
class Result:
    size: int
    count: int
    seconds: float
    median_us: float | None = None  # of the round trips
    p99_us: float | None = None

    @classmethod
    def of_round_trips(cls, size: int, seconds: list[float]) -> Self:
        p99 = sorted(seconds)[-(-len(seconds) * 99 // 100) - 1]
        return cls(size, len(seconds), sum(seconds), statistics.median(seconds) * 1e6, p99 * 1e6)

    @property
    def messages_per_second(self) -> float:
        return self.count / self.seconds

    @property
    def bytes_per_second(self) -> float:
        return self.size * self.messages_per_second
