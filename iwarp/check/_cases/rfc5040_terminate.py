"""RFC 5040 sections 4.8, 5.4, 6.2.1, 7 and 7.1: the Terminate itself, and what follows it."""

from dataclasses import replace

from iwarp.check import Cases, Failed, Skipped, require
from iwarp.check._cases.quote import D, M, Quote, R
from iwarp.check._cases.steps import (
    DATA,
    UNKNOWN_READ,
    sent,
    unless_dropped,
    with_bad_crc,
)
from iwarp.check._link import NO_STAG, Link
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import HungUp, Silence, preparing, words
from iwarp.testing import Segment

cases = Cases(5040)
case = cases.case

_BAD_SEND = Segment("send", DATA, msn=0x40302010)
_BAD_WRITE = Segment("write", DATA, stag=NO_STAG, offset=0x1122334455667788)


def _provoked(target: SurveyedTarget, *segments: Segment) -> tuple[Link, Segment]:
    link = sent(target, *segments)
    with preparing():
        return link, link.any_terminate()


@case(
    "4.8",
    "A Terminate's first octet has the layer in its high half, and the error type in its low.",
    "for an untagged buffer error, the octet 0x12",
)
def terminate_layout(target: SurveyedTarget) -> str:
    first = _provoked(target, _BAD_SEND)[1].payload[0]
    return require(
        first == 0x12, f"{first:#04x}" + ": layer and type are swapped" * (first == 0x21)
    )


@case("4.8", "The 13 bits after a Terminate's M, D and R are sent as zero.", "zeros")
def terminate_reserved(target: SurveyedTarget) -> str:
    bits = int.from_bytes(_provoked(target, _BAD_SEND)[1].payload[2:4]) & 0x1FFF
    return require(not bits, f"{bits:#06x}" if bits else "zeros")


def _quotes_header(title: str, text: str, fault: Segment, size: int) -> None:
    header = fault.pack()[:size]

    # Section 7.1 makes this a MUST only for errors that are found after DDP has delivered.
    @case("4.8", text, f"D=1, and the header {header.hex()}", level="SHOULD", title=title)
    def run(target: SurveyedTarget) -> str:
        quote = Quote.of(_provoked(target, fault)[1])
        return require(quote.flags & D and quote.rest[:size] == header, str(quote))


_quotes_header("quotes-untagged", "A Terminate for a Send quotes its DDP header.", _BAD_SEND, 18)
_quotes_header("quotes-tagged", "A Terminate for a Write quotes its DDP header.", _BAD_WRITE, 14)


@case(
    "4.8",
    "A Terminate gives the length of the whole DDP segment at fault, header included.",
    f"M=1, and the length {len(_BAD_SEND.pack())}",
    level="SHOULD",
)
def quotes_length(target: SurveyedTarget) -> str:
    quote = Quote.of(_provoked(target, _BAD_SEND)[1])
    return require(quote.flags & M and quote.length == len(_BAD_SEND.pack()), str(quote))


@case(
    "7.1",
    "A Terminate for a Read Request quotes its DDP header, and then its RDMAP header.",
    "D=1 and R=1, and both headers as they were sent",
)
def quotes_read(target: SurveyedTarget) -> str:
    link = target.open().link
    link.need_reads()
    msn = 1 + sum(each.op == "read_response" and each.last for each in link.seen)
    link.send(request := replace(UNKNOWN_READ, msn=msn))
    with preparing():
        quote = Quote.of(link.any_terminate())
    right = quote.rest.startswith(request.pack())
    return require(quote.flags & D and quote.flags & R and right, str(quote))


@case(
    "4.8",
    "A Terminate for a DDP error has no RDMAP header.",
    "R=0",
    level="SHOULD",
)
def ddp_error_quotes_less(target: SurveyedTarget) -> str:
    quote = Quote.of(_provoked(target, _BAD_SEND)[1])
    return require(not quote.flags & R, str(quote))


@case("4.8", "A Terminate for an MPA error quotes nothing.", "M=0 D=0 R=0", level="SHOULD")
def mpa_error_quotes_nothing(target: SurveyedTarget) -> str:
    link = with_bad_crc(target)
    with preparing():
        quote = Quote.of(unless_dropped(link))
    return require(not quote.flags & (M | D | R), str(quote))


@case(
    "5.4",
    "A Terminate is one untagged message, the first on queue 2.",
    "untagged, with queue 2, MSN 1, MO 0 and L=1",
)
def terminate_queue(target: SurveyedTarget) -> str:
    got = _provoked(target, _BAD_SEND)[1]
    place = f"with queue {got.queue}, MSN {got.msn}, MO {got.offset} and L={got.last:d}"
    right = (got.queue, got.msn, got.offset, got.last) == (2, 1, 0, True)
    return require(right, "tagged" if got.tagged else f"untagged, {place}")


@case("5.4", "After its Terminate, a side sends nothing more.", "no further FPDU")
def silent_after_terminate(target: SurveyedTarget) -> str:
    dialogue = target.open()
    link, prompt = dialogue.link, dialogue.prompt()
    link.send(_BAD_WRITE, prompt, _BAD_SEND)
    with preparing():
        link.any_terminate()
    try:
        raise Failed(words(link.recv_fpdu()))
    except (HungUp, Silence) as end:
        return str(end)


@case("7.1", "Of several faulty messages, the Terminate is about the first.", "a tagged error")
def first_error(target: SurveyedTarget) -> str:
    terminate = _provoked(target, _BAD_WRITE, _BAD_SEND)[1]
    return require(terminate.code[:2] in ((1, 1), (0, 1)), words(terminate))


@case("7", "A side that has sent a Terminate tears the connection down.", "the connection ends")
def closes_after_terminate(target: SurveyedTarget) -> str:
    return _provoked(target, _BAD_SEND)[0].expect_close()


@case(
    "6.2.1",
    "After a Terminate, TCP is closed gracefully, so that the Terminate is not lost.",
    "a FIN",
    level="SHOULD",
)
def closes_gracefully(target: SurveyedTarget) -> str:
    link, _ = _provoked(target, _BAD_SEND)
    try:
        end = link.expect_end()
    except Failed as failure:
        raise Skipped(f"the peer does not close: {failure}") from None
    require(end.orderly, str(end))
    return "a FIN"


@case(
    "5.4",
    "A Terminate can always be received, so it draws no Terminate in return.",
    "no FPDU, and the connection ends once we have closed",
)
def terminate_received(target: SurveyedTarget) -> str:
    link = sent(target, Segment.terminate(0, 0, 0))
    try:
        link.expect_nothing()
    except HungUp as end:
        return str(end)
    link.finish()  # it need not be the first to close (section 6.2.1)
    return link.expect_close()
