"""What we do because real peers need it. docs/interop.md has a row for each name.

`whole-trailer` is with the framing that it governs, in mpa/_framer.py.
"""

from dataclasses import replace

from iwarp._causes import Violation, meaning
from iwarp.ddp._headers import L_FLAG, UNTAGGED, VERSION
from iwarp.mpa._deframer import BadFpdu
from iwarp.mpa._negotiation import Negotiated
from iwarp.mpa._startup import Rtr, StartupFrame
from iwarp.rdmap._headers import TERMINATE_QUEUE, VERSION_BITS, Opcode
from iwarp.rdmap._terminate import Terminate

# `wake-up-write`: siw sends its Reply before it listens for FPDUs, and reads what came in between
# only when more comes. So until the responder's first FPDU arrives, empty Writes follow ours at
# these times after the Reply. They stop some other stacks, so only what may be siw gets them.
WAKE_UP_WRITES = tuple(0.002 * 2**n for n in range(12))

# `closing-read`: a FIN makes siw drop what it has not read. So an initiator that has not heard
# from the responder completes an empty Read before it closes. Where its ORD is 0, it goes on
# with wake-up Writes until this long after the Reply instead.
CLOSING_WAKE_UPS = 0.25

# `first-flight`: no wake-up Write passes a full TCP window, so siw would never read what is in it.
# Work beyond this many octets waits for the responder's first FPDU, which an empty Read draws, or
# until this long after the Reply.
FIRST_FLIGHT, FIRST_FLIGHT_WAIT = 16 * 1024, 2.0

# `slow-refusal`: siw answers an offer of Send RTR alone with Write RTR, and its kernel crashes if
# our Terminate is whole in the first octets that it reads. So in that one case the Terminate goes
# four octets at a time, at these times after the Reply, and its rest at the last.
SLOW_REFUSAL = 0.0, 0.01, 0.05, 0.15, 0.3

# `stand-in-rtr`: a fallback loses the RTR, and a responder that is to speak first would wait for
# ever. So if nothing has been sent this long after the Reply, wake-up Writes begin all the same.
STAND_IN_RTR = 0.05

# `quiet-after-reply`: siw and cxgb4 drop a connection if an FPDU arrives before they have read
# the Reply. A responder with `send_first` holds its FPDUs this long, or until it gets one.
QUIET_AFTER_REPLY = 0.1

# `lingering-rejection`: siw loses a Reply that has a FIN close behind it. So after the
# application's rejection, the initiator has this long to close first.
LINGERING_REJECTION = 0.5

# `swollen-empty-read`: siw gives an empty Read that arrives while it is sending the length of what
# it was sending. So whatever answers an empty Read is dropped unchecked, and `flush` is fenced.
SWOLLEN_EMPTY_READS = True

# `uncut-request`: siw in Linux 6.1 misreads a Read Request that TCP cuts after its DDP header.
UNCUT_REQUESTS = True

# `large-private-data`: siw resets a revision 2 Request with more private data than this. It would
# take the same data in revision 1, but that is no reason to give up RTR, IRD and ORD.
SIW_PRIVATE_DATA = 251


def may_be_siw(negotiated: Negotiated) -> bool:
    """siw has neither markers nor Send RTR. Its Reply also echoes the revision asked for."""
    return not (negotiated.markers_in or negotiated.markers_out or negotiated.rtr is Rtr.SEND)


def safe_reply_size(*, enhanced: bool) -> int:
    """`large-reply`: a PD_Length over 256 crashes the kernel of a siw initiator."""
    return 252 if enhanced else 256


def check_reply_size(request: StartupFrame, reply: StartupFrame) -> None:
    most = safe_reply_size(enhanced=bool(reply.enhanced))
    offers_send = request.enhanced and Rtr.SEND in request.enhanced.rtr
    not_siw = request.markers or offers_send or len(request.private_data) > 256
    if len(reply.private_data) > most and not not_siw:
        raise ValueError(
            f"a Reply with {len(reply.private_data)} octets of private data crashes the kernel of"
            f" Linux siw, and this client may be siw: send at most {most}, or pass large_reply=True"
        )


def fit_rejection(request: StartupFrame, rejection: StartupFrame) -> StartupFrame:
    """`rejection-ord`: irdma resets if a Reply's ORD exceeds its IRD, before it sees the R flag.

    It always asks for an RTR, and never offers a Send. Others are told the ORD that we need.
    """
    theirs, ours = request.enhanced, rejection.enhanced
    if not (theirs and ours and theirs.peer_to_peer) or Rtr.SEND in theirs.rtr:
        return rejection
    return replace(rejection, enhanced=replace(ours, ord=min(ours.ord, theirs.ird)))


def inbound_read_limit(ird: int) -> int:
    """`rounded-ird`: siw rounds the ORD that it was given up to a power of two."""
    return 1 << (ird - 1).bit_length() if ird else 0


# `free-empty-read`: adapters send an empty Read as an RTR even where none was agreed, or IRD is
# 0. So this many empty Reads at a time do not count against IRD.
FREE_EMPTY_READS = 1


def unsummed_terminate(violation: Violation) -> bytes | None:
    """`unsummed-terminate`: siw refuses a Reply before it turns CRCs on, so the field is zero.

    Returns the Terminate header, if the peer's first FPDU, whose CRC failed, is one of those.
    """
    header = UNTAGGED.pack(
        L_FLAG | VERSION, VERSION_BITS | Opcode.TERMINATE, 0, TERMINATE_QUEUE, 1, 0
    )
    fpdu = violation.wire if isinstance(violation, BadFpdu) else b""
    control = fpdu[2 + len(header) : -4]
    expected = (len(header) + 4).to_bytes(2) + header + control + bytes(4)
    return control if len(control) == 4 and fpdu == expected else None


def read_terminate(data: bytes, *, first: bool, provoked: bool) -> list[Terminate]:
    """`swapped-terminate`: little-endian siw exchanges layer and error type, and mirrors the flags.

    Returns the possible readings, likeliest first. `first` says that this is its sender's first
    FPDU, and `provoked` that an FPDU has been sent to it.
    """
    standard, swapped = Terminate.unpack(data), Terminate.unpack(data, swapped=True)
    if data[2] & 0xE0:
        return [standard]
    if data[2] & 0x07 and meaning(swapped.code):
        return [swapped]
    if standard.code == swapped.code or not meaning(swapped.code):
        return [standard]
    if not meaning(standard.code):
        return [swapped]

    # Both are defined: 2/0/x is an error of set-up, and 0/2/x is an error in an operation.
    set_up, operation = sorted([standard, swapped], key=lambda each: each.code, reverse=True)
    if set_up.code[0] == 2:
        if not provoked:
            return [set_up]
        if not first:  # set-up is over, though a peer may use its codes late
            return [operation] if operation is standard else [operation, standard]
    return [standard, swapped]
