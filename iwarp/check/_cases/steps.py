"""The steps and values that the cases of more than one file share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from iwarp._causes import Cause, Code
from iwarp.check import Failed, Skipped, require
from iwarp.check._application import Application, Memory
from iwarp.check._dialogue import Dialogue
from iwarp.check._frames import Frame
from iwarp.check._link import NO_STAG, Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import (
    Allowed,
    HungUp,
    Refused,
    Silence,
    Unexpected,
    code_of,
    preparing,
    words,
)
from iwarp.testing import Segment

_FAR = 1 << 24  # beyond the end of any buffer of a stock rping
# A Read's sink may lie in a pool that is registered whole, and holds the data of other commands.
# No pool is this large, and a device that drops an offset's high bits still hits only the sink.
OUT_OF_ANY_POOL = 1 << 44
WRAPS = (1 << 64) - 8
DATA = b"0123456789abcdef"
UNKNOWN_READ = Segment.read_request(NO_STAG, 0x1234, 8, sink_stag=0x5151, sink_offset=0x7000)
# An STag that nobody has is not this stream's either, so both codes are true of it.
BAD_SINK = Cause.INVALID_STAG.value, Cause.FOREIGN_STAG.value
BAD_SOURCE = Cause.RDMAP_INVALID_STAG.value, Cause.RDMAP_FOREIGN_STAG.value
# With no remote right at all, a buffer may be unknown to the stream.
NOT_READABLE = Cause.ACCESS_RIGHTS.value, *BAD_SOURCE
Place = Callable[[SurveyedTarget, Memory], int]
CANNOT_INVALIDATE = Cause.CANNOT_INVALIDATE.value, Cause.INVALIDATE_FAILED.value


def in_pieces(segment: Segment, *cuts: int) -> list[Segment]:
    """One message as several segments."""
    edges = zip((0, *cuts), (*cuts, None), strict=True)
    return [
        replace(segment, payload=segment.payload[at:to], offset=segment.offset + at, last=not to)
        for at, to in edges
    ]


def altered(target: SurveyedTarget, **changes: Any) -> Dialogue:
    """Sends the next prompt, with changes."""
    dialogue = target.open()
    dialogue.link.send(replace(dialogue.prompt(), **changes))
    return dialogue


def sent(target: SurveyedTarget, *segments: Segment) -> Link:
    link = target.open().link
    link.send(*segments)
    return link


def in_all_it_sends(target: SurveyedTarget, fault: Callable[[Segment], str]) -> str:
    """Looks at each segment of a short exchange. `fault` says what is wrong with one."""
    dialogue = target.open()
    with preparing():
        dialogue.turn()
    for segment in dialogue.link.seen:
        require(not fault(segment), f"{words(segment)} with {fault(segment)}")
    return f"so in all {len(dialogue.link.seen)} segments"


def write_to(memory: Memory, data: bytes, at: int = 0) -> Segment:
    return Segment("write", data, stag=memory.stag, offset=memory.offset + at)


def beyond(target: SurveyedTarget, memory: Memory) -> int:
    """An offset that is past the buffer's end."""
    if memory.exact or target.is_rping:
        return min(memory.offset + memory.length + _FAR, WRAPS - _FAR)
    if memory.offset + OUT_OF_ANY_POOL > WRAPS - _FAR:
        raise Skipped("the peer does not tell where its buffer ends")
    return memory.offset + OUT_OF_ANY_POOL


def before(target: SurveyedTarget, memory: Memory) -> int:
    if not memory.offset:
        raise Skipped("the peer's buffer begins at offset 0")
    if memory.exact or target.is_rping:
        return memory.offset - 1
    if memory.offset < OUT_OF_ANY_POOL:
        raise Skipped("the peer does not tell where its buffer begins")
    return memory.offset - OUT_OF_ANY_POOL


def one_over(_: SurveyedTarget, memory: Memory) -> int:
    """The offset at which `DATA` ends one octet past the buffer."""
    if not memory.exact:
        raise Skipped("the peer does not tell where its buffer ends")
    return memory.offset + memory.length - len(DATA) + 1


def wrapping(_: SurveyedTarget, __: Memory) -> int:
    return WRAPS


def read_source(target: SurveyedTarget) -> tuple[Link, Memory, tuple[Code, ...]]:
    """A buffer for a Read that is to be refused, and the codes that its rights alone allow."""
    if not target.lends_sink:
        dialogue, memory = target.open_memory()
        return dialogue.link, memory, ()
    link, sink = target.open_used_sink()
    link.need_reads()
    return link, sink, NOT_READABLE


def unless_allowed(
    link: Link, answer: Callable[[], object], codes: Sequence[Code], why: str
) -> str:
    """Judges a refusal, where the application may as well have allowed what we sent."""
    try:
        answer()
    except Unexpected as reaction:
        if not code_of(reaction.segment):
            raise
        return link.judge(reaction.segment, codes)
    except HungUp:
        return link.expect_terminate(*codes)
    raise Allowed(f"it was allowed, as is due if {why}")


def foreign(target: SurveyedTarget, *, reads: bool) -> str:
    """Uses a buffer of one connection on another, which the peer must refuse."""
    codes: tuple[Code, ...]
    _, memory = target.open_memory(reads=reads and not target.lends_sink)
    if reads:
        access = Segment.read_request(memory.stag, memory.offset, 8)
        codes = NOT_READABLE if target.lends_sink else BAD_SOURCE
    else:
        access, codes = write_to(memory, DATA), BAD_SINK
    if target.is_rping:  # which gives each connection a protection domain of its own
        other, its_own = target.open_memory()
        if its_own.stag == memory.stag:
            raise Skipped("both connections were given the same STag")
        other.link.send(access)
        return other.link.expect_terminate(*codes)
    other = target.open()
    if reads:
        other.link.need_reads()
    other.link.send(access)
    answer = partial(other.link.response_to, access) if reads else other.turn
    return unless_allowed(other.link, answer, codes, "its connections share a protection domain")


def application_may_reject(target: SurveyedTarget, **changes: Any) -> Frame:
    """The Reply to a Request whose changes the application sees: those of its IRD or ORD."""
    link = target.connect()
    try:
        return link.shake(**changes)
    except Refused as rejection:
        if target.speaks_rping or (link.theirs.s and not link.ours.s):  # then it is the device
            raise
        raise Skipped(f"the application may refuse such a Request: {rejection}") from None


def whole_round(application: Application, *cuts: int) -> None:
    """Has the application Read and then Write. The Read Response is cut into segments there."""
    read, data = application.make_read()
    application.session.send(*in_pieces(read.response(data), *cuts))
    application.finish_read()
    application.make_write()


def with_bad_crc(target: SurveyedTarget) -> Link:
    dialogue = target.open()
    dialogue.link.need_crc()
    dialogue.link.send(dialogue.prompt(), crc="bad")
    return dialogue.link


def its_frame(target: SurveyedTarget, **changes: Any) -> Frame:
    """The peer's startup frame, from a connection that is then used as far as it can be."""
    link = target.connect()
    theirs = link.shake(**changes)
    with suppress(Failed, Skipped):
        target.begin(link)
    return theirs


def dropped(silence: Silence) -> Skipped:
    """RFC 5044 section 8 allows this for a wrong CRC or marker."""
    return Skipped(f"{silence}, and a receiver may drop such a segment silently")


def unless_dropped(link: Link) -> Segment:
    """The Terminate for a wrong CRC."""
    try:
        return link.any_terminate()
    except Silence as silence:
        raise dropped(silence) from None
