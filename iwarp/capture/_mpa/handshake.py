"""What a Request and a Reply agree, and what is wrong with the pair (RFC 6581 sections 9, 10)."""

from collections.abc import Iterable, Iterator
from typing import Any

from iwarp.capture._records import Sender, Startup
from iwarp.capture._rules import Fault, Rule
from iwarp.mpa import Enhanced, Rtr, StartupFrame
from iwarp.mpa._startup import UNNEGOTIATED
from iwarp.rdmap._tolerances import SIW_PRIVATE_DATA


def kinds(rtr: Iterable[Rtr]) -> str:
    return " or ".join(kind.title() for kind in Rtr if kind in rtr) or "none"


def rtr_kinds(request: StartupFrame | None, reply: StartupFrame | None) -> frozenset[Rtr]:
    """Those of which the initiator has to send one."""
    if not (reply and reply.enhanced) or reply.rejected:
        return frozenset()
    if not request:
        return reply.enhanced.rtr
    return reply.enhanced.rtr & request.enhanced.rtr if request.enhanced else frozenset()


def read_limit(request: StartupFrame, reply: StartupFrame, requester: Sender) -> int | None:
    """The IRD that binds a side's Reads, if one was negotiated."""
    if not (request.enhanced and reply.enhanced):
        return None
    # The initiator raises its IRD to the responder's ORD (section 9.1).
    raised = max(request.enhanced.ird, reply.enhanced.ord)
    ird = reply.enhanced.ird if requester == "initiator" else raised
    return None if ird == UNNEGOTIATED else ird


def agreed(request: StartupFrame | None, reply: StartupFrame | None) -> dict[str, Any]:
    """Those fields of `Negotiated` that the frames alone decide."""
    ours, theirs = request and request.enhanced, reply and reply.enhanced
    found: dict[str, Any] = {}
    if reply:
        found |= {"revision": reply.revision, "private_data": reply.private_data}
    if theirs:
        found |= {"peer_ird": theirs.ird, "peer_ord": theirs.ord}
    if ours and theirs:
        ird = ours.ird if theirs.ord == UNNEGOTIATED else max(ours.ird, theirs.ord)
        found |= {"ird": ird, "ord": min(ours.ord, theirs.ird)}
    return found


def judge(request: StartupFrame | None, reply: StartupFrame, shown: Startup) -> Iterator[Fault]:
    if reply.rejected:
        yield Rule.REJECTED, f"the responder rejected the connection{_why(request, shown)}"
    if not request or reply.rejected or not {request.revision, reply.revision} <= {1, 2}:
        return
    if reply.revision > request.revision or (reply.enhanced and not request.enhanced):
        yield Rule.BAD_REVISION, "the responder answered an unenhanced Request with revision 2"
    elif request.enhanced and not reply.enhanced:
        text = "the responder answered an enhanced Request with an unenhanced Reply"
        yield Rule.UNENHANCED_REPLY, f"{text}, where it should have closed; Linux siw refuses that"
    elif request.enhanced and reply.enhanced:
        yield from _depths(request.enhanced, reply.enhanced)
        yield from _model(request.enhanced, reply.enhanced)


def _why(request: StartupFrame | None, reply: Startup) -> str:
    if reply.application and "reason" in reply.application:
        return f", since for {reply.application['protocol']} {reply.application['reason']}"
    if reply.private_data:
        return f", saying {reply.private_data[:64]!r}{'...' * (len(reply.private_data) > 64)}"
    if request and request.markers:
        return "; the initiator asked for markers, which Linux siw refuses"
    if request and request.enhanced and (reply.ord or 0) > request.enhanced.ird:
        return f"; it wants ORD {reply.ord}, and the initiator's IRD is {request.enhanced.ird}"
    return ""


def _depths(asked: Enhanced, answered: Enhanced) -> Iterator[Fault]:
    if asked.ird < answered.ord != UNNEGOTIATED:
        text = f"the responder's ORD of {answered.ord} exceeds the initiator's IRD of {asked.ird}"
        yield Rule.BAD_ORD, text
    pairs = ("ORD", asked.ord, "IRD", answered.ird), ("IRD", asked.ird, "ORD", answered.ord)
    for name, value, other, answer in pairs:
        if value == UNNEGOTIATED != answer:
            text = f"the initiator's {name} of 0x3FFF calls for the same {other}, not {answer}"
            yield Rule.ODD_DEPTH, text


def _model(asked: Enhanced, answered: Enhanced) -> Iterator[Fault]:
    if asked.peer_to_peer != answered.peer_to_peer:
        models = ["client-server", "peer-to-peer"]
        wanted, given = models[asked.peer_to_peer], models[answered.peer_to_peer]
        yield Rule.BAD_MODEL, f"the initiator asked for the {wanted} model, and got {given}"
    elif asked.peer_to_peer and not asked.rtr & answered.rtr:
        offered, taken = kinds(asked.rtr), kinds(answered.rtr)
        yield Rule.NO_COMMON_RTR, f"the RTR offered is {offered}, and the responder takes {taken}"


def unanswered(request: StartupFrame, by: Sender, how: str) -> Fault:
    text = f"the {by} {how} TCP, and the Request had no Reply"
    if by == "responder" and len(request.private_data) > SIW_PRIVATE_DATA:
        text += f"; Linux siw takes at most {SIW_PRIVATE_DATA} octets of private data"
    elif by == "responder" and request.revision == 2:
        text += "; the responder may speak only revision 1"
    return Rule.NO_REPLY, text
