"""RFC 5044 sections 4 to 6 and 8: pad, markers, the CRC, and where TCP cuts."""

from collections.abc import Sequence

from iwarp._causes import Cause
from iwarp.check import Cases, Failed, Skipped, require
from iwarp.check._applications.rping import RpingClient
from iwarp.check._case import due
from iwarp.check._cases.steps import (
    dropped,
    in_pieces,
    unless_dropped,
    with_bad_crc,
)
from iwarp.check._dialogue import Dialogue
from iwarp.check._link import EMPTY_READ, EMPTY_WRITE, Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import Allowed, HungUp, NoTerminate, Silence, Unexpected, code_of, words
from iwarp.testing import Segment

cases = Cases(5044)
case = cases.case

_INTERVAL = 512


# Pad


@case("4.1", "One, two or three octets of pad bring an FPDU to a multiple of four.")
def pad_lengths(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    dialogue.link.send(*in_pieces(dialogue.prompt(), 1, 3, 6))
    return dialogue.answered()


@case("4.1", "The value of the pad is ignored, except that the CRC covers it.")
def pad_ignored(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    dialogue.link.send(*in_pieces(dialogue.prompt(), 5), pad=0xFF)
    return dialogue.answered()


@case("4.1", "The pad is sent as zeros.", "zeros after Read Responses of 1, 2 and 3 octets")
def pad_zero(target: SurveyedTarget) -> str:
    dialogue, memory = target.open_memory()
    link = dialogue.link
    link.send(Segment("write", b"\xff" * 8, stag=memory.stag, offset=memory.offset))
    link.read(memory.stag, memory.offset, 8)  # to leave something in a buffer that is used again
    for size in (3, 2, 1):
        link.read(memory.stag, memory.offset, size)
        last = link.seen[-1]
        pad = last.fpdu[2 + len(last.pack()) : -4]
        require(not any(pad), f"the pad {pad.hex()} after {size} octets")
    return "zeros"


@case("4.1", "Where neither side asks for CRCs, the CRC field is not checked.")
def crc_off(target: SurveyedTarget) -> str:
    link = target.connect()
    if link.shake(crc=False).crc:
        raise Skipped("the peer asks for CRCs")
    dialogue = target.begin(link)  # with zeros in the field
    link.send(dialogue.prompt(), crc="bad")
    return dialogue.answered()


# Markers from the peer


def _first_fpdu(target: SurveyedTarget, link: Link) -> Segment:
    if link.initiator:
        link.pass_rtr()
        link.send(EMPTY_WRITE if link.ird == 0 else EMPTY_READ)
    try:
        return link.recv_fpdu()
    except Silence:
        if link.initiator and link.ird:
            raise
        raise Skipped("the peer cannot be made to send an FPDU") from None
    except HungUp as end:
        if target.answerer:
            raise
        raise Skipped(f"the peer cannot be made to send an FPDU: {end}") from None


@case(
    "4.3",
    "Every sender can put markers in, and does so when asked, beginning before its first FPDU.",
    "M=1 is accepted, and the first FPDU follows a marker of zero",
)
def markers_sent(target: SurveyedTarget) -> str:
    link = target.connect()
    link.shake(markers=True)
    if link.initiator and target.answerer:
        link.pass_rtr()
        link.send(Dialogue(link, target.answerer).prompt())
        marker = link.recv_fpdu().fpdu[:4]
    else:
        marker = _first_fpdu(target, link).fpdu[:4]
    return require(not any(marker), f"the marker {marker.hex()}")


@case(
    "4.3",
    "A marker comes every 512 octets, and points back to the start of its FPDU.",
    "right markers in the peer's first 1,100 octets",
)
def marker_interval(target: SurveyedTarget) -> str:
    link = target.connect()
    try:
        link.shake(markers=True)
        dialogue = target.begin(link)
    except Failed as failure:
        if link.seen:
            raise
        raise Skipped(f"the peer sends no markers: {failure}") from None
    while sum(len(segment.fpdu) for segment in link.seen) < 1100:
        if isinstance(dialogue.application, RpingClient):  # it has only so many rounds
            dialogue.application.read_source()
        else:
            dialogue.turn()
    return "right markers"


# Markers to the peer


def _need_markers(dialogue: Dialogue) -> None:
    if not dialogue.link.theirs.markers:
        raise Skipped("the peer does not ask for markers")


def _marked(target: SurveyedTarget, place: int) -> tuple[Dialogue, Segment]:
    """A prompt, and a stream whose next marker is `place` octets into it; or before its CRC."""
    dialogue = target.open()
    _need_markers(dialogue)
    prompt, link = dialogue.prompt(), dialogue.link
    if place < 0:
        place = 2 + len(prompt.pack())
        place += -place % 4
    filler = b""
    # An empty Write takes 20 octets and 508 lie between markers, so each place is reached.
    while (link.peer.position + place) % _INTERVAL:
        filler += link.peer.frame(EMPTY_WRITE)
    link.send_raw(filler)
    return dialogue, prompt


def _accepts_marker(section: str, title: str, text: str, place: int, value: int | None) -> None:
    @case(section, text, title=title)
    def run(target: SurveyedTarget) -> str:
        dialogue, prompt = _marked(target, place)
        dialogue.link.send(prompt, markers=True if value is None else [value])
        return dialogue.answered()


for _row in (
    ("4.2", "marker-reserved", "A marker's reserved octets are ignored.", 24, 0xFFFF0018),
    ("4.2", "marker-low-bits", "The low two bits of a marker count as zero.", 24, 0x1B),
    ("4.3", "marker-between", "A marker between two FPDUs belongs to the later one.", 0, None),
    ("4.3", "marker-in-header", "A marker inside a DDP header is taken out of it.", 8, None),
    ("4.4", "marker-before-crc", "The CRC covers a marker just before it.", -1, None),
):
    _accepts_marker(*_row)


@case("4.3", "All the markers in a long FPDU are taken out.", "a Write is placed whole")
def markers_several(target: SurveyedTarget) -> str:
    dialogue, memory = target.open_memory(1100)
    _need_markers(dialogue)
    data = bytes(at % 251 for at in range(1100))
    dialogue.link.send(Segment("write", data, stag=memory.stag, offset=memory.offset))
    placed = dialogue.link.read(memory.stag, memory.offset, len(data))
    require(placed == data, "the data was changed")
    return "it was placed whole"


@case(
    "8",
    "A marker that disagrees with the length fields is error 3, if the receiver checks it.",
    due([Cause.BAD_MARKER.value]),
    level="SHOULD",
)
def marker_wrong(target: SurveyedTarget) -> str:
    dialogue, prompt = _marked(target, 24)
    dialogue.link.send(prompt, markers=[12])
    try:
        dialogue.answered()
    except Unexpected as reaction:
        if not code_of(reaction.segment):
            raise
        return dialogue.link.judge(reaction.segment, [Cause.BAD_MARKER.value])
    except HungUp as end:
        return require(dialogue.link.may_close(), str(end))
    except Silence as silence:
        raise dropped(silence) from None
    raise Allowed("the peer does not check markers that come in order, and need not")


# The CRC


@case(
    "4.4",
    "If either side asks for CRCs, both send them.",
    "the peer's first FPDU has the right CRC32c, low octet first",
)
def crc_sent(target: SurveyedTarget) -> str:
    link = target.connect()
    link.shake()
    link.need_crc()
    if target.answerer:
        target.begin(link)
    else:
        _first_fpdu(target, link)
    return "the right CRC"


def _discards(dialogue: Dialogue, fpdus: bytes) -> str:
    """Whether or not it says why, the peer must not act on them."""
    dialogue.link.need_crc()
    dialogue.link.send_raw(fpdus)
    try:
        segment = dialogue.link.recv(5 * dialogue.link.quiet)
    except (HungUp, Silence) as end:
        return str(end)
    require(segment.op == "terminate", f"the peer answered with {words(segment)}")
    return "a Terminate"


_NO_ANSWER = "the message is not answered"


@case("4.4", "An FPDU whose CRC is wrong is not passed on.", _NO_ANSWER)
def crc_checked(target: SurveyedTarget) -> str:
    dialogue = target.open()
    return _discards(dialogue, dialogue.link.peer.frame(dialogue.prompt(), crc="bad"))


@case("4.4", "The side that asks for CRCs checks them, though the other did not ask.", _NO_ANSWER)
def crc_one_sided(target: SurveyedTarget) -> str:
    dialogue = target.open(crc=False)
    if not dialogue.link.theirs.crc:
        raise Skipped("the peer does not ask for CRCs")
    return _discards(dialogue, dialogue.link.peer.frame(dialogue.prompt(), crc="bad"))


@case("4.4", "The CRC covers the pad, so a changed pad makes the FPDU invalid.", _NO_ANSWER)
def crc_covers_pad(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    first, last = map(dialogue.link.peer.frame, in_pieces(dialogue.prompt(), 5))
    return _discards(dialogue, first + last[:-5] + bytes([last[-5] ^ 1]) + last[-4:])


@case("8", "After a CRC error, no later FPDU is passed on.", _NO_ANSWER)
def nothing_after_error(target: SurveyedTarget) -> str:
    dialogue = target.open()
    prompt, frame = dialogue.prompt(), dialogue.link.peer.frame
    return _discards(dialogue, frame(EMPTY_WRITE, crc="bad") + frame(prompt))


@case(
    "8",
    "A wrong CRC is error 2, and TCP stays open for the Terminate that says so.",
    due([Cause.BAD_CRC.value]),
    level="SHOULD",
)
def crc_terminate(target: SurveyedTarget) -> str:
    link = with_bad_crc(target)
    try:
        return link.judge(unless_dropped(link), [Cause.BAD_CRC.value])
    except NoTerminate as close:
        return str(close)


# TCP's cuts


def _accepts_cut(title: str, where: str, cuts: Sequence[int], *, send: bool = False) -> None:
    @case("6", f"An FPDU is received whole though TCP cuts it {where}.", title=title)
    def run(target: SurveyedTarget) -> str:
        # Only a Send is cut late in its header: siw in Linux 6.1 overruns a Read Request there.
        dialogue = target.open_application() if send else target.open()
        link = dialogue.link
        link.send_raw(link.peer.frame(dialogue.prompt()), cuts, link.pause / min(len(cuts), 10))
        return dialogue.answered()


_accepts_cut("cut-length", "inside its length", [1])
_accepts_cut("cut-header", "inside its DDP header", [9])
_accepts_cut("cut-payload", "inside its payload", [27], send=True)
_accepts_cut("cut-before-crc", "just before its CRC", [-4])
_accepts_cut("cut-crc", "inside its CRC", [-2])
_accepts_cut("cut-every-octet", "after each of its first 32 octets", range(1, 33), send=True)


@case("6", "An FPDU is received whole though TCP cuts it between its pad and its CRC.")
def cut_trailer(target: SurveyedTarget) -> str:
    dialogue = target.open_application()
    dialogue.link.send(*in_pieces(dialogue.prompt(), 5), cuts=[-4])
    return dialogue.answered()


@case("6", "One TCP segment may hold several FPDUs.")
def merged(target: SurveyedTarget) -> str:
    dialogue = target.open()
    dialogue.link.send(*[EMPTY_WRITE] * 8, dialogue.prompt())
    return dialogue.answered()


@case("6", "One TCP segment may hold the end of one FPDU and the start of the next.")
def straddled(target: SurveyedTarget) -> str:
    dialogue = target.open()
    prompt, frame = dialogue.prompt(), dialogue.link.peer.frame
    first = frame(EMPTY_WRITE)
    dialogue.link.send_raw(first + frame(prompt), [8, len(first) + 8])
    return dialogue.answered()


@case(
    "6",
    "Nothing of an FPDU is passed on until all of it has come and its CRC has been checked.",
    "silence until the CRC comes, and then an answer",
)
def whole_fpdu_awaited(target: SurveyedTarget) -> str:
    dialogue = target.open()
    fpdu = dialogue.link.peer.frame(dialogue.prompt())
    dialogue.link.send_raw(fpdu[:-4])
    dialogue.link.expect_nothing()
    dialogue.link.send_raw(fpdu[-4:])
    return dialogue.answered()
