"""RFC 7306: atomics and Immediate Data. A peer need have neither."""

from iwarp._causes import Cause
from iwarp.check import Cases, Skipped, require
from iwarp.check._application import Memory
from iwarp.check._case import due
from iwarp.check._cases.quote import D, Quote, R
from iwarp.check._cases.steps import (
    BAD_SINK,
    BAD_SOURCE,
    beyond,
    write_to,
)
from iwarp.check._link import NO_STAG, Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import HungUp, Unexpected, code_of, means, preparing, words
from iwarp.rdmap._headers import ALL_ONES, ATOMIC_RESPONSE, CMP_SWAP, FETCH_ADD, AtomicRequest
from iwarp.testing import Segment

cases = Cases(7306)
case, refusal = cases.case, cases.refusal

_OPERATION_ERRORS = [cause.value for cause in Cause if cause.value[:2] == (0, 2)]
_START = 0x01FF80FFFF80FF01  # the same in either byte order, which is the peer's to choose
_ID = 0xA70A1C01


def _atomic(memory: Memory, operation: int = FETCH_ADD, **fields: int) -> Segment:
    request = AtomicRequest(operation, _ID, memory.stag, memory.offset, data=0, mask=0)
    return Segment("atomic_request", request._replace(**fields).pack())


def _original(link: Link, request: Segment) -> int:
    link.send(request)
    body = link.expect("atomic_response").payload
    require(len(body) == ATOMIC_RESPONSE.size, f"an Atomic Response of {len(body)} octets")
    return int.from_bytes(body[4:])


def _word(target: SurveyedTarget) -> tuple[Link, Memory]:
    """An aligned word of the peer's that holds `_START`, and has served an atomic."""
    dialogue, memory = target.open_memory(24, reads=False)
    link, skew = dialogue.link, -memory.offset % 8
    link.need_reads()  # an atomic counts as one
    memory = memory._replace(offset=memory.offset + skew, length=memory.length - skew)
    link.send(write_to(memory, _START.to_bytes(8)))
    with preparing():
        try:
            _original(link, _atomic(memory))
        except (Unexpected, HungUp) as reaction:
            # Without atomics, RDMAP may name any operation error (section 1.1), or DDP may find the
            # request too long for queue 1.
            if isinstance(reaction, Unexpected) and not code_of(reaction.segment):
                raise
            raise Skipped(f"the peer has no atomics, or not on this buffer: {reaction}") from None
    return link, memory


def _computes(section: str, title: str, text: str, after: int, code: int, **fields: int) -> None:
    @case(section, text, f"it returns {_START:#018x}, and leaves {after:#018x}", title=title)
    def run(target: SurveyedTarget) -> str:
        link, memory = _word(target)
        returned = _original(link, _atomic(memory, code, **fields))
        left = _original(link, _atomic(memory))
        actual = f"it returned {returned:#018x}, and left {left:#018x}"
        return require((returned, left) == (_START, after), actual)


_NEW = 0x1122334455667788
_computes(
    "5.1.1", "fetch-add", "FetchAdd adds over all 64 bits.", _START + 0x8000FF, 0, data=0x8000FF
)
_computes(
    "5.1.1",
    "fetch-add-masked",
    "In FetchAdd, no carry leaves a bit that the mask sets.",
    0x0200810000810002,
    FETCH_ADD,
    data=0x0101010101010101,
    mask=0x8080808080808080,
)
_computes(
    "5.1.2",
    "cmp-swap",
    "CmpSwap stores its data if the word equals the compare data.",
    _NEW,
    CMP_SWAP,
    data=_NEW,
    mask=ALL_ONES,
    compare=_START,
)
_computes(
    "5.1.2",
    "cmp-swap-unequal",
    "CmpSwap changes nothing if the word differs, and still returns it.",
    _START,
    CMP_SWAP,
    data=_NEW,
    mask=ALL_ONES,
    compare=_START ^ 1 << 63,
)
_computes(
    "5.1.2",
    "cmp-swap-masked",
    "CmpSwap compares, and swaps, only the bits that its two masks choose.",
    _START & ~0xFFFF0000 | _NEW & 0xFFFF0000,
    CMP_SWAP,
    data=_NEW,
    mask=0xFFFF0000,
    compare=0x01,
    compare_mask=0xFF,
)
_computes(
    "5.2.1",
    "atomic-reserved-ignored",
    "The reserved bits of an Atomic Request are ignored, and so are FetchAdd's compare fields.",
    _START + 1,
    0xFFFFFFF0 | FETCH_ADD,
    data=1,
    compare=_NEW,
    compare_mask=_NEW,
)


