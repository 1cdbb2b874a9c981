"""What each side puts in its startup frame, and what the two frames agree (RFC 6581 section 9)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from iwarp._arguments import Buffer, integer, octets
from iwarp._causes import Cause, Violation
from iwarp._errors import ProtocolError, Rejected
from iwarp.mpa._startup import REMEMBERED, UNNEGOTIATED, Enhanced, Rtr, StartupFrame, shared

# A Read is answered, which shows the initiator that its first FPDU was taken in.
_RTR_PREFERENCE = (Rtr.READ, Rtr.WRITE, Rtr.SEND)


@dataclass(frozen=True, slots=True, init=False)
class Offer:
    """What one side is willing to do. The arguments are the options of `iwarp.connect`."""

    revision: int | None
    crc: bool
    markers: bool
    rtr: frozenset[Rtr]
    ird: int
    ord: int
    private_data: bytes

    def __init__(
        self,
        *,
        revision: int | None = None,
        crc: bool = True,
        markers: bool = False,
        rtr: str | Iterable[str] | None = frozenset(Rtr),
        ird: int = 16,
        ord: int = 16,
        private_data: Buffer = b"",
    ) -> None:
        if revision not in (None, 1, 2):
            raise ValueError(f"revision must be 1, 2 or None, not {revision!r}")
        set_field = object.__setattr__
        set_field(self, "revision", revision and int(revision))
        set_field(self, "crc", bool(crc))
        set_field(self, "markers", bool(markers))
        set_field(self, "rtr", _rtr_kinds(rtr))
        set_field(self, "ird", integer("ird", ird, 0, UNNEGOTIATED))
        set_field(self, "ord", integer("ord", ord, 0, UNNEGOTIATED))
        set_field(self, "private_data", bytes(octets(private_data)))


@dataclass(frozen=True, slots=True, kw_only=True)
class Negotiated:
    """What the Request and the Reply agreed, as one side sees it.

    `markers_in` says whether the peer sends markers to us, and `markers_out` whether we send them.
    `rtr` is None if there is no RTR. `ird` and `ord` are this side's read depths. `peer_ird` and
    `peer_ord` are the peer's, or None if it did not say. `private_data` is what the peer sent.
    `fell_back` is true if we asked for revision 2 and got revision 1.
    """

    revision: int
    crc: bool
    markers_in: bool
    markers_out: bool
    rtr: Rtr | None
    ird: int
    ord: int
    peer_ird: int | None
    peer_ord: int | None
    private_data: bytes
    fell_back: bool = False


def _rtr_kinds(rtr: str | Iterable[str] | None) -> frozenset[Rtr]:
    if rtr is None or rtr == "none":
        return frozenset()
    names = [name.strip() for name in rtr.split(",")] if isinstance(rtr, str) else rtr
    try:
        return shared(frozenset(map(Rtr, names)))
    except ValueError:
        raise ValueError(f"rtr must name send, write or read, or be none, not {rtr!r}") from None


def _preferred(kinds: frozenset[Rtr], *, reads: bool) -> Rtr:
    ranked = [kind for kind in _RTR_PREFERENCE if kind in kinds]
    return ranked[1] if ranked[0] is Rtr.READ and not reads and len(ranked) > 1 else ranked[0]


def _agreed(ours: StartupFrame, theirs: StartupFrame, offer: Offer) -> Negotiated:
    """The part that is the same in both roles."""
    peer = theirs.enhanced
    return Negotiated(
        revision=min(ours.revision, theirs.revision),
        crc=ours.crc or theirs.crc,
        markers_in=ours.markers,
        markers_out=theirs.markers,
        rtr=None,
        ird=offer.ird,
        ord=min(offer.ord, peer.ird) if peer else offer.ord,  # 0x3FFF thus changes nothing
        peer_ird=peer.ird if peer else None,
        peer_ord=peer.ord if peer else None,
        private_data=theirs.private_data,
    )


# The initiator


@lru_cache(REMEMBERED)
def make_request(offer: Offer) -> StartupFrame:
    enhanced = Enhanced(ird=offer.ird, ord=offer.ord, peer_to_peer=bool(offer.rtr), rtr=offer.rtr)
    return StartupFrame(
        reply=False,
        revision=offer.revision or 2,
        markers=offer.markers,
        crc=offer.crc,
        enhanced=None if offer.revision == 1 else enhanced,
        private_data=offer.private_data,
    )


@lru_cache(REMEMBERED)
def read_reply(request: StartupFrame, reply: StartupFrame, offer: Offer) -> Negotiated:
    """Raises where the Reply leaves no stream on which to send even a Terminate."""
    if reply.rejected:
        raise _rejection(request, reply)
    if reply.revision > request.revision:
        raise ProtocolError("the peer answered a revision 1 Request with revision 2")
    if reply.revision == 1 and offer.revision == 2:
        raise ProtocolError("the peer answered with MPA revision 1, and revision 2 was required")
    common = reply.enhanced.rtr & offer.rtr if reply.enhanced else None
    agreed = _agreed(request, reply, offer)
    return replace(
        agreed,
        rtr=_preferred(common, reads=agreed.ord > 0) if common else None,
        fell_back=offer.revision is None and reply.revision == 1,
    )


def check_reply(reply: StartupFrame, offer: Offer) -> None:
    """Raises where the Reply calls for a Terminate (RFC 6581 sections 9.1 and 9.2)."""
    theirs = reply.enhanced
    if theirs is None:
        return
    if offer.ird < theirs.ord != UNNEGOTIATED:
        detail = f"the responder wants ORD {theirs.ord}, and our IRD is {offer.ird}"
        raise Violation(Cause.INSUFFICIENT_IRD, detail)
    if (theirs.peer_to_peer or offer.rtr) and not theirs.rtr & offer.rtr:
        ours, its = (", ".join(sorted(kinds)) or "none" for kinds in (offer.rtr, theirs.rtr))
        detail = f"we offered the RTR kinds {ours}, and the responder takes {its}"
        raise Violation(Cause.NO_MATCHING_RTR, detail)


def _rejection(request: StartupFrame, reply: StartupFrame) -> Rejected:
    message = "the peer rejected the connection"
    if reply.private_data:
        more = "..." if len(reply.private_data) > 64 else ""
        message += f", saying {reply.private_data[:64]!r}{more}"
    elif request.markers:
        message += "; we asked for markers, which Linux siw refuses"
    elif request.crc and not reply.crc:
        message += "; we asked for CRCs and it did not, so it may refuse them"
    return Rejected(
        message,
        private_data=reply.private_data,
        revision=reply.revision,
        crc=reply.crc,
        markers=reply.markers,
        ird=reply.enhanced.ird if reply.enhanced else None,
        ord=reply.enhanced.ord if reply.enhanced else None,
    )


# The responder


def _answer(theirs: Enhanced, ird: int, ord: int, rtr: Rtr | None) -> Enhanced:
    return Enhanced(
        ird=UNNEGOTIATED if theirs.ord == UNNEGOTIATED else ird,
        ord=UNNEGOTIATED if theirs.ird == UNNEGOTIATED else ord,
        peer_to_peer=theirs.peer_to_peer,
        rtr=frozenset([rtr] if rtr else []),
    )


@lru_cache(REMEMBERED)
def make_reply(request: StartupFrame, offer: Offer) -> tuple[StartupFrame, Negotiated]:
    if offer.revision == 1 < request.revision:
        raise ValueError("a revision 2 request needs a revision 2 reply (RFC 6581 section 10)")
    theirs, enhanced, rtr, ird = request.enhanced, None, None, offer.ird
    if theirs:
        if theirs.peer_to_peer:
            # Exactly one kind: cxgb4 fails on a Reply that flags two. One of ours, if none is
            # common; the initiator then sends the Terminate (RFC 6581 section 9.2).
            ours = offer.rtr or frozenset(Rtr)
            rtr = _preferred(theirs.rtr & ours or ours, reads=min(ird, theirs.ord) > 0)
        if rtr is Rtr.READ and theirs.ord != UNNEGOTIATED:
            ird = max(ird, 1)
        enhanced = _answer(theirs, ird, min(offer.ord, theirs.ird), rtr)
    reply = StartupFrame(
        reply=True,
        revision=request.revision,
        markers=offer.markers,
        crc=offer.crc or request.crc,
        enhanced=enhanced,
        private_data=offer.private_data,
    )
    return reply, replace(_agreed(reply, request, offer), rtr=rtr, ird=ird)


def make_rejection(request: StartupFrame, offer: Offer) -> StartupFrame:
    reply, negotiated = make_reply(request, offer)
    # A rejection states the depths that we wanted, not those that would fit (section 9.1).
    enhanced = request.enhanced and _answer(request.enhanced, offer.ird, offer.ord, negotiated.rtr)
    return replace(reply, rejected=True, crc=offer.crc, enhanced=enhanced)
