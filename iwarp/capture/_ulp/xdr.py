"""XDR (RFC 4506), as far as RPC's headers need it. Running out of octets raises `struct.error`."""

import struct

_WORD = struct.Struct(">I").unpack_from


class Reader:
    __slots__ = "at", "data"

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def word(self) -> int:
        value: int = _WORD(self.data, self.at)[0]
        self.at += 4
        return value

    def unpack(self, layout: struct.Struct) -> tuple[int, ...]:
        values = layout.unpack_from(self.data, self.at)
        self.at += layout.size
        return values

    def skip(self, size: int) -> None:
        self.at += size

    def skip_opaque(self) -> int:
        """Returns its length."""
        size = self.word()
        self.at += size + 3 & ~3
        return size
