"""RFC 5041: DDP's headers, segmentation, and the checks before placement."""

from dataclasses import replace

from iwarp._causes import Cause
from iwarp.check import Cases, Failed, Skipped, require
from iwarp.check._case import due
from iwarp.check._cases.steps import (
    BAD_SINK,
    DATA,
    OUT_OF_ANY_POOL,
    WRAPS,
    Place,
    altered,
    before,
    beyond,
    foreign,
    in_all_it_sends,
    in_pieces,
    one_over,
    sent,
    whole_round,
    wrapping,
    write_to,
)
from iwarp.check._link import EMPTY_READ, EMPTY_WRITE, NO_STAG, Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import Allowed, HungUp, Unexpected, code_of, preparing, words
from iwarp.testing import Segment

cases = Cases(5041)
case, refusal = cases.case, cases.refusal

# The headers


@case("4.1", "The reserved bits of the DDP Control field are not checked.")
def ddp_reserved_ignored(target: SurveyedTarget) -> str:
    return altered(target, ddp_reserved=0xF).answered()


@case("4.1", "Each segment has DDP version 1, and its reserved bits zero.", "so in all segments")
def ddp_control_sent(target: SurveyedTarget) -> str:
    def fault(segment: Segment) -> str:
        version, reserved = segment.ddp_version, segment.ddp_reserved
        return f"version {version}, reserved {reserved:#x}" * ((version, reserved) != (1, 0))

    return in_all_it_sends(target, fault)


@refusal("4.1", "A tagged segment's DDP version must be 1.", Cause.TAGGED_VERSION.value)
def tagged_version(target: SurveyedTarget) -> Link:
    if target.speaks_rping:
        dialogue = target.open_unbegun()
        with preparing():
            memory = dialogue.application.memory()
        dialogue.link.send(replace(write_to(memory, DATA[:1]), ddp_version=2))
        return dialogue.link
    return sent(target, replace(EMPTY_WRITE, ddp_version=2))


@refusal("4.1", "An untagged segment's DDP version must be 1.", Cause.UNTAGGED_VERSION.value)
def untagged_version(target: SurveyedTarget) -> Link:
    return altered(target, ddp_version=2).link


