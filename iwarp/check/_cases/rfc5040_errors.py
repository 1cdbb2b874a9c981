"""RFC 5040 sections 5.2.1, 5.3, 7.2 and 8.1.1: what RDMAP must refuse."""

from dataclasses import replace
from functools import partial

from iwarp._causes import Cause, Code
from iwarp.check import Cases, Skipped
from iwarp.check._case import due
from iwarp.check._cases.steps import (
    BAD_SINK,
    BAD_SOURCE,
    CANNOT_INVALIDATE,
    DATA,
    NOT_READABLE,
    UNKNOWN_READ,
    Place,
    altered,
    before,
    beyond,
    foreign,
    one_over,
    read_source,
    sent,
    unless_allowed,
    wrapping,
)
from iwarp.check._link import EMPTY_READ, NO_STAG, Link
from iwarp.check._survey import SurveyedTarget
from iwarp.testing import Segment

cases = Cases(5040)
refusal = cases.refusal

# No code is assigned, and DDP may find that queue's buffer missing or too small before RDMAP looks.
_WRONG_QUEUE = (
    *(Cause.INVALID_QN.value, Cause.NO_BUFFER.value, Cause.INVALID_MSN.value, Cause.TOO_LONG.value),
    *(
        Cause.UNEXPECTED_OPCODE.value,
        Cause.STREAM_CATASTROPHIC.value,
        Cause.UNSPECIFIED_OPERATION.value,
    ),
)


@refusal("4.1", "A Send is untagged, so one with the T flag is refused.")
def tagged_send(target: SurveyedTarget) -> Link:
    return sent(target, Segment("send", DATA, tagged=True, stag=NO_STAG))


@refusal("4.1", "A Write is tagged, so one without the T flag is refused.")
def untagged_write(target: SurveyedTarget) -> Link:
    return sent(target, Segment("write", DATA, tagged=False, stag=NO_STAG))


@refusal("4.4", "A Read Request is 28 octets, so a longer one is refused.")
def read_too_long(target: SurveyedTarget) -> Link:
    return sent(target, replace(EMPTY_READ, payload=EMPTY_READ.payload + bytes(4)))


@refusal("5.2.1", "A Read Request travels on queue 1, and is refused on another.", *_WRONG_QUEUE)
def read_wrong_queue(target: SurveyedTarget) -> Link:
    link = target.open().link
    link.need_reads()
    # siw serves it, and would give an empty one the length of whatever it was still sending.
    link.expect_nothing()
    link.send(replace(EMPTY_READ, queue=0))
    return link


@refusal(
    "5.2.2",
    "A Read Response that nobody asked for is refused.",
    *BAD_SINK,
    Cause.UNEXPECTED_OPCODE.value,
)
def response_unasked(target: SurveyedTarget) -> Link:
    return sent(target, Segment("read_response", DATA, stag=NO_STAG))


@refusal("5.3", "A Send travels on queue 0, and is refused on another.", *_WRONG_QUEUE)
def send_wrong_queue(target: SurveyedTarget) -> Link:
    return sent(target, Segment("send", DATA, queue=1))


@refusal(
    "5.3",
    "A Send with Invalidate whose STag is not valid on this stream is refused.",
    *CANNOT_INVALIDATE,
    *BAD_SOURCE,
)
def invalidate_unknown_stag(target: SurveyedTarget) -> Link:
    dialogue = target.open_application()
    dialogue.link.send(replace(dialogue.prompt(), op="send_inv", stag=NO_STAG))
    return dialogue.link


@refusal("7.2", "A message's RDMAP version must be valid.", Cause.RDMAP_VERSION.value)
def rdmap_version(target: SurveyedTarget) -> Link:
    return altered(target, rdmap_version=2).link


@refusal("7.2", "A message's opcode must be valid.", Cause.UNEXPECTED_OPCODE.value)
def reserved_opcode(target: SurveyedTarget) -> Link:
    return altered(target, op=15).link  # for which a buffer waits, so DDP has no complaint


@refusal("7.2", "A Read from an STag that is not valid is refused.", *BAD_SOURCE)
def read_unknown_stag(target: SurveyedTarget) -> Link:
    link = target.open().link
    link.need_reads()
    link.send(UNKNOWN_READ)
    return link


def _refuses_read(title: str, what: str, where: Place, *codes: Code) -> None:
    @cases.case("7.2", f"A Read {what} is refused.", due(codes), title=title)
    def run(target: SurveyedTarget) -> str:
        link, memory, also = read_source(target)
        link.send(Segment.read_request(memory.stag, where(target, memory), len(DATA)))
        return link.expect_terminate(*codes, *also)


_BOUNDS = Cause.RDMAP_BOUNDS.value
_refuses_read("read-before", "that begins before its buffer", before, _BOUNDS)
_refuses_read("read-beyond", "that begins beyond its buffer", beyond, _BOUNDS)
_refuses_read("read-overruns", "that ends one octet past its buffer", one_over, _BOUNDS)
_refuses_read(
    "read-wraps", "whose end wraps past 64 bits", wrapping, Cause.RDMAP_TO_WRAP.value, _BOUNDS
)


@cases.case(
    "7.2", "A Read from an STag of another stream is refused.", due(BAD_SOURCE), only="responder"
)
def read_foreign_stag(target: SurveyedTarget) -> str:
    return foreign(target, reads=True)


@cases.case(
    "8.1.1",
    "A Read from a buffer that does not allow it is refused.",
    due(NOT_READABLE),
    only="responder",
)
def read_forbidden(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    dialogue.link.need_reads()
    try:
        memory = dialogue.application.guarded()
    except Skipped:
        if not target.lends_sink:
            raise
        return _read_from_sink(target)
    dialogue.link.send(Segment.read_request(memory.stag, memory.offset, 1))
    return dialogue.link.expect_terminate(*NOT_READABLE)


def _read_from_sink(target: SurveyedTarget) -> str:
    link, memory = target.open_used_sink()
    link.send(read := Segment.read_request(memory.stag, memory.offset, 1))
    answer = partial(link.response_to, read)
    return unless_allowed(link, answer, NOT_READABLE, "the application lends a readable buffer")
