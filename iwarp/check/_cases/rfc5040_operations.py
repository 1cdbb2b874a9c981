"""RFC 5040 sections 4 to 6: the operations, where nothing is wrong with them."""

from contextlib import suppress
from dataclasses import replace

from iwarp.check import Cases, Failed, Skipped, require
from iwarp.check._application import Memory
from iwarp.check._cases.steps import (
    BAD_SINK,
    CANNOT_INVALIDATE,
    DATA,
    WRAPS,
    altered,
    in_all_it_sends,
    whole_round,
    write_to,
)
from iwarp.check._link import EMPTY_READ, NO_STAG, Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import (
    HungUp,
    Unexpected,
    Unreadable,
    code_of,
    is_denial,
    means,
    preparing,
)
from iwarp.testing import Segment

cases = Cases(5040)
case = cases.case

_QUEUES: dict[str | int, int] = {"send": 0, "send_se": 0, "read_request": 1}


@case("4.1", "The reserved bits of the RDMAP Control field are not checked.")
def rdmap_reserved_ignored(target: SurveyedTarget) -> str:
    return altered(target, rdmap_reserved=3).answered()


@case("4.1", "A message that invalidates nothing has its Invalidate STag field ignored.")
def invalidate_field_ignored(target: SurveyedTarget) -> str:
    return altered(target, stag=NO_STAG).answered()


@case(
    "4.1",
    "Each message has RDMAP version 1, zero in the reserved fields, and its own model and queue.",
    "so in all segments",
)
def rdmap_control_sent(target: SurveyedTarget) -> str:
    def fault(segment: Segment) -> str:
        if (segment.rdmap_version, segment.rdmap_reserved) != (1, 0):
            return f"version {segment.rdmap_version}, reserved {segment.rdmap_reserved:#x}"
        if segment.op in _QUEUES and segment.stag:
            return f"the Invalidate STag {segment.stag:#010x}"
        if segment.queue != Segment(segment.op).queue:
            return "the T flag" if segment.tagged else f"queue {segment.queue}"
        return ""

    return in_all_it_sends(target, fault)


def _source(target: SurveyedTarget) -> tuple[Link, Memory]:
    """A buffer to Read. Where the peer's allows no Reads, an empty one needs no rights."""
    with suppress(Unreadable):
        dialogue, memory = target.open_memory()
        return dialogue.link, memory
    link = target.open().link
    link.expect_nothing()  # siw's answer depends on whether it is still sending
    return link, Memory(0, EMPTY_READ.source[0], 0)


def _answered(link: Link, read: Segment) -> None:
    """Even an empty Response goes to the sink that its Request gave (section 5.2.2)."""
    link.response_to(read)
    last, due = link.seen[-1], read.response()
    is_right = read.source[2] or (last.stag, last.offset) == (due.stag, due.offset)
    require(is_right, f"an empty Read Response to STag {last.stag:#010x} at {last.offset:#x}")


@case(
    "4.4",
    "A Read Response goes to the very sink STag and TO that the Request gave.",
    "a Read Response to STag 0xfedcba98 at 0xfedcba9876543211",
)
def read_sink(target: SurveyedTarget) -> str:
    link, memory = _source(target)
    sink = {"sink_stag": 0xFEDCBA98, "sink_offset": 0xFEDCBA9876543211}
    link.send(
        read := Segment.read_request(memory.stag, memory.offset, min(memory.length, 8), **sink)
    )
    _answered(link, read)
    return "it went there"


@case("5", "A Send is delivered, a Read fetches, and a Write places.", "one whole round")
def round_trip(target: SurveyedTarget) -> str:
    if not target.application_began:
        raise Skipped(f"the peer {target.nature}")
    application = target.application()
    if target.role == "responder":
        whole_round(application)
    else:
        application.begin()
        application.turn()
    return "one whole round"


def _filled(target: SurveyedTarget) -> tuple[Link, Memory]:
    dialogue, memory = target.open_memory()
    dialogue.link.send(write_to(memory, DATA))
    with preparing():
        placed = dialogue.link.read(memory.stag, memory.offset, len(DATA))
        require(placed == DATA, f"{DATA!r} read back as {placed!r}")
    return dialogue.link, memory


@case(
    "5.1", "A Write may go to any part of a buffer, and changes no other.", "only 3 octets change"
)
def write_part(target: SurveyedTarget) -> str:
    link, memory = _filled(target)
    link.send(write_to(memory, b"XYZ", 5))
    now = link.read(memory.stag, memory.offset, len(DATA))
    return require(now == DATA[:5] + b"XYZ" + DATA[8:], f"{DATA!r} became {now!r}")


