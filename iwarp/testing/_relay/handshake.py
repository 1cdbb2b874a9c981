"""Rewrites the enhanced block of a Request or Reply (RFC 6581 section 9)."""

from collections.abc import Iterable
from dataclasses import replace

from iwarp._arguments import integer
from iwarp._errors import ProtocolError
from iwarp.mpa import Enhanced, Offer, StartupFrame
from iwarp.mpa._startup import UNNEGOTIATED

_BLOCK = slice(20, 24)


class Limits:
    """What the relay lets the two sides agree. `ird` and `ord` are the initiator's."""

    def __init__(
        self,
        revision: int | None,
        rtr: str | Iterable[str] | None,
        ird: int | None,
        ord: int | None,
    ) -> None:
        self.refuses_revision_2 = Offer(revision=revision).revision == 1
        self._rtr = None if rtr is None else Offer(rtr=rtr).rtr
        self._ird = UNNEGOTIATED if ird is None else integer("ird", ird, 0, UNNEGOTIATED)
        self._ord = UNNEGOTIATED if ord is None else integer("ord", ord, 0, UNNEGOTIATED)

    def apply(self, frame: StartupFrame, wire: bytes) -> tuple[StartupFrame, bytes]:
        """Only the block is written again, so reserved flags pass as they came."""
        if not (block := frame.enhanced):
            return frame, wire
        if frame.reply:  # its ORD stays, or a responder that ignores the lower IRD would be hidden
            block = replace(block, ird=min(block.ird, self._ord))
        else:
            block = replace(block, ird=min(block.ird, self._ird), ord=min(block.ord, self._ord))
        if self._rtr is not None:
            peer_to_peer = block.peer_to_peer and bool(self._rtr)
            block = replace(block, peer_to_peer=peer_to_peer, rtr=block.rtr & self._rtr)
        if block == frame.enhanced:
            return frame, wire
        rewritten = wire[: _BLOCK.start] + block.pack() + wire[_BLOCK.stop :]
        return replace(frame, enhanced=block), rewritten


def usable(wire: bytes, *, reply: bool) -> StartupFrame | None:
    """The frame, unless a fault has made it one on which no connection can be set up."""
    try:
        frame, size = StartupFrame.parse(wire, reply=reply) or (None, 0)
    except ProtocolError:
        return None
    return frame if frame and size == len(wire) and not frame.rejected else None


def describe(block: Enhanced) -> str:
    return f"IRD {block.ird}, ORD {block.ord}, RTR {'/'.join(sorted(block.rtr)) or 'none'}"
