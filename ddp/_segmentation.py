"""An outgoing DDP message, cut into segments a record at a time (RFC 5041 section 5.2)."""

import struct
from typing import Self

from iwarp.ddp._headers import L_FLAG, T_FLAG, TAGGED, UNTAGGED, VERSION
from iwarp.ddp._remote import MAX_OFFSET
from iwarp.ddp._sources import Source
from iwarp.mpa._framer import Framer


class Outbound:
    __slots__ = ("_base", "_control", "_fields", "_layout", "done", "source", "uncut")

    def __init__(
        self,
        layout: struct.Struct,
        control: int,
        fields: tuple[int, ...],
        base: int,
        source: Source,
    ) -> None:
        self._layout, self._control, self._fields, self._base = layout, control, fields, base
        self.source = source
        self.done = 0  # payload octets framed
        self.uncut = False  # see Framer.fit

    @classmethod
    def tagged(cls, ulp_control: int, stag: int, offset: int, source: Source) -> Self:
        return cls(TAGGED, T_FLAG | VERSION, (ulp_control, stag), offset, source)

    @classmethod
    def untagged(
        cls, ulp_control: int, ulp_data: int, queue: int, msn: int, source: Source
    ) -> Self:
        return cls(UNTAGGED, VERSION, (ulp_control, ulp_data, queue, msn), 0, source)

    def frame(self, framer: Framer) -> bool:
        """Adds as many segments as the record takes. Returns whether the last was among them."""
        start, length = self.done, self.source.length
        size = framer.fit(self._layout.size, length - start, self.uncut)
        if size is None:
            return False
        last = start + size == length
        # A Read's sink offset is the peer's own affair, even if it wraps (RFC 5040 section 4.4).
        offset = self._base + start & MAX_OFFSET
        header = self._layout.pack(self._control | L_FLAG * last, *self._fields, offset)
        self.source.frame(framer, header, start, start + size)
        self.done = start + size
        return last
