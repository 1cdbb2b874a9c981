"""RFC 6581: revision 2, IRD and ORD, and the RTR."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from iwarp._causes import Cause
from iwarp.check import Cases, Failed, Skipped, require
from iwarp.check._case import due
from iwarp.check._cases.steps import (
    application_may_reject,
    its_frame,
)
from iwarp.check._frames import Frame
from iwarp.check._link import Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import Allowed, HungUp, Refused, Silence, code_of
from iwarp.mpa import Rtr
from iwarp.mpa._startup import UNNEGOTIATED

cases = Cases(6581)
case, refusal = cases.case, cases.refusal

_EVERY_RTR = frozenset(Rtr)


def _connect(target: SurveyedTarget) -> Link:
    target.need_revision_2()
    return target.connect()


def _reply_to(target: SurveyedTarget, **changes: Any) -> Frame:
    return _enhanced(_connect(target).shake(**changes))


def _enhanced(reply: Frame) -> Frame:
    if not reply.s:
        raise Skipped(f"the peer's Reply has no enhanced block: {reply}")
    return reply


# The two revisions


@case(
    "6",
    "A responder that knows revision 2 still accepts revision 1, and answers unenhanced.",
    "an accepting Reply with S=0",
    only="responder",
)
def revision_1(target: SurveyedTarget) -> str:
    reply = application_may_reject(target, revision=1, s=False, peer_to_peer=False)
    return require(reply.revision in (1, 2) and not (reply.s or reply.reserved), str(reply))


@case(
    "6",
    "With S=1 the private data begins with the enhanced block, so less than 4 octets is malformed.",
    "a rejection, or the connection ends",
    only="responder",  # a Reply like this can crash siw's kernel
)
def block_missing(target: SurveyedTarget) -> str:
    link = _connect(target)
    link.offer(s=False, reserved=0x10, peer_to_peer=False, private_data=b"")
    try:
        raise Failed(f"the peer accepted it: {link.receive_startup()}")
    except (Refused, HungUp) as refusal:  # after a rejection TCP may stay open
        return str(refusal)


@case(
    "10",
    "An enhanced Request gets an enhanced Reply, or else the connection is closed.",
    "a Reply with revision 2 and S=1",
    only="responder",
)
def enhanced_reply(target: SurveyedTarget) -> str:
    reply = _connect(target).shake()
    return require(reply.s and reply.revision == 2, str(reply))


@case(
    "10",
    "A Request with S=0 gets a Reply with S=0, whatever its revision.",
    "an accepting Reply with S=0",
    only="responder",
)
def unenhanced_reply(target: SurveyedTarget) -> str:
    target.need_revision_2()
    reply = application_may_reject(target, s=False, peer_to_peer=False)
    return require(not reply.s, str(reply))


# IRD and ORD


@case(
    "9.1",
    "The responder's ORD is at most the initiator's IRD.",
    "to IRD 0, a Reply with ORD 0, or a rejection",
    only="responder",
)
def ord_within_ird(target: SurveyedTarget) -> str:
    try:
        reply = _reply_to(target, ird=0)
    except Refused as rejection:
        return str(rejection)
    return require(reply.ord == 0, str(reply))


def _unnegotiated(asked: str, answered: str) -> None:
    text = f"An {asked.upper()} of 0x3FFF in the Request is left to the applications."
    expected = f"a Reply with {answered.upper()} 0x3fff"

    @case("9.1", text, expected, only="responder", title=f"{asked}-3fff")
    def as_request(target: SurveyedTarget) -> str:
        target.need_revision_2()
        reply = _enhanced(application_may_reject(target, **{asked: UNNEGOTIATED}))
        return require(getattr(reply, answered) == UNNEGOTIATED, str(reply))

    text = f"An {asked.upper()} of 0x3FFF in the Reply leaves the {answered.upper()} as it was."

    @case("9.1", text, only="initiator", title=f"reply-{asked}-3fff")
    def as_reply(target: SurveyedTarget) -> str:
        link = _connect(target)
        link.shake(crc=False, **{asked: UNNEGOTIATED})
        target.begin(link)
        return "the peer answered"


_unnegotiated("ird", "ord")
_unnegotiated("ord", "ird")


@case(
    "9.1",
    "An initiator that cannot raise its IRD to the ORD in the Reply says so in a Terminate.",
    f"to ORD 16382, {due([Cause.INSUFFICIENT_IRD.value])}",
    only="initiator",
)
def insufficient_ird(target: SurveyedTarget) -> str:
    link = _connect(target)
    link.shake(crc=False, ord=UNNEGOTIATED - 1)
    try:
        if code_of(first := link.recv_fpdu()):
            return link.judge(first, [Cause.INSUFFICIENT_IRD.value])
    except HungUp as end:
        return require(link.may_close(), str(end))
    except Silence:
        pass
    raise Allowed("the peer goes on, so it claims to serve that many Reads")


# The RTR


@case(
    "9.2",
    "A Reply to a peer-to-peer Request has A=1, and flags at least one kind of RTR.",
    "a Reply with A=1 and one of the three kinds offered",
    only="responder",
)
def peer_to_peer(target: SurveyedTarget) -> str:
    reply = _reply_to(target, peer_to_peer=True, rtr=_EVERY_RTR)
    return require(reply.choice, str(reply))


@case(
    "9.2",
    "A Reply to a client-server Request has A=0, and flags no RTR.",
    "an accepting Reply with A=0 and no RTR",
    only="responder",
)
def client_server(target: SurveyedTarget) -> str:
    reply = _reply_to(target, peer_to_peer=False, rtr=frozenset())
    return require(not (reply.peer_to_peer or reply.rtr), str(reply))


@case(
    "9.2",
    "In a Request with A=0 the RTR flags are ignored.",
    "a Reply with A=0 and no RTR",
    only="responder",
)
def rtr_flags_ignored(target: SurveyedTarget) -> str:
    reply = _reply_to(target, peer_to_peer=False, rtr=_EVERY_RTR)
    return require(not (reply.peer_to_peer or reply.rtr), str(reply))


@case(
    "9.2",
    "A Request flags the kinds of RTR that its sender can send if A=1, and none if A=0.",
    "A=1 with at least one kind, or A=0 with none",
    only="initiator",
)
def rtr_flags(target: SurveyedTarget) -> str:
    target.need_revision_2()
    request = its_frame(target)
    return require(request.peer_to_peer == bool(request.rtr), str(request))


def _rtr(kind: Rtr) -> None:
    name = kind.title()
    text = f"Offered only the {name} RTR, a responder takes it, or else flags a kind that it knows."

    @case("9.2", text, only="responder", title=f"takes-{kind}-rtr")
    def takes(target: SurveyedTarget) -> str:
        link = _connect(target)
        reply = link.shake(peer_to_peer=True, rtr=frozenset([kind]))
        require(reply.choice or not reply.s, str(reply))
        if kind not in reply.rtr:
            raise Skipped(f"the peer does not take the {name} RTR: {reply}")
        link.theirs = replace(reply, rtr=frozenset([kind]))
        target.begin(link)
        return "the peer answered"

    text = f"If the Reply flags the {name} RTR that was offered, the first FPDU is that RTR."

    @case("9.2", text, f"an empty {name}", only="initiator", title=f"sends-{kind}-rtr")
    def sends(target: SurveyedTarget) -> str:
        if kind not in target.request.rtr or not target.request.peer_to_peer:
            raise Skipped(f"the peer does not offer the {name} RTR")
        link = _connect(target)
        link.handshake(rtr=kind)
        with suppress(Skipped):
            target.converse(link)
        return f"an empty {name}"


for _kind in Rtr:
    _rtr(_kind)


@refusal(
    "9.2",
    "An initiator that can send no kind of RTR that the Reply flags says so in a Terminate.",
    Cause.NO_MATCHING_RTR.value,
    only="initiator",
)
def no_matching_rtr(target: SurveyedTarget) -> Link:
    if not (target.request.s and target.request.peer_to_peer):
        raise Skipped("the peer does not ask for peer-to-peer")
    link = target.connect()
    link.shake(crc=False, rtr=_EVERY_RTR - link.theirs.rtr)
    return link
