"""What waits to go to one side: octets, pauses between them, and how the stream is to end."""

from collections import deque
from math import inf
from typing import Literal, NamedTuple

_OVERHEAD = 64  # what Python needs to hold an item, which matters when the items are small
_TAIL = 32  # more than the longest trailer


class Pause(NamedTuple):
    seconds: float = 0  # from when all that is before it has gone
    until: float = 0


class Outbox:
    def __init__(self) -> None:
        self._items: deque[bytes | Pause] = deque()
        self.size = 0
        self.paused_until = 0.0
        self.end: Literal["close", "reset"] | None = None  # which follows the last item

    def __bool__(self) -> bool:
        return bool(self._items)

    @property
    def is_stalled(self) -> bool:
        return self.paused_until == inf

    def add(self, item: bytes | Pause) -> None:
        if item and not self.end:
            self._items.append(item)
            self.size += len(item) + _OVERHEAD

    def abandon(self) -> None:
        """Drops all that waits, and all that is added later."""
        self._items.clear()
        self.size = self.paused_until = 0
        self.end = self.end or "close"

    def take(self, now: float, mss: int) -> bytes:
        """The next record: as much as fits one TCP segment and may go now.

        The two legs may differ in their MSS, and Linux siw reports a false CRC error if TCP cuts a
        trailer. So the end of an FPDU that is longer than a segment begins the next record.
        """
        record = b""
        while self._items and now >= self.paused_until:
            item = self._items[0]
            if record and (isinstance(item, Pause) or len(record) + len(item) > mss):
                break
            if isinstance(item, bytes) and len(item) > max(mss, _TAIL):
                self._items[0] = item[-_TAIL:]
                self.size -= len(item) - _TAIL
                return item[:-_TAIL]
            self._items.popleft()
            self.size -= len(item) + _OVERHEAD
            if isinstance(item, Pause):
                self.paused_until = max(item.until, now + item.seconds)
            else:
                record += item
        return record