@case(
    "5.2.2",
    "An Atomic Response is on queue 3, with that queue's next MSN and the request's identifier.",
    f"queue 3, MSN 2, identifier {_ID:#x}",
)
def atomic_response(target: SurveyedTarget) -> str:
    link, memory = _word(target)
    _original(link, _atomic(memory))
    got = link.seen[-1]
    identifier = int.from_bytes(got.payload[:4])
    actual = f"queue {got.queue}, MSN {got.msn}, identifier {identifier:#x}"
    return require((got.queue, got.msn, identifier) == (3, 2, _ID), actual)


@case(
    "7",
    "Reads and atomics share queue 1, and are answered in the one order of their requests.",
    "a Read Response, and then an Atomic Response",
)
def atomic_order(target: SurveyedTarget) -> str:
    link, memory = _word(target)
    link.need_reads(2)
    size = 8 if target.is_rping else 0  # another application's buffer need not be readable
    link.send(read := Segment.read_request(memory.stag, memory.offset, size), _atomic(memory))
    link.response_to(read)
    link.expect("atomic_response")
    return "both, in that order"


@refusal("5.2.1", "An atomic operation code that the peer does not support is an error.")
def atomic_reserved_code(target: SurveyedTarget) -> Link:
    link, memory = _word(target)
    link.send(_atomic(memory, 9))
    return link


@refusal("8.2", "An atomic's target must be aligned to 64 bits.", Cause.STREAM_CATASTROPHIC.value)
def atomic_misaligned(target: SurveyedTarget) -> Link:
    link, memory = _word(target)
    link.send(_atomic(memory, offset=memory.offset + 4))
    return link


# No codes are assigned for these two, so a Read's and a Write's will both do.
@refusal("9", "An atomic on an STag that is not valid is refused.", *BAD_SOURCE, *BAD_SINK)
def atomic_unknown_stag(target: SurveyedTarget) -> Link:
    link, memory = _word(target)
    link.send(_atomic(memory, stag=NO_STAG))
    return link


@refusal(
    "9", "An atomic beyond its buffer is refused.", Cause.RDMAP_BOUNDS.value, Cause.BOUNDS.value
)
def atomic_beyond(target: SurveyedTarget) -> Link:
    link, memory = _word(target)
    link.send(_atomic(memory, offset=beyond(target, memory) & ~7))
    return link


@case(
    "8.1",
    "A Terminate for an atomic quotes its DDP header, and no RDMAP header.",
    "D=1; R=0, or a header of zeros",
)
def quotes_atomic(target: SurveyedTarget) -> str:
    link = atomic_unknown_stag(target)
    with preparing():
        quote = Quote.of(link.any_terminate())
    return require(quote.flags & D and not (quote.flags & R and any(quote.rest[18:])), str(quote))


def _immediate(op: str, title: str, name: str) -> None:
    text = f"{name} takes a buffer of queue 0, and its next MSN."

    @case("6.3", text, "no Terminate, and the next Send is answered", title=title)
    def run(target: SurveyedTarget) -> str:
        dialogue = target.open_application()
        prompt = dialogue.prompt()
        dialogue.link.send(Segment(op, b"8 octets"))
        try:
            dialogue.link.expect_nothing()  # meanwhile the application posts its next receive
            dialogue.link.send(prompt)
            return dialogue.answered()
        except Unexpected as reaction:
            if means(reaction.segment, _OPERATION_ERRORS):  # section 1.1
                raise Skipped(f"the peer has no Immediate Data: {reaction}") from None
            if means(reaction.segment, [Cause.NO_BUFFER.value]):
                raise Skipped("the application posted no receive after it") from None
            if reaction.segment.op == "send":
                raise Skipped("the application took it for a message, and answered") from None
            raise
        except HungUp as end:
            raise Skipped(f"{end}, as an application may do on any message but its own") from None


_immediate("immediate", "immediate", "Immediate Data")
_immediate("immediate_se", "immediate-solicited", "Immediate Data with SE")


def _wrong_size(title: str, size: int) -> None:
    @case("6.3", f"Immediate Data is 8 octets, so {size} are refused.", due(()), title=title)
    def run(target: SurveyedTarget) -> str:
        link = target.open_application().link
        link.send(Segment("immediate", bytes(size)))
        if means(terminate := link.any_terminate(), [Cause.UNEXPECTED_OPCODE.value]):
            raise Skipped(f"the peer has no Immediate Data: {words(terminate, late=True)}")
        return link.judge(terminate, ())


_wrong_size("immediate-short", 4)
_wrong_size("immediate-long", 12)
