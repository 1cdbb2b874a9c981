"""A startup frame with every field open to change, read without being judged."""

from dataclasses import dataclass, replace
from typing import Any, Self

from iwarp.mpa import Rtr
from iwarp.mpa._startup import REPLY_KEY, REQUEST_KEY, UNNEGOTIATED, Enhanced

DEPTH = 8  # a power of two that every known adapter allows
_FLAGS = {"markers": 0x80, "crc": 0x40, "rejected": 0x20, "s": 0x10}
_PREFERENCE = Rtr.WRITE, Rtr.READ, Rtr.SEND


@dataclass(frozen=True, kw_only=True)
class Frame:
    key: bytes = REQUEST_KEY
    markers: bool = False
    crc: bool = True
    rejected: bool = False
    s: bool = True
    reserved: int = 0
    revision: int = 2
    # The enhanced block, which is there if `s` is set
    peer_to_peer: bool = False
    rtr: frozenset[Rtr] = frozenset()
    ird: int = DEPTH
    ord: int = DEPTH
    private_data: bytes = b""

    def pack(self) -> bytes:
        block = Enhanced(ird=self.ird, ord=self.ord, peer_to_peer=self.peer_to_peer, rtr=self.rtr)
        data = block.pack() * self.s + self.private_data
        flags = sum(flag for name, flag in _FLAGS.items() if getattr(self, name)) | self.reserved
        return self.key + bytes([flags, self.revision]) + len(data).to_bytes(2) + data

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        fields: dict[str, Any] = {name: bool(data[16] & flag) for name, flag in _FLAGS.items()}
        fields |= {"key": data[:16], "reserved": data[16] & 0xF, "revision": data[17]}
        if data[17] < 2:  # where S is one more reserved bit
            fields |= {"s": False, "reserved": data[16] & 0x1F}
        if not fields["s"] or len(data) < 24:
            fields["s"] = False
            return cls(**fields, private_data=data[20:])
        # A is forced on, so that RTR flags which should not be there are seen.
        block = Enhanced.unpack(bytes([data[20] | 0x80]) + data[21:24])
        fields |= {"peer_to_peer": data[20] >= 0x80, "rtr": block.rtr}
        return cls(**fields, ird=block.ird, ord=block.ord, private_data=data[24:])

    @property
    def choice(self) -> Rtr | None:
        """The RTR kind that we would pick from those it flags."""
        return next((kind for kind in _PREFERENCE if kind in self.rtr and self.peer_to_peer), None)

    @property
    def is_safe_reply(self) -> bool:
        """siw's kernel crashes on a Reply with S and no block, or with a PD_Length over 256."""
        return not self.reserved & _FLAGS["s"] and len(self.pack()) <= 20 + 256

    def answer(self) -> Self:
        """The plainest Reply to this Request."""
        return replace(
            self,
            key=REPLY_KEY,
            markers=False,
            rejected=False,
            reserved=0,
            revision=1 if self.revision < 2 else 2,
            rtr=frozenset([self.choice] if self.choice else []),
            ird=max(self.ord, 1),
            ord=self.ird if self.ird == UNNEGOTIATED else min(self.ird, DEPTH),
            private_data=b"",
        )

    def __str__(self) -> str:
        name = "a Request" if self.key == REQUEST_KEY else "a Reply"
        flags = f"M={self.markers:d} C={self.crc:d} R={self.rejected:d} S={self.s:d}"
        text = f"{name} with revision {self.revision}, {flags}"
        text += f", reserved bits {self.reserved:#04x}" * bool(self.reserved)
        if self.s:
            kinds = "/".join(kind.title() for kind in Rtr if kind in self.rtr) or "no"
            depths = (f"{n:#x}" if n == UNNEGOTIATED else n for n in (self.ird, self.ord))
            text += ", A={:d}, {} RTR, IRD {}, ORD {}".format(self.peer_to_peer, kinds, *depths)
        return text


# The Requests that cases may start from, in order. Client-server is first, since siw can crash if
# a peer-to-peer connection ends early; irdma takes only the second.
USUAL_REQUESTS = (
    Frame(),
    Frame(peer_to_peer=True, rtr=frozenset([Rtr.WRITE, Rtr.READ])),
    Frame(revision=1, s=False),
)
