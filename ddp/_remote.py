"""How a tagged buffer is named to, and by, a peer."""

import operator
import struct
from dataclasses import dataclass
from typing import Self

from iwarp._arguments import Buffer, integer, octets

MAX_STAG = (1 << 32) - 1
MAX_OFFSET = (1 << 64) - 1

_PACKED = struct.Struct(">IQQ")


@dataclass(frozen=True, slots=True, repr=False, init=False)
class RemoteBuffer:
    """The address of some of a peer's registered memory: an STag, an offset and a length.

    Slice it, as in `remote[8:16]`, to name a part of that memory.
    """

    stag: int
    offset: int
    length: int

    def __init__(self, stag: int, offset: int, length: int) -> None:
        # A target makes one for each request, so the usual case is spared the slower checks.
        are_plain = type(stag) is type(offset) is type(length) is int
        if not (
            are_plain and 0 <= stag <= MAX_STAG and 0 <= offset <= offset + length <= MAX_OFFSET
        ):
            stag = integer("stag", stag, 0, MAX_STAG)
            offset = integer("offset", offset, 0, MAX_OFFSET)
            length = integer("length", length, 0, MAX_OFFSET)
            if offset + length > MAX_OFFSET + 1:
                raise ValueError("the offset of its last octet does not fit in 64 bits")
        _set_stag(self, stag)
        _set_offset(self, offset)
        _set_length(self, length)

    def __repr__(self) -> str:
        return (
            f"RemoteBuffer(stag={self.stag:#010x}, offset={self.offset:#x}, length={self.length})"
        )

    def __bool__(self) -> bool:
        return True  # an empty one still names an STag

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> Self:
        if not isinstance(part, slice):
            raise TypeError("a RemoteBuffer is sliced, as in remote[8:16], not indexed")
        if part.step not in (None, 1):
            raise ValueError("a slice of a RemoteBuffer can have no step")
        start, stop = self._position(part.start, 0), self._position(part.stop, self.length)
        if not 0 <= start <= stop <= self.length:
            raise ValueError(f"the slice {start}:{stop} is out of range for {self.length} octets")
        return type(self)(self.stag, self.offset + start & MAX_OFFSET, stop - start)

    def _position(self, index: int | None, default: int) -> int:
        position = default if index is None else operator.index(index)
        return position + self.length if position < 0 else position

    def pack(self) -> bytes:
        """Returns 20 octets to send to a peer, which `unpack` reads.

        They are the STag (32 bits), the offset (64) and the length (64), all big-endian.
        """
        return _PACKED.pack(self.stag, self.offset, self.length)

    @classmethod
    def unpack(cls, data: Buffer) -> Self:
        """Reads the 20 octets that `pack` made."""
        view = octets(data)
        if (size := len(view)) != _PACKED.size:
            del data, view  # or the traceback would pin the buffer
            raise ValueError(f"a packed RemoteBuffer is {_PACKED.size} octets, not {size}")
        return cls(*_PACKED.unpack(view))


# These get past `frozen` in a third of the time that `object.__setattr__` takes.
_set_stag, _set_offset, _set_length = (
    vars(RemoteBuffer)[name].__set__ for name in ("stag", "offset", "length")
)
