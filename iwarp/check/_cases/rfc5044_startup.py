"""RFC 5044 section 7: the Request and the Reply."""

from dataclasses import replace
from typing import Any

from iwarp.check import Cases, Failed, Skipped, require
from iwarp.check._case import CLOSE
from iwarp.check._cases.steps import its_frame
from iwarp.check._link import Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import HungUp, Refused, Silence, Unexpected, words
from iwarp.mpa import Rtr
from iwarp.mpa._startup import REPLY_KEY, REQUEST_KEY

cases = Cases(5044)
case = cases.case


def _refuses(link: Link) -> str:
    """The peer must hang up on our frame. It may say why first."""
    said = ""
    try:
        if link.initiator:
            raise Failed(f"the peer accepted it: {link.receive_startup()}")
        first = link.recv_fpdu()
        require(first.op == "terminate", f"the peer went on with {words(first)}")
        said = "a Terminate, and then "
    except Refused:
        said = "a rejection, and then "
    except HungUp as end:
        return str(end)
    except Silence:
        raise Failed(f"the connection was still open after {link.peer.timeout:g} s") from None
    return said + link.expect_close()


def _malformed(target: SurveyedTarget, **changes: Any) -> str:
    link = target.connect()
    # With no CRC asked for, a Terminate is readable even if it is sent before CRCs are on.
    link.offer(crc=False, **changes)
    return _refuses(link)


def _harmless(target: SurveyedTarget, **changes: Any) -> str:
    link = target.connect()
    link.shake(**changes)
    target.begin(link)
    return "the peer answered"


@case("7.1.1", "A startup frame with a wrong key ends the connection.", CLOSE)
def wrong_key(target: SurveyedTarget) -> str:
    key = REQUEST_KEY if target.role == "responder" else REPLY_KEY
    return _malformed(target, key=key[:-1] + b"E")


@case("7.1.1", "A revision that the receiver cannot work with ends the connection.", CLOSE)
def unknown_revision(target: SurveyedTarget) -> str:
    link = target.connect()
    link.offer(crc=False, revision=200)
    try:
        return _refuses(link)
    except Failed:
        # A responder may hold that it can interoperate, and name its own revision.
        if link.initiator and link.accepted and link.theirs.revision in (1, 2):
            return str(link.theirs)
        raise


@case(
    "7.1.1",
    "More than 512 octets of private data end the connection.",
    CLOSE,
    only="responder",  # a Reply like this crashes siw's kernel
)
def private_data_too_long(target: SurveyedTarget) -> str:
    return _malformed(target, private_data=bytes(513 - 4 * target.request.s))


@case(
    "7.1.1",
    "PD_Length may be any number of octets, and the first FPDU follows unaligned.",
    level="SHOULD",
)
def private_data_odd(target: SurveyedTarget) -> str:
    usual = target.private_data
    odd = usual + b"iwarp-check"[: 11 - len(usual) % 2]
    try:
        # siw takes no more than 252 octets.
        return _harmless(target, private_data=odd if len(odd) <= 252 else b"iwarp-check")
    except Refused as refusal:
        raise Skipped(f"the application does not take our private data: {refusal}") from None


@case(
    "7.1.2",
    "A Request with 512 octets of private data is well formed, so it gets a Reply.",
    "a Reply, which may reject",
    level="SHOULD",
    only="responder",
)
def private_data_longest(target: SurveyedTarget) -> str:
    try:
        return str(target.connect().shake(private_data=bytes(512 - 4 * target.request.s)))
    except Refused as refusal:
        return str(refusal)
    except HungUp as end:
        raise Skipped(f"{end}, as is due if the application's buffer is smaller (rule 9)") from None


@case("7.1.1", "The reserved bits of a startup frame are not checked.")
def reserved_flags_ignored(target: SurveyedTarget) -> str:
    return _harmless(target, reserved=0x07)  # 0x08 is a private extension of siw's


@case("7.1.1", "The reserved bits of a startup frame are sent as zero.", "no reserved bit is set")
def reserved_flags_zero(target: SurveyedTarget) -> str:
    # Some responders copy them from the Request.
    theirs = its_frame(target, reserved=0x07 * (target.role == "responder"))
    return require(not theirs.reserved, str(theirs))


@case("7.1.1", "The R bit of a Request is not checked.", only="responder")
def r_bit_ignored(target: SurveyedTarget) -> str:
    return _harmless(target, rejected=True)


@case("7.1.1", "The R bit of a Request is sent as zero.", "R=0", only="initiator")
def r_bit_zero(target: SurveyedTarget) -> str:
    request = its_frame(target)
    return require(not request.rejected, str(request))


@case("7.1.2", "Two initiators, or two responders, know each other by the key.", CLOSE)
def same_role(target: SurveyedTarget) -> str:
    return _malformed(target, key=REPLY_KEY if target.role == "responder" else REQUEST_KEY)


@case("7.1.2", "A startup frame is part of a stream, so TCP may cut it anywhere.")
def startup_cut(target: SurveyedTarget) -> str:
    return _harmless(target, cuts=(17, -2))


@case(
    "7.1.2",
    "Nothing is answered until the whole startup frame, with its private data, has come.",
    "silence while two octets are missing",
)
def startup_awaited(target: SurveyedTarget) -> str:
    link = target.connect()
    frame = replace(link.ours, private_data=b"iwarp-check.").pack()
    try:
        link.peer.send_raw(frame[:-2])
        link.peer.sock.settimeout(link.quiet)
        early = link.peer.sock.recv(20)
    except TimeoutError:
        return "silence"
    except OSError:
        early = b""
    raise Failed(f"the peer sent {early!r}" if early else "the peer ended the connection")


@case(
    "7.1.2",
    "A responder sends no FPDU until it has received one.",
    "silence after the Reply",
    only="responder",
)
def responder_waits(target: SurveyedTarget) -> str:
    link = target.connect()
    link.shake()
    return _waits(link)


@case(
    "7.1.2",
    "With peer-to-peer agreed (RFC 6581), the FPDU for which a responder waits is the RTR.",
    "silence after the Reply",
    only="responder",
)
def rtr_awaited(target: SurveyedTarget) -> str:
    target.need_revision_2()
    link = target.connect()
    if not link.shake(peer_to_peer=True, rtr=frozenset(Rtr)).peer_to_peer:
        raise Skipped(f"the peer's Reply is for client-server: {link.theirs}")
    return _waits(link)


def _waits(link: Link) -> str:
    try:
        raise Unexpected(link.recv_fpdu(link.quiet))
    except Silence:
        return "silence"
    except HungUp as end:
        raise Skipped(f"{end}, as its application may do at any time") from None


@case(
    "7.1.2",
    "After a Reply that rejects, the initiator leaves MPA.",
    "no FPDU",
    only="initiator",
)
def rejection(target: SurveyedTarget) -> str:
    link = target.connect()
    link.offer(rejected=True, private_data=b"iwarp-check")
    try:
        raise Unexpected(link.recv_fpdu(4 * link.quiet))
    except (Silence, HungUp) as end:
        return str(end)
