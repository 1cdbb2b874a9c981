"""RFC 5040 sections 5.2.1, 5.3, 7.2 and 8.1.1: what RDMAP must refuse."""

from collections.abc import Callable
from dataclasses import replace

from iwarp._causes import Cause
from iwarp.check import Cases
from iwarp.check._application import Memory
from iwarp.check._case import due
from iwarp.check._cases.steps import (
    BAD_SINK,
    BAD_SOURCE,
    CANNOT_INVALIDATE,
    DATA,
    UNKNOWN_READ,
    WRAPS,
    altered,
    before,
    beyond,
    foreign,
    one_over,
    sent,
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


def _read_at(target: SurveyedTarget, where: Callable[[Memory], int]) -> Link:
    dialogue, memory = target.open_memory()
    dialogue.link.send(Segment.read_request(memory.stag, where(memory), len(DATA)))
    return dialogue.link


@refusal("7.2", "A Read that begins before its buffer is refused.", Cause.RDMAP_BOUNDS.value)
def read_before(target: SurveyedTarget) -> Link:
    return _read_at(target, before)


@refusal("7.2", "A Read that begins beyond its buffer is refused.", Cause.RDMAP_BOUNDS.value)
def read_beyond(target: SurveyedTarget) -> Link:
    return _read_at(target, beyond)


@refusal("7.2", "A Read that ends one octet past its buffer is refused.", Cause.RDMAP_BOUNDS.value)
def read_overruns(target: SurveyedTarget) -> Link:
    return _read_at(target, one_over)


@refusal(
    "7.2",
    "A Read whose end wraps past 64 bits is refused.",
    Cause.RDMAP_TO_WRAP.value,
    Cause.RDMAP_BOUNDS.value,
)
def read_wraps(target: SurveyedTarget) -> Link:
    return _read_at(target, lambda _: WRAPS)


@cases.case(
    "7.2", "A Read from an STag of another stream is refused.", due(BAD_SOURCE), only="responder"
)
def read_foreign_stag(target: SurveyedTarget) -> str:
    return foreign(target, reads=True)


@refusal(
    "8.1.1",
    "A Read from a buffer that does not allow it is refused.",
    Cause.ACCESS_RIGHTS.value,
    *BAD_SOURCE,  # with no remote right at all, it may be unknown to the stream
    only="responder",
)
def read_forbidden(target: SurveyedTarget) -> Link:
    dialogue = target.open_application()
    memory = dialogue.application.guarded()
    dialogue.link.need_reads()
    dialogue.link.send(Segment.read_request(memory.stag, memory.offset, 1))
    return dialogue.link