@case("5.2.1", "A Read may ask for any part of a buffer.", f"{DATA[5:12]!r}, of {DATA!r}")
def read_part(target: SurveyedTarget) -> str:
    link, memory = _filled(target)
    part = link.read(memory.stag, memory.offset + 5, 7)
    return require(part == DATA[5:12], repr(part))


@case(
    "5.2.1",
    "An empty Read is answered, and its source STag and TO are not checked.",
    "an empty Read Response",
)
def empty_read(target: SurveyedTarget) -> str:
    if not target.answerer:
        return _why_unanswered(target)
    link = target.open().link
    link.expect_nothing()  # siw's answer depends on whether it is still sending
    link.read(NO_STAG, WRAPS, 0)
    return "an empty Read Response"


def _why_unanswered(target: SurveyedTarget) -> str:
    """The survey's empty Read had no answer, which need not be the stack's fault."""
    link = target.connect()
    link.handshake()
    link.ignores_sends = True
    if not (link.initiator or link.seen):
        raise Skipped("the peer sends no first FPDU")
    try:
        link.read(NO_STAG, WRAPS, 0)
    except HungUp as end:
        raise Skipped(f"{end}, as its application may do at any time") from None
    except Unexpected as refusal:
        if link.ird is None and code_of(refusal.segment) and not is_denial(refusal.segment):
            raise Skipped(f"no IRD was agreed, and the peer's may be 0: {refusal}") from None
        raise
    return "an empty Read Response"


def _burst(link: Link, memory: Memory, count: int) -> list[Segment]:
    size = min(memory.length, 8)
    reads = [
        Segment.read_request(memory.stag, memory.offset + n % 8, size, sink_offset=n << 8)
        for n in range(count)
    ]
    link.send(*reads)
    return reads


@case(
    "5.2.2",
    "As many Reads as were agreed may be outstanding, and they are answered in order.",
    "each Read has its Response, in order",
)
def reads_in_order(target: SurveyedTarget) -> str:
    link, memory = _source(target)
    link.need_reads(2)
    for read in (reads := _burst(link, memory, min(link.ird or 0, 16))):
        _answered(link, read)
    return f"{len(reads)} Responses, in order"


@case(
    "6.1",
    "A Read beyond the peer's IRD is served or refused, and never lost.",
    "a Response to each Read, or a Terminate",
)
def reads_beyond_ird(target: SurveyedTarget) -> str:
    link, memory = _source(target)
    if not link.theirs.s or link.theirs.ird > 128:
        raise Skipped("the peer's IRD is not known, or above 128")
    try:
        for read in (reads := _burst(link, memory, 2 * link.theirs.ird + 2)):
            link.response_to(read)
    except Unexpected as reaction:
        require(reaction.segment.op == "terminate", str(reaction))
        return "a Terminate"
    except HungUp as end:
        return require(link.may_close(), str(end))
    return f"{len(reads)} Responses"


@case("5.3", "A Send with Solicited Event is delivered like a Send.")
def send_solicited(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    dialogue.link.send(replace(dialogue.prompt(), op="send_se"))
    return dialogue.answered()


def _invalidating(op: str, title: str, name: str) -> None:
    text = f"A {name} is delivered, and its STag is then no longer valid."
    expected = "the peer answers, and a Write to that STag is then refused (1/1/0 or 1/1/2)"

    @case("5.3", text, expected, title=title)
    def run(target: SurveyedTarget) -> str:
        dialogue, memory = target.open_memory(reads=False)
        dialogue.link.send(replace(dialogue.prompt(), op=op, stag=memory.stag))
        try:
            dialogue.answered()
        except Failed as failure:
            got = failure.segment if isinstance(failure, Unexpected) else None
            if got and means(got, CANNOT_INVALIDATE):
                raise Skipped("the peer's buffer is not one that can be invalidated") from None
            gave_up = isinstance(failure, HungUp) or (got and (code_of(got) or ())[:2] == (0, 0))
            if gave_up and not memory.exact:  # a local error, of which the stack is innocent
                raise Skipped(f"the application cannot do without that buffer: {failure}") from None
            raise
        dialogue.link.send(write_to(memory, DATA))
        return dialogue.link.expect_terminate(*BAD_SINK)


_invalidating("send_inv", "send-invalidate", "Send with Invalidate")
_invalidating("send_se_inv", "send-solicited-invalidate", "Send with SE and Invalidate")


@case(
    "5.5", "A Read sees every Write that came before it.", "the data of two Writes just before it"
)
def read_after_write(target: SurveyedTarget) -> str:
    link, memory = _filled(target)
    read = Segment.read_request(memory.stag, memory.offset, 16)
    # Side by side, since Writes that overlap may be placed in any order (rule 3).
    link.send(write_to(memory, b"earlier."), write_to(memory, b"later...", 8), read)
    data = link.response_to(read)
    return require(data == b"earlier.later...", repr(data))
