"""What a Terminate quotes of the message at fault (RFC 5040 section 4.8)."""

from typing import NamedTuple

from iwarp.testing import Segment

M, D, R = 0x80, 0x40, 0x20


class Quote(NamedTuple):
    """What follows a Terminate's code."""

    flags: int
    length: int
    rest: bytes

    @classmethod
    def of(cls, terminate: Segment) -> "Quote":
        body = terminate.payload
        return cls(body[2], int.from_bytes(body[4:6]), body[6:])

    def __str__(self) -> str:
        text = " ".join(
            f"{n}={bool(self.flags & f):d}" for n, f in zip("MDR", (M, D, R), strict=True)
        )
        if self.flags & 0x07 and not self.flags & (M | D | R):
            return f"{text}: the flags are at the wrong end of their octet ({self.flags:#04x})"
        return text + f", length {self.length}, then {self.rest[:46].hex()}" * bool(self.rest)