@case("4.3", "Each queue's MSNs begin at 1, and rise by one a message.", "1, 2, 3… on each queue")
def msn_sent(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    with preparing():
        dialogue.turn()
    following: dict[int | None, int] = {}
    for segment in dialogue.link.seen:
        if not segment.tagged:
            msn = following.get(segment.queue, 1)
            require(segment.msn == msn, f"{words(segment)} with MSN {segment.msn}, not {msn}")
            following[segment.queue] = msn + segment.last
    return "1, 2, 3… on each queue"


# Segmentation


@case("5.2", "An untagged message is put together from its segments, by their MO.")
def send_segments(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    dialogue.link.send(*in_pieces(dialogue.prompt(), 4, 12))
    return dialogue.answered()


@case("5.2", "Each segment of a tagged message is placed at its own TO.", "it reads back whole")
def write_segments(target: SurveyedTarget) -> str:
    dialogue, memory = target.open_memory()
    dialogue.link.send(*in_pieces(write_to(memory, DATA), 4, 12))
    placed = dialogue.link.read(memory.stag, memory.offset, len(DATA))
    require(placed == DATA, f"{DATA!r} read back as {placed!r}")
    return "it read back whole"


def _reading(target: SurveyedTarget) -> tuple[Link, Segment]:
    """A peer that waits for the Response to its Read, and that Response."""
    dialogue = target.open_unbegun()
    with preparing():
        read, data = dialogue.application.make_doomed_read()
    return dialogue.link, read.response(data)


@case(
    "5.2",
    "A Read Response may come in several segments.",
    "the application gets the data whole",
    only="responder",
)
def response_segments(target: SurveyedTarget) -> str:
    control = target.open_unbegun().application
    with preparing():
        whole_round(control)
    target.release()
    try:
        whole_round(target.open_unbegun().application, 8, 40)
    except Skipped as refusal:  # of data that it has just taken in one segment
        raise Failed(str(refusal)) from None
    return "the peer answered"


@case("5.2", "The STag and TO of an empty tagged segment are not checked.")
def empty_write(target: SurveyedTarget) -> str:
    dialogue = target.open()
    prompt = dialogue.prompt()
    dialogue.link.send(Segment("write", stag=NO_STAG, offset=WRAPS))
    dialogue.link.send(prompt)
    return dialogue.answered()


# Untagged buffer errors


@refusal("7.1", "A segment for a queue that does not exist is refused.", Cause.INVALID_QN.value)
def unknown_queue(target: SurveyedTarget) -> Link:
    return sent(target, Segment("send", DATA, queue=7))


_BAD_MSN = Cause.INVALID_MSN.value, Cause.NO_BUFFER.value


@refusal("7.1", "A Send whose MSN is beyond the last posted buffer is refused.", *_BAD_MSN)
def msn_ahead(target: SurveyedTarget) -> Link:
    return sent(target, Segment("send", DATA, msn=1 << 30))


@refusal("7.1", "A Send whose MSN has been used already is refused.", *_BAD_MSN)
def msn_repeated(target: SurveyedTarget) -> Link:
    dialogue = target.open_application()
    with preparing():
        dialogue.turn()
    dialogue.link.send(dialogue.prompt(), msn=1)
    return dialogue.link


@refusal("7.1", "A Read Request whose MSN is out of range is refused.", *_BAD_MSN)
def read_msn(target: SurveyedTarget) -> Link:
    link = target.open().link
    link.need_reads()
    link.send(EMPTY_READ, msn=1 << 30)
    return link


@refusal(
    "7.1",
    "A segment whose MO lies outside the buffer is refused.",
    Cause.INVALID_MO.value,
    Cause.TOO_LONG.value,
)
def mo_outside(target: SurveyedTarget) -> Link:
    dialogue = target.open_application()
    dialogue.link.send(replace(dialogue.prompt(), offset=1 << 30))
    return dialogue.link


@refusal("7.1", "A Send that is longer than the posted buffer is refused.", Cause.TOO_LONG.value)
def send_too_long(target: SurveyedTarget) -> Link:
    dialogue = target.open_application()
    link, size = dialogue.link, dialogue.application.too_long
    if size is None:
        raise Skipped("the application does not say what is too long for it")
    # No likely buffer ends where a segment does, which would make the error an invalid MO.
    segments = in_pieces(Segment("send", bytes(size)), *range(1200, size, 1200))
    count = 1
    # It stops at the peer's reaction, since a reset of what follows could overtake the Terminate.
    while segments:
        link.send(*segments[:count])
        segments, count = segments[count:], 2 * count
        if segments and link.has_reacted():
            break
    return link


# Tagged buffer errors


@refusal("7.1", "A Write to an STag that is not valid is refused.", *BAD_SINK)
def write_unknown_stag(target: SurveyedTarget) -> Link:
    return sent(target, Segment("write", DATA, stag=NO_STAG))


def _write_at(target: SurveyedTarget, where: Place) -> Link:
    dialogue, memory = target.open_memory(reads=False)
    dialogue.link.send(Segment("write", DATA, stag=memory.stag, offset=where(target, memory)))
    return dialogue.link


@refusal("7.1", "A Write that begins before its buffer is refused.", Cause.BOUNDS.value)
def write_before(target: SurveyedTarget) -> Link:
    return _write_at(target, before)


@refusal("7.1", "A Write that begins beyond its buffer is refused.", Cause.BOUNDS.value)
def write_beyond(target: SurveyedTarget) -> Link:
    return _write_at(target, beyond)


@refusal("7.1", "A Write that ends one octet past its buffer is refused.", Cause.BOUNDS.value)
def write_overruns(target: SurveyedTarget) -> Link:
    return _write_at(target, one_over)


@refusal(
    "7.1",
    "A Write whose end wraps past 64 bits is refused.",
    Cause.TO_WRAP.value,
    Cause.BOUNDS.value,
)
def write_wraps(target: SurveyedTarget) -> Link:
    return _write_at(target, wrapping)


@case(
    "7.1", "A Write to a buffer that does not allow it is refused.", due(())
)  # no code is assigned
def write_forbidden(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    link, memory = dialogue.link, dialogue.application.guarded()
    link.send(write_to(memory, b"\xfe"))
    if link.initiator:
        return link.expect_terminate()
    try:  # a stock client's source is writable
        placed = link.read(memory.stag, memory.offset, 1)
    except Unexpected as reaction:
        if not code_of(reaction.segment):
            raise
        return link.judge(reaction.segment, ())
    except HungUp as end:
        return require(link.may_close(), str(end))
    require(placed == b"\xfe", "no Terminate, though the Write was not placed")
    raise Allowed("the peer's source buffer is writable")


@refusal(
    "7.1", "A Read Response to an STag that is not valid is refused.", *BAD_SINK, only="responder"
)
def response_unknown_stag(target: SurveyedTarget) -> Link:
    link, response = _reading(target)
    link.send(replace(response, stag=NO_STAG))
    return link


@refusal(
    "7.1", "A Read Response beyond its buffer is refused.", Cause.BOUNDS.value, only="responder"
)
def response_beyond(target: SurveyedTarget) -> Link:
    link, response = _reading(target)
    link.send(replace(response, offset=response.offset ^ OUT_OF_ANY_POOL))
    return link


@case(
    "8.2",
    "A Write to an STag of another protection domain is refused.",
    due(BAD_SINK),
    only="responder",
)
def write_foreign_stag(target: SurveyedTarget) -> str:
    return foreign(target, reads=False)
